# SPDX-License-Identifier: GPL-2.0

obj-m := ummunotify.o
ummunotify-y := kmod/ummunotify_main.o

# Say what is missing before rustc does. `make clean` reads this file without a configuration.
ifneq ($(CONFIG_MODULES),)
ummunotify-problem := $(shell $(src)/scripts/check-kernel $(objtree) $(RUSTC))
ifneq ($(ummunotify-problem),)
$(error $(ummunotify-problem))
endif
endif

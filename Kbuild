# SPDX-License-Identifier: GPL-2.0

obj-m := ummunotify.o
clean-files := kmod/.core kmod/sys/portable/shim/found-features.h

# `make clean` reads this file without a configuration.
ifneq ($(CONFIG_MODULES),)

export UMMUNOTIFY_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(src)/Cargo.toml)
ummunotify-choice := $(shell PORTABLE='$(PORTABLE)' RUSTC='$(RUSTC)' \
	$(src)/scripts/choose-build $(objtree) 2>&1)

ifeq ($(firstword $(ummunotify-choice)),rust-for-linux)

ummunotify-y := kmod/ummunotify_main.o kmod/sys/helpers.o

else ifeq ($(firstword $(ummunotify-choice)),portable)

shim := kmod/sys/portable/shim
shim-objects := $(addprefix $(shim)/,basics.o file.o module.o notifier.o sync.o)
ummunotify-y := $(shim-objects) kmod/sys/helpers.o kmod/logic.o
ccflags-y := -I$(obj)/$(shim) -DUMMUNOTIFY_VERSION='"$(UMMUNOTIFY_VERSION)"'
targets += kmod/logic.o $(shim)/found-features.h

quiet_cmd_features = PROBE   $@
      cmd_features = $(src)/scripts/probe-kernel $< $(CC) $(c_flags) >$@
$(obj)/$(shim)/found-features.h: $(src)/$(shim)/features.c FORCE
	$(call if_changed,features)
$(addprefix $(obj)/,$(shim-objects)): $(obj)/$(shim)/found-features.h

# A DKMS package ships the Rust object. Kbuild's own rule for such files would skip objtool on
# kernels that run it for each object, and the code would get no ORC data and no patched returns.
# Only some kernels start cmd_objtool with a semicolon.
logic-shipped := $(wildcard $(src)/kmod/logic-$(SRCARCH).shipped)
logic-sources := $(wildcard $(addprefix $(src)/,scripts/build-logic uapi/src/abi.rs \
	kmod/*.rs kmod/*/*.rs kmod/sys/*/*.rs))
quiet_cmd_logic = LOGIC   $@
      cmd_logic = $(if $(logic-shipped),cat $< >$@,RUSTC='$(RUSTC)' \
	$(src)/scripts/build-logic $(SRCARCH) $@) \
	$(if $(strip $(cmd_objtool)),; $(filter-out ;,$(cmd_objtool)))
$(obj)/kmod/logic.o: $(or $(logic-shipped),$(logic-sources)) FORCE
	$(call if_changed,logic)

else
$(error $(ummunotify-choice))
endif

endif

# SPDX-License-Identifier: GPL-2.0

obj-m := ummunotify.o
clean-files := kmod/.core kmod/sys/portable/shim/found-features.h

# `make clean` reads this file without a configuration.
ifneq ($(CONFIG_MODULES),)

export UMMUNOTIFY_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(src)/Cargo.toml)
ummunotify-choice := $(shell PORTABLE='$(PORTABLE)' RUSTC='$(RUSTC)' \
	$(src)/scripts/choose-build $(objtree) 2>&1)

helper-objects := kmod/sys/frames.o kmod/sys/helpers.o

ifeq ($(firstword $(ummunotify-choice)),rust-for-linux)

ummunotify-y := kmod/ummunotify_main.o $(helper-objects)

else ifeq ($(firstword $(ummunotify-choice)),portable)

shim := kmod/sys/portable/shim
shim-objects := $(addprefix $(shim)/,basics.o file.o module.o notifier.o sync.o)
ummunotify-y := $(shim-objects) $(helper-objects) kmod/logic.o
ccflags-y := -I$(obj)/$(shim) -DUMMUNOTIFY_PORTABLE -DUMMUNOTIFY_VERSION='"$(UMMUNOTIFY_VERSION)"'
# RHEL 8 has two kinds of notifier, and only this one is told what an invalidation is for.
ccflags-y += -DRH_MMU_NOTIFIER_V2
targets += kmod/logic.o $(shim)/found-features.h

quiet_cmd_features = PROBE   $@
      cmd_features = $(src)/scripts/probe-kernel $< $(CC) $(c_flags) >$@
$(obj)/$(shim)/found-features.h: $(src)/$(shim)/features.c FORCE
	$(call if_changed,features)
$(addprefix $(obj)/,$(shim-objects) $(helper-objects)): $(obj)/$(shim)/found-features.h

# A DKMS package ships the Rust object. Kbuild's own rule for such files would skip objtool on
# kernels that run it for each object, and the code would get no ORC data and no patched returns.
# Kernels differ in where cmd_objtool has a semicolon, and RHEL 8's would look for a temporary file.
logic-shipped := $(wildcard $(src)/kmod/logic-$(SRCARCH).shipped)
logic-sources := $(wildcard $(addprefix $(src)/,scripts/build-logic uapi/src/abi.rs \
	kmod/*.rs kmod/*/*.rs kmod/sys/*/*.rs))
quiet_cmd_logic = LOGIC   $@
      cmd_logic = $(if $(logic-shipped),cat $< >$@,RUSTC='$(RUSTC)' \
	$(src)/scripts/build-logic $(SRCARCH) $@) \
	$(if $(strip $(cmd_objtool)),; $(subst ;,,$(cmd_objtool)))
$(obj)/kmod/logic.o: objtool_o = $@
$(obj)/kmod/logic.o: $(or $(logic-shipped),$(logic-sources)) FORCE
	$(call if_changed,logic)

else
$(error $(ummunotify-choice))
endif

endif

# The C libraries and the command. The top Makefile passes its targets on to this one.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
PROFILE ?= release
CARGO ?= cargo
OBJCOPY ?= objcopy
CARGO_TARGET_DIR ?= ../target

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
OUT := $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
SOURCES := ../Cargo.toml ../Cargo.lock Makefile \
	preload/entry.c preload/exports.map capi/exports.map \
	$(shell find ../uapi ummunotify capi stacks preload selftest cli -name '*.rs' -o -name Cargo.toml)

bin := $(DESTDIR)$(PREFIX)/bin
inc := $(DESTDIR)$(PREFIX)/include
man := $(DESTDIR)$(PREFIX)/share/man/man1
lib := $(DESTDIR)$(LIBDIR)
libexec := $(DESTDIR)$(PREFIX)/libexec/ummunotify

.PHONY: libs install uninstall header check-header
.DELETE_ON_ERROR:

libs: $(OUT)/c/libummunotify.a

# $(call link,FILE,FOLDER,INPUTS). None can be unloaded: transports keep pointers into the preload,
# and each load that starts a thread takes a thread key for good.
link = $(CC) $(CPPFLAGS) $(CFLAGS) -O2 -Wall -Wextra -Werror -shared -fPIC $(LDFLAGS) \
	-Wl,-soname,$1.0,--version-script=$2/exports.map,--gc-sections,--strip-debug \
	-Wl,-z,nodelete,-z,now,-z,defs,--as-needed -o $(@D)/$1 $3 -ldl -lpthread -lm
PRELOAD := preload/entry.c $(OUT)/libummunotify_preload.a -Wl,--exclude-libs,ALL

# It is built last, so it stands for all of them, and `sudo make install` needs no cargo.
# The archive becomes one object, in which only our symbols stay global: another Rust library's
# copy of the standard library then cannot clash with ours.
$(OUT)/c/libummunotify.a: $(SOURCES)
	$(CARGO) build --locked --profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR) \
		-p ummunotify-capi -p ummunotify-preload -p ummunotify-cli
	mkdir -p $(@D)
	cp $(OUT)/ummunotify $(@D)
	$(call link,libummunotify-preload.so,preload,$(PRELOAD))
	$(LD) -r --force-group-allocation --whole-archive $(OUT)/libummunotify_capi.a -o $(@:.a=.o)
	$(OBJCOPY) --strip-debug -R .llvmbc -R .llvmcmd -w -G 'ummunotify_*' $(@:.a=.o)
	$(call link,libummunotify.so,capi,$(@:.a=.o))
	rm -f $@
	$(AR) rcs $@ $(@:.a=.o)

# $(call install_shared,NAME)
define install_shared
install -CDm755 $(OUT)/c/lib$1.so '$(lib)/lib$1.so.$(VERSION)'
ln -sf lib$1.so.$(VERSION) '$(lib)/lib$1.so.0'
ln -sf lib$1.so.0 '$(lib)/lib$1.so'
endef

# $(call install_interface,NAME,FOLDER,DESCRIPTION)
define install_interface
install -CDm644 $2/include/$1.h '$(inc)/$1.h'
sed -e 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@VERSION@|$(VERSION)|' \
	-e 's|@NAME@|$1|; s|@DESCRIPTION@|$3|' library.pc.in | \
	install -Dm644 /dev/stdin '$(lib)/pkgconfig/$1.pc'
endef

install: libs
	$(call install_shared,ummunotify)
	$(call install_interface,ummunotify,capi,A memory registration cache that is never stale)
	$(call install_shared,ummunotify-preload)
	$(call install_interface,ummunotify-fabric,preload,The ummunotify monitor for libfabric)
	ln -sf libummunotify-preload.so.0 '$(lib)/libummunotify-fabric.so.0'
	ln -sf libummunotify-fabric.so.0 '$(lib)/libummunotify-fabric.so'
	mkdir -p '$(libexec)'
	ln -sfr '$(lib)/libummunotify-preload.so' '$(libexec)/libummunotify-preload.so'
	install -CDm644 $(OUT)/c/libummunotify.a '$(lib)/libummunotify.a'
	install -CDm644 ../uapi/include/linux/ummunotify.h '$(inc)/linux/ummunotify.h'
	install -CDm755 $(OUT)/c/ummunotify '$(bin)/ummunotify'
	install -CDm644 cli/ummunotify.1 '$(man)/ummunotify.1'

uninstall:
	rm -f $(foreach name,ummunotify ummunotify-fabric ummunotify-preload,'$(inc)/$(name).h' \
		'$(lib)/pkgconfig/$(name).pc' $(foreach end,so so.0 so.$(VERSION),'$(lib)/lib$(name).$(end)'))
	rm -rf '$(libexec)'
	rm -f '$(lib)/libummunotify.a' '$(inc)/linux/ummunotify.h' '$(bin)/ummunotify' \
		'$(man)/ummunotify.1'

# The headers are committed, so that building needs no cbindgen. `make lint` checks them.
SHIM := ../kmod/sys/portable
check-header: VERIFY := --verify
header check-header:
	cbindgen -q $(VERIFY) -c capi/cbindgen.toml -o capi/include/ummunotify.h capi/src/lib.rs
	cbindgen -q $(VERIFY) -c $(SHIM)/cbindgen.toml -o $(SHIM)/boundary.h $(SHIM)/boundary.rs

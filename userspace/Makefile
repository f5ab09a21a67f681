# The C libraries and the command. The top Makefile passes its targets on to this one.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
SYSCONFDIR ?= /etc
PROFILE ?= release
CARGO ?= cargo
OBJCOPY ?= objcopy
CARGO_TARGET_DIR ?= ../target

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
OUT := $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
SOURCES := ../Cargo.toml ../Cargo.lock Makefile \
	preload/entry.c preload/exports.map capi/exports.map \
	$(shell find ../uapi ummunotify capi stacks launch report preload selftest cli -name '*.rs' -o -name Cargo.toml)

bin := $(DESTDIR)$(PREFIX)/bin
inc := $(DESTDIR)$(PREFIX)/include
man := $(DESTDIR)$(PREFIX)/share/man/man1
lib := $(DESTDIR)$(LIBDIR)
share := $(DESTDIR)$(PREFIX)/share
units := $(DESTDIR)$(PREFIX)/lib/systemd/system
etc := $(DESTDIR)$(SYSCONFDIR)
libexec := $(DESTDIR)$(PREFIX)/libexec/ummunotify

.PHONY: libs slurm install install-slurm uninstall header check-header
.DELETE_ON_ERROR:

libs: $(OUT)/c/libummunotify.a

# $(call link,FILE,FOLDER,INPUTS). None can be unloaded: transports keep pointers into the preload,
# and each load that starts a thread takes a thread key for good. Older linkers would take the assembly
# in the crate psm for a reason to make every stack of the process executable.
link = $(CC) $(CPPFLAGS) $(CFLAGS) -O2 -Wall -Wextra -Werror -shared -fPIC $(LDFLAGS) \
	-Wl,-soname,$1.0,--version-script=$2/exports.map,--gc-sections,--strip-debug \
	-Wl,-z,nodelete,-z,now,-z,defs,-z,noexecstack,--as-needed -o $(@D)/$1 $3 -ldl -lpthread
PRELOAD := preload/entry.c $(OUT)/libummunotify_preload.a -Wl,--exclude-libs,ALL

# It is built last, so it stands for all of them, and `sudo make install` needs no cargo.
# The archive becomes one object, in which only our symbols stay global: another Rust library's
# copy of the standard library then cannot clash with ours.
$(OUT)/c/libummunotify.a: $(SOURCES)
	$(CARGO) build --locked --profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR) \
		-p ummunotify-capi -p ummunotify-preload -p ummunotify-cli
	mkdir -p $(@D)
	cp $(OUT)/ummunotify $(@D)
	$(foreach it,$(SHELLS),$(OUT)/ummunotify completions $(it) >$(@D)/completions.$(it) &&) :
	$(call link,libummunotify-preload.so,preload,$(PRELOAD))
	$(LD) -r --force-group-allocation --whole-archive $(OUT)/libummunotify_capi.a -o $(@:.a=.o)
	$(OBJCOPY) --strip-debug -R .llvmbc -R .llvmcmd -w -G 'ummunotify_*' $(@:.a=.o)
	$(call link,libummunotify.so,capi,$(@:.a=.o) -lm)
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

# $(call install_site,FILE,MODE,PLACE)
install_site = sed 's|@PREFIX@|$(PREFIX)|g; s|@LIBDIR@|$(LIBDIR)|g' ../site/$1 | install -Dm$2 /dev/stdin '$3'
SCRIPTS := health-check job.sh job-in-image.sh task-prolog write-metrics
SITE_FILES := in-image.sh slurm.conf cdi.json defaults enroot.fstab ummunotify.nhc
UNITS := ummunotify-metrics.service ummunotify-metrics.timer
bash_completions := $(share)/bash-completion/completions/ummunotify
fish_completions := $(share)/fish/vendor_completions.d/ummunotify.fish
zsh_completions := $(share)/zsh/site-functions/_ummunotify
SHELLS := bash fish zsh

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
	$(foreach it,$(SHELLS),install -CDm644 $(OUT)/c/completions.$(it) '$($(it)_completions)' &&) :
	$(foreach it,$(SCRIPTS),$(call install_site,$(it),755,$(share)/ummunotify/$(it)) &&) :
	$(foreach it,$(SITE_FILES),$(call install_site,$(it),644,$(share)/ummunotify/$(it)) &&) :
	$(foreach it,$(UNITS),$(call install_site,$(it),644,$(units)/$(it)) &&) :

# Only entry.c depends on Slurm's release and on PREFIX, so it is always compiled afresh.
slurm: $(OUT)/libummunotify_slurm.a
	mkdir -p $(OUT)/c
	$(CC) $(CPPFLAGS) $(CFLAGS) -O2 -Wall -Wextra -Werror -shared -fPIC $(LDFLAGS) \
		-DCOMMAND='"$(PREFIX)/bin/ummunotify"' -DPRELOAD='"$(LIBDIR)/libummunotify-preload.so.0"' \
		-o $(OUT)/c/spank.so slurm/entry.c \
		-Wl,--version-script=slurm/exports.map,--gc-sections,--strip-debug,--as-needed,-z,nodelete \
		$< -ldl -lpthread -lm

$(OUT)/libummunotify_slurm.a: $(SOURCES) $(wildcard slurm/src/*.rs)
	$(CARGO) build --locked --profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR) -p ummunotify-slurm
	touch $@

PLUGSTACK := $(etc)/slurm/plugstack.conf.d/zz-ummunotify.conf
install-slurm: slurm
	install -CDm755 $(OUT)/c/spank.so '$(lib)/ummunotify/spank.so'
	[ -e '$(PLUGSTACK)' ] || $(call install_site,plugstack.conf,644,$(PLUGSTACK))

uninstall:
	rm -f $(foreach name,ummunotify ummunotify-fabric ummunotify-preload,'$(inc)/$(name).h' \
		'$(lib)/pkgconfig/$(name).pc' $(foreach end,so so.0 so.$(VERSION),'$(lib)/lib$(name).$(end)'))
	! grep -qsF '$(LIBDIR)/ummunotify/spank.so' '$(PLUGSTACK)' || rm '$(PLUGSTACK)'
	rm -f '$(libexec)/libummunotify-preload.so' '$(lib)/ummunotify/spank.so' \
		$(foreach it,$(SCRIPTS) $(SITE_FILES),'$(share)/ummunotify/$(it)')
	for folder in '$(libexec)' '$(share)/ummunotify' '$(lib)/ummunotify'; do \
		[ ! -d "$$folder" ] || rmdir --ignore-fail-on-non-empty "$$folder"; done
	rm -f $(foreach it,$(UNITS),'$(units)/$(it)') $(foreach it,$(SHELLS),'$($(it)_completions)')
	rm -f '$(lib)/libummunotify.a' '$(inc)/linux/ummunotify.h' '$(bin)/ummunotify' \
		'$(man)/ummunotify.1'

# The headers are committed, so that building needs no cbindgen. `make lint` checks them.
SHIM := ../kmod/sys/portable
check-header: VERIFY := --verify
header check-header:
	cbindgen -q $(VERIFY) -c capi/cbindgen.toml -o capi/include/ummunotify.h capi/src/lib.rs
	cbindgen -q $(VERIFY) -c $(SHIM)/cbindgen.toml -o $(SHIM)/boundary.h $(SHIM)/boundary.rs

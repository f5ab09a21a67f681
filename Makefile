# Run `make help` for the targets.

KDIR ?= /lib/modules/$(shell uname -r)/build

# Pass the command to the guest as it was typed, dollar signs and all.
override RUN := $(value RUN)
export RUN

HARNESS_TASKS := demo vm test test-all lint test-host test-vm soak soak-model bench deb test-install \
	test-cluster test-outside test-crates test-orderings test-rpm dist rpm header
USERSPACE_TASKS := libs slurm install install-slurm uninstall

.PHONY: modules modules_install clean help install-node rust-analyzer
.PHONY: $(HARNESS_TASKS) $(USERSPACE_TASKS)

modules:
	@choice=$$(scripts/choose-build $(KDIR)) && echo "Making the $$choice."
	$(MAKE) -C $(KDIR) M=$(CURDIR) modules

modules_install:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

# Kbuild's own rule needs the kernel's headers, which may have gone.
clean:
	rm -rf kmod/.core Module.symvers modules.order ummunotify.ko ummunotify.mod ummunotify.mod.c \
		*.o .*.o .*.cmd
	find kmod \( -name '*.o' -o -name '.*.cmd' -o -name '.*.d' -o -name '*.rmeta' \
		-o -name found-features.h \) -delete

$(USERSPACE_TASKS):
	$(MAKE) -C userspace $@

rust-analyzer:
	@scripts/rust-project $(KDIR)

install-node:
	@scripts/install-node $(RELEASE)

$(HARNESS_TASKS):
	@vm-tests/harness/enter vm-tests/harness/task $@

define HELP
On this machine
  make [KDIR=dir]        Build ummunotify.ko for the kernel whose headers are in KDIR
       [PORTABLE=1]      Use the portable build even if the kernel has Rust support
  make modules_install   Install it
  make clean             Remove what `make` built
  make libs              Build the C libraries and the ummunotify command
  make install           Install them, with [PREFIX=dir] [LIBDIR=dir] [DESTDIR=dir]
  make slurm             Build the plugin for the Slurm whose headers are installed [CPPFLAGS=-Idir]
  make install-slurm     Install it, with [SYSCONFDIR=dir] too
  make uninstall         Remove them
  make rust-analyzer     Describe kmod/ to an editor, in kmod/rust-project.json
  make install-node      On Debian 12 or 13: build the packages, install them, and load the module

In a Debian 13 root and a VM, which the first use sets up (needs root or sudo)
  make demo              Show a stale cache, and ours
  make test              Run lint, test-host, and the quick VM tests on both builds
  make test-all          The same, with all of test-vm on every kernel below, and the next three
  make test-outside      Run other projects' test suites without the launcher and with it
  make test-cluster      Run jobs and containers on two nodes under Slurm
  make test-orderings    Weaken each memory ordering of a hit, and see the model checks fail
  make soak [MINUTES=n]  Repeat the random tester and the races
  make soak-model        Run the module's logic against a model, for [OPERATIONS=n] steps
  make bench             Measure beside UCX, libfabric and userfaultfd, and draw the plot
  make vm [RUN='cmd']    Run a command, or a shell, as root in the guest
  make dist              Make a source tarball that builds with no network, in dist/
  make rpm               Build the RPM packages for Enterprise Linux 8 to 10 into dist/
  make test-rpm          Install them in an empty root, and use their module and library
  make deb               Build the Debian packages into dist/
  make test-install      Install, use and purge them in a clean root
  make test-crates       Package the crates, and use them from an outside project
  make header            Regenerate the C headers

Settings for those
  SERIES=7.3|7.2|6.12|6.1|5.10              KERNEL=stock|debug
  KERNEL=./folder (a kernel that you have built or unpacked), with NOT_OFFERED=file
  ARCH=x86_64|arm64      PAGES=4k|16k       PORTABLE=1    RDMA=1 (Soft-RoCE)
  ICOUNT=1 (the clock counts instructions)  MODULE=0 (do not load it)
  FILTER=names (which VM tests or benchmarks)
  UCX_SOURCE=folder (for `make bench`, in place of Debian's source of UCX)
  SEED=n                 TIMEOUT=seconds    CPUS=n    MEMORY=size
  BUILD_CACHE=dir (default ~/.cache/ummunotify)
endef

help:
	$(info $(HELP))
	@:

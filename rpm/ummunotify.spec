# `make rpm` builds this. On Enterprise Linux, `rpmbuild --rebuild` of the source RPM needs no network.
#
# With `--define 'kernel_release RELEASE'` it builds only a binary module package for that kernel.
# `kernel_dir` then names its headers, and `signing_key` and `signing_cert` sign the module.

# The libraries and the module's Rust object are built without debugging information.
%global debug_package %{nil}
%global _build_id_links none
%global dkms_source %{_usrsrc}/%{name}-%{version}
# `--with slurm` adds the plugin, for the release of the installed slurm-devel.
%bcond_with slurm
%ifarch x86_64
%global kernel_arch x86
%else
%global kernel_arch arm64
%endif
%if %{defined signing_key} != %{defined signing_cert}
%{error:To sign the module, define both signing_key and signing_cert}
%endif
%if %{defined signing_key} && %{undefined kernel_release}
%{error:Only a binary module can be signed, so define kernel_release too}
%endif

Name:           ummunotify
Version:        0.3.0
Release:        1%{?dist}
Summary:        Notifier of changes to pinned memory
License:        MIT OR Apache-2.0
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64
BuildRequires:  cargo >= 1.85, rust-src >= 1.85, gcc, make, binutils, kmod

%description
The ummunotify kernel module tells a process when memory that it has pinned is
unmapped or replaced, so that RDMA and io_uring registration caches never go
stale.

%prep
%setup -q

%if %{defined kernel_release}
# rpmbuild would strip the module again, and its signature with it.
%global __os_install_post %{nil}
%global module_dir /lib/modules/%{kernel_release}/extra/%{name}

%package modules-%{kernel_release}
Summary:        The ummunotify kernel module for Linux %{kernel_release}
License:        GPL-2.0-only
Requires:       %{name}-common = %{version}-%{release}, kernel-uname-r = %{kernel_release}
Requires(post): kmod
Requires(postun): kmod
%if %{undefined kernel_dir}
%global kernel_dir /usr/src/kernels/%{kernel_release}
BuildRequires:  kernel-devel-uname-r = %{kernel_release}
%endif

%description modules-%{kernel_release}
This package has the ummunotify module, built for exactly one kernel. A node
needs no compiler for it.

%build
# The distribution's flags are for user space.
unset CFLAGS LDFLAGS RUSTFLAGS
make KDIR='%{kernel_dir}' PORTABLE=1
built_for=$(modinfo -F vermagic ./ummunotify.ko | cut -d' ' -f1)
if [ "$built_for" != '%{kernel_release}' ]; then
    echo "error: %{kernel_dir} is for Linux $built_for, and not for %{kernel_release}" >&2
    exit 1
fi
strip --strip-debug ummunotify.ko
%{?signing_key:'%{kernel_dir}/scripts/sign-file' sha256 '%{signing_key}' '%{signing_cert}' ummunotify.ko}

%install
install -Dm644 -t %{buildroot}%{module_dir} ummunotify.ko

%post modules-%{kernel_release}
depmod %{kernel_release}

%postun modules-%{kernel_release}
# After the kernel has gone, depmod would leave files behind in its folder.
[ ! -d /lib/modules/%{kernel_release}/kernel ] || depmod %{kernel_release}

%files modules-%{kernel_release}
%license LICENSE-GPL-2.0
%{module_dir}

%else

%package common
Summary:        Configuration and manual of the ummunotify kernel module
BuildArch:      noarch
Requires:       kmod

%description common
This package loads the ummunotify kernel module at boot, and has examples for
its limits and for restricting its device to a group.

%package dkms
Summary:        DKMS source of the ummunotify kernel module
License:        GPL-2.0-only
Requires:       %{name}-common = %{version}-%{release}, gcc, make
Requires(posttrans): dkms
Requires(preun): dkms
Recommends:     kernel-devel

%description dkms
This package builds the ummunotify module for each kernel on the machine. It
carries the module's Rust code already compiled, so it needs only the kernel's
headers and its C compiler.

%package libs
Summary:        Memory registration cache that is never stale

%description libs
This package has the C library, the memory monitor for libfabric, and the
preload that protects unmodified UCX, Open MPI and libfabric.

%package tools
Summary:        The ummunotify command
Requires:       %{name}-libs%{?_isa} = %{version}-%{release}

%description tools
The ummunotify command runs MPI programs with their registration caches
protected. It also checks that a node can use the kernel module, and lists the
processes that do.

%package devel
Summary:        Development files of libummunotify
Requires:       %{name}-libs%{?_isa} = %{version}-%{release}

%description devel
This package has the headers, the static library and the pkg-config files of
libummunotify, and linux/ummunotify.h for the device itself.

%if %{with slurm}
%global slurm_release %(rpm -q --qf '%%{VERSION}' slurm-devel | cut -d. -f1,2)
%package slurm
Summary:        ummunotify protection for every Slurm job
BuildRequires:  slurm-devel >= 23.11
Requires:       %{name}-tools%{?_isa} = %{version}-%{release}
Requires:       slurm >= %{slurm_release}, slurm < %{slurm_release}.999

%description slurm
This SPANK plugin starts each task through "ummunotify run", and ends the job's
output with one line.

%files slurm
%config(noreplace) %{_sysconfdir}/slurm/plugstack.conf.d/zz-ummunotify.conf
%{_libdir}/ummunotify
%endif

%build
export CARGO_NET_OFFLINE=true RUSTFLAGS="--remap-path-prefix=$PWD=."
make libs
scripts/build-logic %{kernel_arch} logic.o

%install
make install DESTDIR=%{buildroot} PREFIX=%{_prefix} LIBDIR=%{_libdir}
%if %{with slurm}
make install-slurm DESTDIR=%{buildroot} PREFIX=%{_prefix} LIBDIR=%{_libdir}
%endif
install -Dm644 %{buildroot}%{_datadir}/ummunotify/cdi.json %{buildroot}%{_sysconfdir}/cdi/ummunotify.json
install -Dm644 site/defaults %{buildroot}%{_sysconfdir}/default/ummunotify
install -Dm644 site/profile.sh %{buildroot}%{_sysconfdir}/profile.d/ummunotify.sh
install -Dm644 site/profile.csh %{buildroot}%{_sysconfdir}/profile.d/ummunotify.csh
scripts/copy-module %{buildroot}%{dkms_source}
install -t %{buildroot}%{dkms_source}/scripts scripts/dkms-install
install -m644 logic.o %{buildroot}%{dkms_source}/kmod/logic-%{kernel_arch}.shipped
sed 's/#MODULE_VERSION#/%{version}/' debian/ummunotify-dkms.dkms >%{buildroot}%{dkms_source}/dkms.conf
install -Dm644 -t %{buildroot}%{_sysconfdir}/modprobe.d debian/modprobe.d/ummunotify.conf
install -Dm644 -t %{buildroot}%{_prefix}/lib/modules-load.d debian/modules-load.d/ummunotify.conf

%posttrans dkms
%{dkms_source}/scripts/dkms-install %{version}

%preun dkms
dkms remove -m %{name} -v %{version} --all || :

%files common
%doc README.md CHANGELOG.md docs debian/examples/70-ummunotify.rules
%config(noreplace) %{_sysconfdir}/modprobe.d/ummunotify.conf
%config(noreplace) %{_sysconfdir}/profile.d/ummunotify.*
%{_prefix}/lib/modules-load.d/ummunotify.conf

%files dkms
%license LICENSE-GPL-2.0
%{dkms_source}

%files libs
%license LICENSE-MIT LICENSE-APACHE
%{_libdir}/libummunotify*.so.*
%{_libdir}/libummunotify-fabric.so
%{_libdir}/libummunotify-preload.so
%{_prefix}/libexec/ummunotify

%files tools
%{_bindir}/ummunotify
%{_mandir}/man1/ummunotify.1*
%config(noreplace) %{_sysconfdir}/cdi/ummunotify.json
%config(noreplace) %{_sysconfdir}/default/ummunotify
%{_prefix}/lib/systemd/system/ummunotify-metrics.*
%{_datadir}/ummunotify
%{_datadir}/bash-completion/completions/ummunotify
%{_datadir}/fish/vendor_completions.d/ummunotify.fish
%{_datadir}/zsh/site-functions/_ummunotify

%files devel
%{_includedir}/ummunotify*.h
%{_includedir}/linux/ummunotify.h
%{_libdir}/libummunotify.a
%{_libdir}/libummunotify.so
%{_libdir}/pkgconfig/ummunotify*.pc

%endif

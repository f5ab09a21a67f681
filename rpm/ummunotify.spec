# `make rpm` builds this. On Enterprise Linux, `rpmbuild --rebuild` of the source RPM needs no network.

# The libraries and the module's Rust object are built without debugging information.
%global debug_package %{nil}
%global _build_id_links none
%global dkms_source %{_usrsrc}/%{name}-%{version}
%ifarch x86_64
%global kernel_arch x86
%else
%global kernel_arch arm64
%endif

Name:           ummunotify
Version:        0.1.1
Release:        1%{?dist}
Summary:        Notifier of changes to pinned memory
License:        MIT OR Apache-2.0
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64
BuildRequires:  cargo >= 1.85, rust-src >= 1.85, gcc, make, binutils

%description
The ummunotify kernel module tells a process when memory that it has pinned is
unmapped or replaced, so that RDMA and io_uring registration caches never go
stale.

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
Requires(post): dkms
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

%prep
%setup -q

%build
export CARGO_NET_OFFLINE=true RUSTFLAGS="--remap-path-prefix=$PWD=."
make libs
scripts/build-logic %{kernel_arch} logic.o

%install
make install DESTDIR=%{buildroot} PREFIX=%{_prefix} LIBDIR=%{_libdir}
scripts/copy-module %{buildroot}%{dkms_source}
install -m644 logic.o %{buildroot}%{dkms_source}/kmod/logic-%{kernel_arch}.shipped
sed 's/#MODULE_VERSION#/%{version}/' debian/ummunotify-dkms.dkms >%{buildroot}%{dkms_source}/dkms.conf
install -Dm644 -t %{buildroot}%{_sysconfdir}/modprobe.d debian/modprobe.d/ummunotify.conf
install -Dm644 -t %{buildroot}%{_prefix}/lib/modules-load.d debian/modules-load.d/ummunotify.conf

# A kernel with no headers, or one that cannot take the module, must not fail the transaction.
%post dkms
dkms add -m %{name} -v %{version} --rpm_safe_upgrade || :
dkms install -m %{name} -v %{version} --force || :

%preun dkms
dkms remove -m %{name} -v %{version} --all --rpm_safe_upgrade || :

%files common
%doc README.md CHANGELOG.md docs debian/examples/70-ummunotify.rules
%config(noreplace) %{_sysconfdir}/modprobe.d/ummunotify.conf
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

%files devel
%{_includedir}/ummunotify*.h
%{_includedir}/linux/ummunotify.h
%{_libdir}/libummunotify.a
%{_libdir}/libummunotify.so
%{_libdir}/pkgconfig/ummunotify*.pc

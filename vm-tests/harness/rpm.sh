# shellcheck shell=bash
# `make rpm` and `make test-rpm`. Runs inside the build root.

make_rpms() {
    local top=$WORK/rpm
    rm -rf "$top"
    scripts/make-dist "$top/SOURCES"
    # With no network and no crates at hand, which shows that the tarball is whole. Debian has no
    # RPM database to find the build's dependencies in.
    for_old_glibc unshare --net env CARGO_HOME="$top/cargo" CARGO_TARGET_DIR="$WORK/rpm-target" \
        rpmbuild -ba --nodeps -D "_topdir $top" -D '_libdir /usr/lib64' \
        -D '_buildhost localhost' rpm/ummunotify.spec
    mkdir -p "$1"
    rm -f "$1"/ummunotify*.rpm
    cp "$top"/RPMS/*/*.rpm "$top"/SRPMS/*.rpm "$1"
    chown -R --reference="$CHECKOUT" "$1"
}

# build_rpms OUTPUT
build_rpms() {
    need build portable rpm
    need_old_stacks
    quietly "Building the RPM packages into $1" make_rpms "$1"
}

# in_empty_root RPM_ARGUMENT...: the root has no shell for scripts, and none of the dependencies.
in_empty_root() { rpm --root "$WORK/rpm-root" --dbpath /rpmdb --nodeps --noscripts "$@"; }

check_rpms() {
    local root=$WORK/rpm-root packages=("$WORK"/rpms/*.{x86_64,noarch}.rpm) need
    rm -rf "$root"
    mkdir "$root"
    in_empty_root --install "${packages[@]}"
    diff "$CHECKOUT/rpm/files.txt" <(cd "$root" && find etc usr ! -type d ! -path 'usr/src/*' \
        ! -path 'usr/share/doc/*' ! -path 'usr/share/licenses/*' | sed 's/\.so\.0\..*/.so.VERSION/' | LC_ALL=C sort)
    [[ -z $(find "$root" -xtype l) ]] || die "a packaged link leads nowhere"

    needs_only_old_glibc "$root"/usr/{bin/ummunotify,lib64/*.so}
    while read -r need; do
        rpm -qp --provides "${packages[@]}" | grep -F "$need" || die "no package provides $need"
    done < <(rpm -qp --requires "${packages[@]}" | grep ummunotify | cut -d' ' -f1 | sort -u)
    rpm -qpl "$WORK"/rpms/*.src.rpm | grep 'tar\.gz$'

    rm -rf "$WORK/rpm-module"
    cp -r "$root"/usr/src/ummunotify-* "$WORK/rpm-module"
    make_module "$WORK/rpm-module" RUSTC=false
}

# module_rpm RPMBUILD_ARGUMENT...: builds the prepared kernel's module from the source RPM.
module_rpm() {
    unshare --net env MAKEFLAGS="${KERNEL_MAKE[*]}" rpmbuild --rebuild --nodeps -D "_topdir $WORK/rpm" \
        -D "_rpmdir $WORK/rpm/module" -D "kernel_release $RELEASE" -D "kernel_dir $KDIR" "$@" \
        "$WORK"/rpms/*.src.rpm
}

# is_refused TEXT RPMBUILD_ARGUMENT...
is_refused() {
    local output
    ! output=$(module_rpm "${@:2}" 2>&1) || die "rpmbuild took ${*:2}"
    [[ $output == *"$1"* ]] || die "expected '$1' for ${*:2}, and got: $output"
}

check_module_rpm() {
    local key=$WORK/rpm/site.key cert=$WORK/rpm/site.der
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=site-key -keyout "$key" -outform DER -out "$cert"
    is_refused 'define both' -D "signing_key $key"
    is_refused "is for Linux $RELEASE" -D 'kernel_release 1.0-1'
    module_rpm -D "signing_key $key" -D "signing_cert $cert"
    rpm -qp --requires "$WORK"/rpm/module/*/*.rpm | grep -xF "kernel-uname-r = $RELEASE"
    in_empty_root --install "$WORK"/rpm/module/*/*.rpm
    modinfo -F signer "$(packaged_module)" | grep -x site-key
}

packaged_module() { echo "$WORK/rpm-root/lib/modules/$RELEASE/extra/ummunotify/ummunotify.ko"; }

test_rpm() {
    local root=$WORK/rpm-root left
    local loader="$OLD_GLIBC_ROOT/lib64/ld-linux-x86-64.so.2 --library-path $OLD_GLIBC_ROOT/lib64:$OLD_STACKS/debian/usr/lib/x86_64-linux-gnu:$root/usr/lib64"
    [[ ${KERNEL:-} == /* ]] || SERIES=${SERIES:-$STABLE_SERIES}
    prepare_kernel
    build_rpms "$WORK/rpms"
    quietly "Checking them in an empty root" check_rpms
    quietly "Building a signed module package for Linux $RELEASE" check_module_rpm
    # That root has no kernel headers.
    "$WORK/old-cc" -D_GNU_SOURCE -o "$WORK/rpm-capi" vm-tests/c/capi.c -I"$root/usr/include" \
        -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu -L"$root/usr/lib64" -lummunotify
    local use="$loader $root/usr/bin/ummunotify doctor && $loader $WORK/rpm-capi"
    BUILD=packaged MODULE_FILE=$WORK/rpm-module/ummunotify.ko \
        boot "$use && rmmod ummunotify && insmod $(packaged_module) && $use"
    in_empty_root --erase ummunotify-{common,dkms,libs,tools,devel,"modules-$RELEASE"}
    left=$(find "$root" -iname '*ummunotify*')
    [[ -z $left ]] || die "the packages left these behind: $left"
    say "The RPM packages passed. No RPM distribution was booted"
}

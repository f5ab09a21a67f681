# shellcheck shell=bash
# `make dist`, `make deb` and `make test-install`. Runs inside the build root.

NODE=$WORK/node

# build_dist OUTPUT
build_dist() {
    need build
    quietly "Making the source tarball in $1" scripts/make-dist "$1"
    chown -R --reference="$CHECKOUT" "$1"
}

make_debs() {
    local new=$WORK/new-debs
    rm -f "$new"/*.deb
    CARGO_TARGET_DIR=$WORK/deb-target for_old_glibc scripts/build-debs "$new" "$KDIR" "$RELEASE"
    mkdir -p "$1"
    rm -f "$1"/*ummunotify*.deb
    mv "$new"/*.deb "$1"
    needs_only_old_glibc "$WORK"/deb-target/release/c/{ummunotify,*.so}
    lintian --allow-root --fail-on error "$1"/*.deb
    chown -R --reference="$CHECKOUT" "$1"
}

# build_debs OUTPUT
build_debs() {
    prepare_kernel
    [[ $KERNEL-$ARCH-${SUITE_OF[$SERIES]:-trixie} == stock-x86_64-trixie ]] ||
        die "these packages are for Debian 13's stock x86-64 kernels." \
            "For any other, run 'make install-node' or scripts/build-debs on such a machine"
    need portable packaging slurm
    need_old_stacks
    quietly "Building the Debian packages into $1" make_debs "$1"
}

on_node() { chroot "$NODE" env -u CARGO_TARGET_DIR -u CORE_CACHE "$@"; }

node_install() {
    on_node apt-get install -qy --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"
}

# A root of the Debian release that has the prepared kernel, with that kernel and no compiler.
# It has the debs, and a copy of this tree.
create_node() {
    local suite=${SUITE_OF[$SERIES]:-trixie}
    umount -qR "$NODE/proc" "$NODE/dev" || true
    rm -rf --one-file-system "$NODE"
    {
        suite_sources "$suite"
        ! is_backports_series || cat /etc/apt/sources.list.d/backports.list
    } | mmdebstrap --variant=apt --skip=chroot/mount --include=ca-certificates,systemd \
        "$suite" "$NODE" -
    cp --parents /etc/hosts /usr/sbin/policy-rc.d "$SSL_CERT_FILE" "$NODE"
    scripts/copy-tree "$NODE/srv/tree"
    cp -r "$WORK/debs" "$NODE/srv/"
    # These end with the harness's mount namespace.
    mount -t proc proc "$NODE/proc"
    mount --rbind /dev "$NODE/dev"
    mount --make-rprivate "$NODE/dev"
    on_node apt-get update -q
    node_install tiny-initramfs "linux-image-$RELEASE"
}

# install_debs PATTERN...: installs each of our packages that matches.
install_debs() {
    local pattern debs=()
    for pattern; do
        mapfile -t -O ${#debs[@]} debs < <(on_node find /srv/debs -name "${pattern}_*.deb")
    done
    node_install "${debs[@]}"
}

boot_node() { MODULE=0 boot "$HARNESS/node-guest $NODE $1"; }

purge_node() {
    local left
    on_node apt-get purge -qy '?and(?installed,?name(ummunotify))'
    left=$(on_node find / -xdev \( -path /srv -o -path /root/.cargo \) -prune \
        -o -iname '*ummunotify*' -print)
    left+=$(grep -l ummunotify "$NODE"/usr/lib/modules/*/modules.dep || true)
    [[ -z $left ]] || die "the packages left these behind: $left"
}

install_prebuilt() {
    install_debs ummunotify-{'modules-*',common,tools}
    ! on_node sh -c 'command -v cc' || die "the prebuilt package pulled in a compiler"
}

install_with_dkms() {
    node_install gcc pkgconf libc6-dev "linux-headers-$RELEASE"
    install_debs ummunotify-{dkms,common,tools,slurm} 'libummunotify*'
    ! on_node sh -c 'command -v rustc || ls -d /usr/src/linux-source*' ||
        die "the DKMS package pulled in rustc, or the kernel's source"
    ! grep -ri warning "$NODE/var/lib/dkms" --include=make.log || die "the build gave a warning"
}

# The RPM's script, after an upgrade has removed the module, in a chroot whose kernel is not running.
reinstall_as_the_rpm_does() {
    local version
    version=$(on_node modinfo -k "$RELEASE" -F version ummunotify)
    on_node dkms remove "ummunotify/$version" --all
    on_node /srv/tree/scripts/dkms-install "$version"
    on_node modinfo -k "$RELEASE" -n ummunotify | grep /updates/dkms/
}

# A failed build would fail the kernel's own installation.
decline_an_unfit_kernel() {
    local output config=$NODE/usr/src/linux-headers-$RELEASE/include/config/auto.conf
    on_node dkms remove "ummunotify/$(on_node modinfo -k "$RELEASE" -F version ummunotify)" --all
    on_node dkms add "$(on_node sh -c 'echo /usr/src/ummunotify-*')"
    sed -i.whole /^CONFIG_MMU_NOTIFIER=/d "$config"
    output=$(on_node dkms autoinstall -k "$RELEASE" 2>&1) || die "DKMS failed: $output"
    mv "$config.whole" "$config"
    [[ $output == *"not building for "*"without CONFIG_MMU_NOTIFIER"* ]] ||
        die "DKMS gave no reason: $output"
}

test_install_node() {
    quietly "Adding make" node_install make
    quietly "Running make install-node for Linux $SERIES" \
        on_node make -C /srv/tree install-node RELEASE="$RELEASE"
    on_node dpkg -L ummunotify-common | grep -c CHANGELOG.md >/dev/null || die "the changelog is not installed"
    quietly "Adding what builds the C programs" node_install pkgconf
    boot_node dkms
    quietly "Purging" purge_node
}

test_install() {
    SERIES=${SERIES:-$STABLE_SERIES}
    build_debs "$WORK/debs"
    build_module
    quietly "Creating a Debian 13 node" create_node
    quietly "Installing the prebuilt module, with no compiler" install_prebuilt
    boot_node prebuilt
    quietly "Purging" purge_node

    quietly "Installing through DKMS, with no rustc" install_with_dkms
    quietly "Installing it again as the RPM does" reinstall_as_the_rpm_does
    boot_node dkms
    quietly "Offering DKMS an unfit kernel" decline_an_unfit_kernel
    test_install_node

    SERIES=6.1
    build_module
    quietly "Creating a Debian 12 node" create_node
    test_install_node
    say "The packages passed"
}

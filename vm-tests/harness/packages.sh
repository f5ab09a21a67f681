# shellcheck shell=bash
# `make deb` and `make test-install`. Runs inside the build root.

NODE=$WORK/node

# build_debs OUTPUT
build_debs() {
    [[ $KERNEL == stock ]] || die "the packages are for a stock kernel: unset KERNEL"
    prepare_kernel
    say "Building the Debian packages"
    CARGO_TARGET_DIR=$WORK/deb-target scripts/build-debs "$1" "$KDIR" "$(<"$SERIES_DIR/release")"
    lintian --allow-root --fail-on error "$1"/*.deb
    chown -R --reference="$CHECKOUT" "$1"
    say "The packages are in $1"
}

on_node() { chroot "$NODE" env -u CARGO_TARGET_DIR "$@"; }

node_install() {
    on_node apt-get install -qy --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"
}

# create_node PACKAGE...: a Debian 13 root with no compiler, the debs, and a copy of this tree.
create_node() {
    rm -rf --one-file-system "$NODE"
    cat /etc/apt/sources.list /etc/apt/sources.list.d/backports.list |
        mmdebstrap --variant=apt --skip=chroot/mount --include=ca-certificates,systemd \
            trixie "$NODE" -
    cp --parents /etc/hosts /usr/sbin/policy-rc.d "$SSL_CERT_FILE" "$NODE"
    mkdir "$NODE/srv/tree"
    tar -c --exclude={./.git,./target,./dist} . | tar -C "$NODE/srv/tree" -x
    cp -r "$WORK/debs" "$NODE/srv/"
    # These end with the harness's mount namespace.
    mount -t proc proc "$NODE/proc"
    mount --rbind /dev "$NODE/dev"
    on_node apt-get update -q
    node_install "$@"
}

# node_debs PATTERN...: prints the path on the node of each matching package.
node_debs() {
    local pattern
    for pattern; do
        on_node find /srv/debs -name "${pattern}_*.deb"
    done
}

boot_node() { MODULE=0 boot "$HARNESS/node-guest $NODE $1"; }

purge_node() {
    local left
    say "Purging"
    on_node apt-get purge -qy '?and(?installed,?name(ummunotify))'
    left=$(on_node find / -xdev \( -path /srv -o -path /root/.cargo \) -prune \
        -o -iname '*ummunotify*' -print)
    left+=$(grep -l ummunotify "$NODE"/usr/lib/modules/*/modules.dep || true)
    [[ -z $left ]] || die "the packages left these behind: $left"
}

test_install() {
    local release version debs log=$WORK/node.log
    build_debs "$WORK/debs"
    build_module
    release=$(<"$SERIES_DIR/release")
    version=$(dpkg-query -Wf '${Version}' "linux-modules-$release")

    say "A compute node: the prebuilt module, and no compiler"
    create_node "linux-"{base,modules}"-$release=$version"
    mapfile -t debs < <(node_debs ummunotify-{'modules-*',common,tools})
    node_install "${debs[@]}"
    ! on_node sh -c 'command -v cc rustc' || die "the prebuilt package pulled in a compiler"
    boot_node prebuilt
    purge_node

    say "DKMS declines while the kernel's source is missing, and then builds"
    mapfile -t debs < <(node_debs ummunotify-{dkms,common,tools} 'libummunotify*')
    node_install pkgconf "${debs[@]}" "linux-kbuild-${release%-amd64}=$version" \
        "linux-headers-"{"$release","${release%-amd64}-common"}"=$version" 2>&1 | tee "$log"
    grep -q "apt install linux-source-$SERIES=$version" "$log" || die "DKMS gave no reason"
    node_install "linux-source-$SERIES=$version"
    on_node dkms autoinstall -k "$release"
    boot_node dkms

    say "A kernel without Rust still installs"
    node_install tiny-initramfs linux-image-amd64 linux-headers-amd64 2>&1 | tee "$log"
    grep -q "not building for .* without CONFIG_RUST" "$log" || die "DKMS gave no reason"

    say "make install-node, which must reuse the metadata"
    on_node make -C /srv/tree install-node RELEASE="$release"
    ! grep -r "Generating the Rust metadata" "$NODE/var/lib/dkms" --include=make.log ||
        die "the metadata was generated twice"
    purge_node
    say "The packages passed"
}

# shellcheck shell=bash
# Fetches or builds the kernel that KERNEL and SERIES name. Runs inside the build root.

KERNEL=${KERNEL:-stock}
SERIES=${SERIES:-7.3}

# Prints "RELEASE PACKAGE_VERSION IMAGE_PACKAGE" for the newest kernel of the series whose image,
# modules, headers and source are all in the archive. A signed image wins over an unsigned one.
newest_complete_kernel() {
    local image version release package
    for image in linux-binary linux-binary-unsigned; do
        for version in $(apt-cache madison "linux-source-$SERIES" | cut -d'|' -f2 | sort -rV); do
            release=${version%%-*}+deb13-amd64
            for package in "$image" linux-modules linux-headers; do
                apt-cache show "$package-$release=$version" 2>/dev/null |
                    grep -x "Package: $package-$release" >/dev/null || continue 2
            done
            echo "$release $version $image"
            return
        done
    done
    return 1
}

install_stock_kernel() {
    local choice release version image
    apt-get update -q
    choice=$(newest_complete_kernel) ||
        die "Debian's backports no longer carry a complete Linux $SERIES." \
            "Choose a SERIES from: $(apt-cache pkgnames linux-source- | cut -d- -f3 | xargs)"
    read -r release version image <<<"$choice"
    # By version rather than with -t, which would let in a newer rustc.
    apt-get install -qy --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
        {"$image",linux-base,linux-modules,linux-headers}"-$release=$version" \
        {"linux-headers-${release%-amd64}-common","linux-kbuild-${release%-amd64}"}"=$version" \
        "linux-source-$SERIES=$version"
    apt-get clean
    depmod "$release"
    echo "$release" >"$SERIES_DIR/release"
}

unpack_source() {
    mkdir -p "$SERIES_DIR/source"
    tar -xf "/usr/src/linux-source-$SERIES.tar.xz" -C "$SERIES_DIR/source" --strip-components=1
}

build_debug_kernel() {
    local fragment=$HARNESS/debug.config dropped
    local make=(make -C "$SERIES_DIR/source" O="$KDIR" LLVM=1)
    "${make[@]}" KCONFIG_ALLCONFIG="$fragment" allnoconfig
    # Kconfig drops what it cannot satisfy without a word.
    if dropped=$(grep ^CONFIG_ "$fragment" | grep -vxFf "$KDIR/.config"); then
        die "Linux $SERIES did not accept these lines of debug.config: $dropped"
    fi
    "${make[@]}" -j"$(nproc)" bzImage modules
}

# Sets KDIR, KERNEL_IMAGE, KERNEL_MAKE (extra make arguments) and KERNEL_NAME.
# shellcheck disable=SC2034 # The scripts that source this file read them.
prepare_kernel() {
    [[ $KERNEL == stock || $KERNEL == debug ]] || die "KERNEL is '$KERNEL': use stock or debug"
    [[ $SERIES =~ ^[0-9]+\.[0-9]+$ ]] || die "SERIES is '$SERIES': use a series such as 7.3"
    SERIES_DIR=/cache/linux-$SERIES KERNEL_NAME=$KERNEL-$SERIES
    step "$SERIES_DIR/packages.done" installed "Installing Debian's Linux $SERIES" \
        install_stock_kernel
    local release
    release=$(<"$SERIES_DIR/release")
    step "$SERIES_DIR/source.done" "$release" "Unpacking the source of Linux $SERIES" unpack_source

    if [[ $KERNEL == stock ]]; then
        KDIR=$SERIES_DIR/kdir KERNEL_IMAGE=/usr/lib/modules/$release/vmlinuz KERNEL_MAKE=()
        step "$KDIR.done" "$release" "Preparing Linux $release for Rust modules" \
            "$CHECKOUT/scripts/rust-kdir" "/usr/src/linux-headers-$release" \
            "$SERIES_DIR/source" "$KDIR"
    else
        KDIR=$SERIES_DIR/debug KERNEL_IMAGE=$KDIR/arch/x86/boot/bzImage KERNEL_MAKE=(LLVM=1)
        step "$KDIR.done" "$release $(digest "$HARNESS/debug.config")" \
            "Building the debug kernel (about 25 minutes on 2 cores)" build_debug_kernel
    fi
}

# shellcheck shell=bash disable=SC2034 # The scripts that source this file read its variables.
# Fetches or builds the kernel that KERNEL, SERIES, ARCH and PAGES name. Runs inside the build root.

# The series for the Rust-for-Linux build, and the one to use once backports has dropped that.
BACKPORTS_SERIES=7.3 STABLE_SERIES=6.12

# The Debian release whose own kernel each of these is. Any other series comes from backports.
declare -A SUITE_OF=([6.12]=trixie [6.1]=bookworm [5.10]=bullseye)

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

# Whether a kernel for the Rust-for-Linux build is in the cache, or can be had.
backports_kernel_exists() {
    [[ -f /cache/linux-$BACKPORTS_SERIES/packages.done ]] && return
    update_lists &>/dev/null
    SERIES=$BACKPORTS_SERIES newest_complete_kernel >/dev/null
}

install_backports_kernel() {
    local choice release version image
    update_lists
    choice=$(newest_complete_kernel) ||
        die "Debian's backports no longer carry a complete Linux $SERIES." \
            "Choose a SERIES from: ${!SUITE_OF[*]} $(apt-cache pkgnames linux-source- | cut -d- -f3 |
                grep -vx $STABLE_SERIES | xargs)"
    read -r release version image <<<"$choice"
    # By version rather than with -t, which would let in a newer rustc.
    install_packages {"$image",linux-base,linux-modules,linux-headers}"-$release=$version" \
        {"linux-headers-${release%-amd64}-common","linux-kbuild-${release%-amd64}"}"=$version" \
        "linux-source-$SERIES=$version"
    depmod "$release"
    echo "$release" >"$SERIES_DIR/release"
}

unpack_source() {
    mkdir -p "$SERIES_DIR/source"
    tar -xf "/usr/src/linux-source-$SERIES.tar.xz" -C "$SERIES_DIR/source" --strip-components=1
}

# The folder appears only when it is complete.
make_rust_kdir() {
    [[ -d $KDIR ]] ||
        "$CHECKOUT/scripts/rust-kdir" "/usr/src/linux-headers-$RELEASE" "$SERIES_DIR/source" "$KDIR"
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

# settle_unpacked_kernel ROOT RELEASE: does what installing its packages would have done.
settle_unpacked_kernel() {
    local makefile=$1/usr/src/linux-headers-$2/Makefile
    [[ -e $1/lib ]] || ln -s usr/lib "$1/lib"
    # Debian's headers name each other by absolute paths.
    [[ ! -f $makefile || -L $makefile ]] || sed -i "s| /usr/src/| $1/usr/src/|" "$makefile"
    depmod -b "$1" "$2"
}

# unpack_release_kernel ARCHITECTURE FLAVOUR: a Debian release's own kernel, and what builds for it.
unpack_release_kernel() {
    local suite=${SUITE_OF[$SERIES]} root=$SERIES_DIR/root release needs compiler=()
    rm -rf "$root"
    suite_apt "$suite" "$1" apt-get update -q
    release=$(suite_apt "$suite" "$1" apt-cache depends "linux-image-$2" |
        sed -n 's/^ *Depends: linux-image-//p')
    needs=$(suite_apt "$suite" "$1" apt-cache depends "linux-headers-$release")
    unpack_packages "$suite" "$1" "$root" "linux-"{image,headers}"-$release" \
        "$(grep -o 'linux-headers-.*-common$' <<<"$needs")"
    # The headers ask for their release's gcc by name. It and Kbuild's tools run on this machine.
    case $suite in
    bookworm) compiler=(gcc-12 cpp-12 libgcc-12-dev) ;;
    bullseye) compiler=(gcc-10 cpp-10 libgcc-10-dev) ;;
    esac
    unpack_packages "$suite" amd64 "$root" "$(grep -o 'linux-kbuild-.*' <<<"$needs")" "${compiler[@]}"
    settle_unpacked_kernel "$root" "$release"
    echo "$release" >"$SERIES_DIR/release"
}

prepare_release_kernel() {
    [[ $KERNEL == stock ]] || die "the debug kernel is built from backports: unset SERIES and ARCH"
    local architecture=amd64 flavour=amd64
    if [[ $ARCH == arm64 ]]; then
        architecture=arm64 flavour=arm64
        [[ $PAGES == 4k ]] || flavour+=-$PAGES
        SERIES_DIR+=-$flavour KERNEL_NAME+=-$flavour
        prepare_cross_tools
        KERNEL_MAKE=(ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-)
    fi
    step "$SERIES_DIR/packages.done" unpacked "Unpacking Debian's Linux $SERIES for $flavour" \
        unpack_release_kernel $architecture "$flavour"
    RELEASE=$(<"$SERIES_DIR/release")
    KDIR=$SERIES_DIR/root/usr/src/linux-headers-$RELEASE
    KERNEL_IMAGE=$SERIES_DIR/root/boot/vmlinuz-$RELEASE
    KERNEL_MAKE+=("PATH=$SERIES_DIR/root/usr/bin:$PATH")
}

prepare_backports_kernel() {
    need rust-kernel
    step "$SERIES_DIR/packages.done" installed "Installing Debian's Linux $SERIES" \
        install_backports_kernel
    RELEASE=$(<"$SERIES_DIR/release")
    step "$SERIES_DIR/source.done" "$RELEASE" "Unpacking the source of Linux $SERIES" unpack_source

    if [[ $KERNEL == stock ]]; then
        KDIR=$SERIES_DIR/kdir-$RELEASE KERNEL_IMAGE=/usr/lib/modules/$RELEASE/vmlinuz
        step "$KDIR.done" "$RELEASE" "Preparing Linux $SERIES for Rust modules" make_rust_kdir
    else
        need debug-kernel
        KDIR=$SERIES_DIR/debug KERNEL_IMAGE=$KDIR/arch/x86/boot/bzImage KERNEL_MAKE=(LLVM=1)
        step "$KDIR.done" "$RELEASE $(digest "$HARNESS/debug.config")" \
            "Building the debug kernel (about 25 minutes on 2 cores)" build_debug_kernel
    fi
}

# Checks the settings that name a kernel, and gives each its default.
choose_kernel() {
    if [[ ${KERNEL:-} == /* ]]; then
        [[ -z ${SERIES:-}${ARCH:-} ]] || die "KERNEL names a folder, so unset SERIES and ARCH"
        OWN_KERNEL=$KERNEL KERNEL=stock ARCH=x86_64
    fi
    [[ -z ${OWN_KERNEL:-} ]] || return 0
    KERNEL=$(clean "${KERNEL:-stock}") SERIES=$(clean "${SERIES:-}")
    ARCH=$(clean "${ARCH:-x86_64}") PAGES=$(clean "${PAGES:-4k}")
    # Kbuild would read it.
    export -n ARCH
    [[ $KERNEL == stock || $KERNEL == debug ]] || die "KERNEL is '$KERNEL': use stock, debug, or the path of a folder, with a slash in it"
    case $ARCH in
    x86_64 | x86-64 | x86 | amd64) ARCH=x86_64 ;;
    arm64 | aarch64) ARCH=arm64 SERIES=${SERIES:-$STABLE_SERIES} ;;
    *) die "ARCH is '$ARCH': use x86_64 or arm64" ;;
    esac
    [[ $PAGES == 4k || $ARCH-$PAGES == arm64-16k ]] ||
        die "PAGES is '$PAGES': use 4k, or 16k with ARCH=arm64"
    [[ $ARCH != arm64 || $SERIES == "$STABLE_SERIES" ]] ||
        die "SERIES is '$SERIES', and the arm64 guest has only $STABLE_SERIES"
    if [[ -z $SERIES ]] && backports_kernel_exists; then
        SERIES=$BACKPORTS_SERIES
    elif [[ -z $SERIES ]]; then
        SERIES=$STABLE_SERIES
        say "Debian's backports no longer carry Linux $BACKPORTS_SERIES: using Debian 13's own" \
            "Linux $SERIES, with the portable build"
    fi
    [[ $SERIES =~ ^[0-9]+\.[0-9]+$ ]] ||
        die "SERIES is '$SERIES': use a series such as $STABLE_SERIES"
}

is_backports_series() { [[ -z ${OWN_KERNEL:-} && ! -v SUITE_OF[$SERIES] ]]; }

# Sets KDIR, RELEASE, KERNEL_IMAGE, KERNEL_MAKE (extra make arguments) and KERNEL_NAME.
prepare_kernel() {
    choose_kernel
    need build
    if [[ -n ${OWN_KERNEL:-} ]]; then
        # A kernel's own build tools need these libraries.
        need own-kernel
        prepare_own_kernel
        return
    fi
    SERIES_DIR=/cache/linux-$SERIES KERNEL_NAME=$KERNEL-$SERIES KERNEL_MAKE=()
    if is_backports_series; then
        prepare_backports_kernel
    else
        prepare_release_kernel
    fi
}

# shellcheck shell=bash
# Builds the module and the programs that the guest runs. Runs inside the build root.

STAGE=$WORK/stage
mkdir -p "$STAGE/bin"
export CORE_CACHE=/cache/core

# make_module DIR [ARGUMENT...]: builds the copy of the module in DIR, and allows no warning from
# the compiler, objtool or modpost.
make_module() {
    make -C "$1" KDIR="$KDIR" "${KERNEL_MAKE[@]}" KCFLAGS=-Werror "${@:2}" 2>&1 | tee "$1/output"
    ! grep -i 'warning' "$1/output" || { rm -f "$1"/{,kmod/}*.o && die "the build gave a warning"; }
}

# Sets MODULE_FILE and BUILD.
build_module() {
    prepare_kernel
    BUILD=rust-for-linux
    if is_on PORTABLE || ! is_backports_series; then
        BUILD=portable
        need portable
    fi
    # Older kernels can build only beside the source.
    local dir=$WORK/module-$KERNEL_NAME-$BUILD
    scripts/copy-module "$dir"
    quietly "Building the $BUILD module for $KERNEL_NAME" make_module "$dir"
    MODULE_FILE=$dir/ummunotify.ko
    [[ $(modinfo -F build "$MODULE_FILE") == "$BUILD" ]] || die "make chose the other build"
}

# Sets BROKEN_MODULE_FILE, which reports only unmaps, for the tests of the selftest.
build_broken_module() {
    local dir=${MODULE_FILE%/*}-broken
    scripts/copy-module "$dir"
    sed -i 's/^\( *Kind::Other =>\) .*/\1 None,/' "$dir/kmod/filter.rs"
    quietly "Building a module with a broken filter for $KERNEL_NAME" make_module "$dir"
    # shellcheck disable=SC2034 # boot.sh reads it.
    BROKEN_MODULE_FILE=$dir/ummunotify.ko
}

# stage_cargo ARGUMENT...: builds with cargo, and puts each executable on the guest's PATH.
stage_cargo() {
    local name path built
    built=$(cargo build --locked --message-format=json-render-diagnostics "$@" |
        jq -r 'select(.executable) | "\(.target.name) \(.executable)"')
    while read -r name path; do
        ln -f "$path" "$STAGE/bin/$name"
    done <<<"$built"
}

stage_userspace() {
    stage_cargo -p ummunotify --all-features --examples
    make -C userspace install PROFILE=dev PREFIX="$STAGE"
}

build_userspace() {
    need rdma
    quietly "Building the libraries and programs" stage_userspace
}

stage_vm_tests() {
    stage_cargo -p vm-tests --all-features --test vm-tests
    make -C vm-tests/c STAGE="$STAGE"
}

build_vm_tests() {
    build_userspace
    need mpi peers tests
    quietly "Building the VM tests" stage_vm_tests
}

OLD_STACKS=/cache/old-stacks

# Debian has no glibc that is older than 2.36 and runs its libfabric, so that is conda-forge's.
unpack_old_stacks() {
    command -v micromamba >/dev/null ||
        die "an older glibc needs micromamba: install it on PATH, and run this again"
    rm -rf $OLD_STACKS
    unpack_packages bookworm amd64 $OLD_STACKS/debian libucx{0,-dev} libfabric{1,-dev} libibverbs1 \
        ibverbs-providers librdmacm1 libnl-{,route-}3-200 libnuma1 libpsm-infinipath1 libpsm2-2 \
        libuuid1
    # Debian 12's needs glibc 2.35.
    unpack_packages bullseye amd64 $OLD_STACKS/debian libgcc-s1
    ln -s ../libpsm1/libpsm_infinipath.so.1.16 $OLD_STACKS/debian/usr/lib/x86_64-linux-gnu/libpsm_infinipath.so.1
    cp -a $OLD_STACKS/debian/lib/x86_64-linux-gnu $OLD_STACKS/debian/usr/lib
    micromamba create -y --no-deps -r $OLD_STACKS/mamba -p $OLD_STACKS/glibc -c conda-forge \
        --ssl-verify "$SSL_CERT_FILE" sysroot_linux-64=2.34
}

need_old_stacks() {
    step $OLD_STACKS.done unpacked "Unpacking older UCX, libfabric and glibc" unpack_old_stacks
}

build_old_stacks() {
    need_old_stacks
    quietly "Building the programs for those" \
        make -C vm-tests/c STAGE="$STAGE" OLD_STACKS=$OLD_STACKS old
}

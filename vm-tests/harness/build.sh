# shellcheck shell=bash
# Builds the module and the programs that the guest runs. Runs inside the build root.

STAGE=$WORK/stage
mkdir -p "$STAGE/bin"
export CORE_CACHE=/cache/core

# make_module DIR [ARGUMENT...]: builds the copy of the module in DIR, and allows no warning from
# the compiler, objtool or modpost. A user's own kernel may come from another compiler than ours.
make_module() {
    make -C "$1" KDIR="$KDIR" "${KERNEL_MAKE[@]}" KCFLAGS=-Werror "${@:2}" 2>&1 | tee "$1/output"
    ! grep -i 'warning' "$1/output" | grep -v 'differs from the one used to build the kernel' ||
        { rm -f "$1"/{,kmod/}*.o && die "the build gave a warning"; }
}

# Sets MODULE_FILE and BUILD.
build_module() {
    prepare_kernel
    BUILD=rust-for-linux
    if is_on PORTABLE || ! is_backports_series; then
        BUILD=portable
        KERNEL_MAKE+=(PORTABLE=1)
        need portable
    fi
    # Older kernels can build only beside the source.
    # shellcheck disable=SC2153 # kernel.sh sets it.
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
    need mpi peers tests programs
    quietly "Building the VM tests" stage_vm_tests
}

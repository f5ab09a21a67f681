# shellcheck shell=bash
# Builds the module and the programs that the guest runs. Runs inside the build root.

STAGE=$WORK/stage
mkdir -p "$STAGE/bin"

# kbuild OUTPUT_DIR [ARGUMENT...]
kbuild() {
    mkdir -p "$1"
    make -s -C "$KDIR" M="$CHECKOUT" MO="$1" "${KERNEL_MAKE[@]}" "${@:2}" modules
}

# Sets MODULE_FILE.
build_module() {
    prepare_kernel
    say "Building the module for $KERNEL_NAME"
    kbuild "$WORK/module-$KERNEL_NAME"
    # shellcheck disable=SC2034 # boot.sh reads it.
    MODULE_FILE=$WORK/module-$KERNEL_NAME/ummunotify.ko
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

build_userspace() {
    say "Building the libraries and programs"
    stage_cargo --workspace --all-features --examples
    make -s -C userspace install PROFILE=dev PREFIX="$STAGE"
    make -s -C vm-tests/c STAGE="$STAGE" examples
}

build_vm_tests() {
    say "Building the VM tests"
    stage_cargo --workspace --all-features --test vm-tests
    make -s -C vm-tests/c STAGE="$STAGE"
}

# shellcheck shell=bash
# The checks that need no guest. Runs inside the build root.

# with_loom COMMAND [ARGUMENT...]: runs a cargo command on the model checks.
with_loom() {
    RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR=$WORK/loom \
        cargo "$1" --locked -p ummunotify --features simulator --test loom "${@:2}"
}

lint() {
    prepare_kernel
    say "Linting"
    cargo fmt --all --check
    rustfmt --check kmod/ummunotify_main.rs
    cargo clippy --locked --workspace --all-features --all-targets --test vm-tests -- -D warnings
    cargo clippy --locked -- -D warnings
    with_loom clippy -- -D warnings
    RUSTDOCFLAGS=-Dwarnings cargo doc --locked --no-deps --all-features --lib
    make -s -C userspace check-header || die "a C header is out of date: run 'make header'"
    diff <(readme_example) <(tail -n +3 userspace/ummunotify/examples/readme.rs) ||
        die "the README's example differs from examples/readme.rs"
    kbuild "$WORK/clippy-$KERNEL_NAME" CLIPPY=1 KRUSTFLAGS=-Dwarnings
    grep -rlE --exclude-dir={.git,target,dist} '^#!.*\b(ba)?sh$|^# shellcheck shell=' . |
        xargs shellcheck --external-sources --source-path=SCRIPTDIR
}

test_host() {
    prepare_kernel
    say "Running the host tests"
    # The VM tests' target has `test = false`, so this leaves them out.
    cargo test --locked --workspace --all-features
    with_loom test
    "$HARNESS/build-errors" "$KDIR"
}

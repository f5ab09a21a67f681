# shellcheck shell=bash
# The checks that need no guest. Runs inside the build root.

# with_loom COMMAND [ARGUMENT...]: runs a cargo command on the model checks.
with_loom() {
    RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR=${LOOM_TARGET:-$WORK/loom} \
        cargo "$1" --locked -p ummunotify --test loom "${@:2}"
}

# Debian's rustc has no sanitizer runtime, and gcc's has the same interface.
with_sanitizer() {
    RUSTC_BOOTSTRAP=1 CARGO_TARGET_DIR=$WORK/sanitizer \
        RUSTFLAGS='-Zsanitizer=address -Zexternal-clangrt -Zpre-link-arg=-Wl,--no-as-needed,-lasan' \
        cargo test --locked -p ummunotify --target x86_64-unknown-linux-gnu \
        --test cache --test kinds --test model --test never_worse
}

# The checkout may belong to another user than root.
tracked() { git -c safe.directory="$CHECKOUT" "$@"; }

lint_text() {
    tracked ls-files -z '*.rs' | xargs -0 rustfmt --check
    tracked grep -zlE '^#!.*\b(ba)?sh$|^# shellcheck shell=' -- ':!*.md' |
        xargs -0 shellcheck --external-sources --source-path=SCRIPTDIR
    tracked ls-files -z '*.py' | xargs -0 flake8 --max-line-length=100
    make -s -C userspace check-header || die "a C header is out of date: run 'make header'"
    diff <(readme_example) <(tail -n +3 userspace/ummunotify/examples/readme.rs) ||
        die "the README's example differs from examples/readme.rs"
}

lint_crates() {
    cargo clippy --locked --workspace --all-features --all-targets --test vm-tests -- -D warnings
    cargo clippy --locked -- -D warnings
    with_loom clippy -- -D warnings
    RUSTDOCFLAGS=-Dwarnings cargo doc --locked --no-deps --all-features --lib
}

lint_module() {
    CLIPPY=1 scripts/build-logic x86 "$WORK/clippy-logic.o"
    is_backports_series || return 0
    scripts/copy-module "$WORK/clippy-$KERNEL_NAME"
    make_module "$WORK/clippy-$KERNEL_NAME" PORTABLE=0 CLIPPY=1 KRUSTFLAGS=-Dwarnings
}

lint() {
    prepare_kernel
    need portable rdma peers lint git
    quietly "Checking the format, the scripts and the headers" lint_text
    quietly "Linting the crates" lint_crates
    quietly "Linting the module" lint_module
    is_backports_series || say "Linux $SERIES has no Rust support, so kmod/sys/rust was not linted"
}

host_tests() {
    # The VM tests' target has `test = false`, so this leaves them out.
    cargo test --locked --workspace --all-features
    with_loom test
    with_sanitizer
    "$HARNESS/build-errors" "$KDIR" "${KERNEL_MAKE[@]}"
    "$HARNESS/site-hooks" "$WORK/site"
}

test_host() {
    local message="Running the host tests"
    prepare_kernel
    need portable rdma peers git slurm
    quietly "$message" host_tests
    grep -oE '[0-9]+ passed[;,] [0-9]+ failed' "$(log_for "$message")" |
        awk '{ passed += $1; failed += $3 } END { print "host:", passed, "passed,", failed, "failed" }'
}

# weaken FILE LINE: the model checks must fail if that line's ordering is relaxed.
weaken() {
    local log=$WORK/orderings.log
    sed -i -E "$2s/\b(Ordering::)?(Acquire|Release)\)/std::sync::atomic::Ordering::Relaxed)/" "$1"
    # A relaxed fence is no fence.
    sed -i -E "$2{/fence\(/d}" "$1"
    with_loom test --no-run >"$log" 2>&1 || die "$1:$2 does not build when it is weakened: see $log"
    if with_loom test >"$log" 2>&1; then
        echo "$1:$2 can be weakened, and loom does not notice" | tee -a unnoticed
    else
        echo "$1:$2 is needed"
    fi
    cp "$CHECKOUT/$1" "$1"
}

# `make test-orderings`. It leaves out reopening a lost descriptor, which the simulator never does.
test_orderings() {
    local file line source=userspace/ummunotify/src
    # Cargo would take a weakened build for one of the checkout, whose files are older.
    local LOOM_TARGET=$WORK/weakened/target
    need build
    rm -rf "$WORK/weakened"
    scripts/copy-tree "$WORK/weakened"
    cd "$WORK/weakened" || exit
    quietly "Running the model checks" with_loom test
    while IFS=: read -r file line _; do
        weaken "$file" "$line"
    done < <(cd "$CHECKOUT" && grep -rnE '\b(Acquire|Release)\)' $source/cache/lookup $source/monitor |
        grep -v 'Loom cannot reach')
    [[ ! -f unnoticed ]] || die "either an ordering is needless, or a model check is missing"
}

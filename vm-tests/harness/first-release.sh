# shellcheck shell=bash
# Builds release 0.1.0 from git's history, to hold today's code to it. Runs inside the build root.

FIRST_COMMIT=9757e2c
FIRST=$WORK/first-release

# It needs the git packages.
has_first_release() {
    tracked cat-file -e "$FIRST_COMMIT^{commit}" 2>/dev/null && return
    say "This copy lacks the commit of release 0.1.0, so the checks against it are left out"
    return 1
}

unpack_first_release() {
    rm -rf "$FIRST/tree"
    mkdir -p "$FIRST/tree"
    tracked archive "$FIRST_COMMIT" | tar -C "$FIRST/tree" -x
}

need_first_release() {
    step "$FIRST/tree.done" "$FIRST_COMMIT" "Unpacking release 0.1.0" unpack_first_release
}

# Its tests and examples take the place of today's, in a copy of this tree.
compile_first_release_tests() {
    local crate=userspace/ummunotify copy=$FIRST/mixed
    rm -rf "$copy"
    scripts/copy-tree "$copy"
    rm -r "${copy:?}/$crate"/{tests,examples}
    cp -r "$FIRST/tree/$crate"/{tests,examples} "$copy/$crate"
    (cd "$copy" && cargo check --locked -p ummunotify --all-features --tests --examples)
}

stage_first_release() {
    local out=$FIRST/stage
    local compile=(gcc -O2 -Wall -Wextra -Werror -D_GNU_SOURCE "$FIRST/tree/vm-tests/c/capi.c")
    # A folder of its own, since its crates have the same names as today's.
    (cd "$FIRST/tree" && CARGO_TARGET_DIR=$FIRST/target cargo build --locked -p ummunotify-capi)
    install -D "$FIRST/target/debug/libummunotify_capi.so" "$out/lib/libummunotify.so.0"
    "${compile[@]}" -o "$out/capi" -I"$FIRST/tree/userspace/capi/include" "$out/lib/libummunotify.so.0"
    "${compile[@]}" -o "$out/capi-rebuilt" -I"$STAGE/include" -L"$STAGE/lib" -lummunotify
    is_backports_series || return 0
    cp -aTu "$FIRST/tree" "$FIRST/$KERNEL_NAME"
    make -C "$FIRST/$KERNEL_NAME" KDIR="$KDIR" "${KERNEL_MAKE[@]}"
}

build_first_release() {
    need_first_release
    quietly "Building release 0.1.0" stage_first_release
}

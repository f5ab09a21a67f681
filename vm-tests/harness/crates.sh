# shellcheck shell=bash
# `make test-crates`. Runs inside the build root.

readme_example() { awk '/^```/ { inside = /rust/; next } inside' "$CHECKOUT/README.md"; }

# outside_project DIR NAME DEPENDENCY_LINES: builds the README's example as the program NAME.
outside_project() {
    mkdir -p "$1/$2/src"
    readme_example >"$1/$2/src/main.rs"
    printf '[package]\nname = "%s"\nedition = "2024"\n\n[dependencies]\n%s\n' "$2" "$3" \
        >"$1/$2/Cargo.toml"
    (cd "$1/$2" && cargo build && cp "$CARGO_TARGET_DIR/debug/$2" "$STAGE/bin/")
}

test_crates() {
    local scratch=$WORK/crates crate
    local -x CARGO_TARGET_DIR=$WORK/crates-target
    build_module
    need packaging
    rm -rf "$scratch" "$CARGO_TARGET_DIR/package"
    # A commit of the working tree, so that the test sees uncommitted changes too.
    scripts/copy-tree "$scratch/clone"
    git -C "$scratch/clone" init -q
    git -C "$scratch/clone" add -A
    git -C "$scratch/clone" -c user.name=test -c user.email=test@example.org commit -qm snapshot

    say "Packaging the crates"
    (
        cd "$scratch/clone" || exit
        cargo package -p ummunotify-uapi
        # Cargo 1.85 looks for the dependency in the registry, where it is not until published.
        cargo package -p ummunotify --config 'patch.crates-io.ummunotify-uapi.path="uapi"'
    )
    for crate in ummunotify-uapi ummunotify; do
        mkdir "$scratch/$crate"
        tar -C "$scratch/$crate" --strip-components=1 \
            -xf "$CARGO_TARGET_DIR/package/$crate"-[0-9]*.crate
        (cd "$scratch/$crate" && ls README.md LICENSE-MIT LICENSE-APACHE >/dev/null)
    done

    say "Building the README's example from the packages, and from a git URL"
    outside_project "$scratch" from-packages "ummunotify.path = '../ummunotify'
[patch.crates-io]
ummunotify-uapi.path = '../ummunotify-uapi'"
    outside_project "$scratch" from-git "ummunotify.git = 'file://$scratch/clone'"
    boot 'from-packages | grep "7 is stale" && from-git | grep "7 is stale"'
}

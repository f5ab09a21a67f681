# shellcheck shell=bash disable=SC2034 # The scripts that source this file read its variables.
# Prepares a kernel that the user has built or unpacked, in the folder OWN_KERNEL, which it never writes
# to. Runs inside the build root.

OLD_COMPILER=/cache/old-compiler

# RHEL 8's objtool crashes on what today's assembler writes, and knows only gcc 8's names for cold code.
# Its module_init() draws a warning that gcc 8 does not have.
unpack_old_compiler() {
    unpack_packages bullseye amd64 $OLD_COMPILER {gcc,cpp}-10 libgcc-10-dev \
        binutils{,-x86-64-linux-gnu} libbinutils libctf{,-nobfd}0
    cat >$OLD_COMPILER/gcc <<EOF
#!/bin/sh
export PATH=$OLD_COMPILER/usr/bin:\$PATH LD_LIBRARY_PATH=$OLD_COMPILER/usr/lib/x86_64-linux-gnu
exec gcc-10 -fno-reorder-blocks-and-partition -Wno-missing-attributes "\$@"
EOF
    chmod +x $OLD_COMPILER/gcc
}

# copy_built_kernel ROOT: lays its image and modules out as a package would.
copy_built_kernel() {
    local modules=$1/lib/modules/$RELEASE
    mkdir -p "$modules/kernel"
    cd "$OWN_KERNEL" || exit
    cp arch/x86/boot/bzImage "$modules/vmlinuz"
    find . -name '*.ko' -exec cp --parents -t "$modules/kernel" {} +
    find . -maxdepth 1 -name 'modules.*' -exec cp -t "$modules" {} +
    depmod -b "$1" "$RELEASE"
}

# copy_unpacked_kernel ROOT
copy_unpacked_kernel() {
    mkdir -p "$1"
    cp -af "$OWN_KERNEL/." "$1"
    settle_unpacked_kernel "$1" "$RELEASE"
}

# first_of PATH...: prints the first that exists.
first_of() {
    local path
    for path; do
        [[ ! -e $path ]] || { echo "$path" && return; }
    done
    return 1
}

image_in() { first_of "$1"/{{,usr/}lib/modules/"$RELEASE"/vmlinuz,boot/vmlinuz-"$RELEASE"}; }

headers_in() { first_of "$1"/usr/src/{kernels/,linux-headers-}"$RELEASE"; }

prepare_own_kernel() {
    local image=$OWN_KERNEL/arch/x86/boot/bzImage copy=copy_built_kernel releases root major
    if [[ -f $image ]]; then
        RELEASE=$(<"$OWN_KERNEL/include/config/kernel.release")
    else
        copy=copy_unpacked_kernel
        mapfile -t releases < <(find "$OWN_KERNEL"/{,usr/}lib/modules -mindepth 1 -maxdepth 1 \
            -printf '%f\n' 2>/dev/null | sort -u)
        ((${#releases[@]} == 1)) ||
            die "$OWN_KERNEL is neither a built tree with arch/x86/boot/bzImage, nor the unpacked" \
                "packages of one kernel: it has ${#releases[@]} in lib/modules"
        RELEASE=${releases[0]}
        image=$(image_in "$OWN_KERNEL") ||
            die "$OWN_KERNEL has no vmlinuz: unpack the package with the image there too"
        headers_in "$OWN_KERNEL" >/dev/null ||
            die "$OWN_KERNEL has no headers: unpack kernel-devel or linux-headers there too"
    fi
    # Adding a module makes it another kernel.
    root=/cache/own-kernels/$(find "$OWN_KERNEL" -name '*.ko*' -printf '%p %T@\n' | sort | digest - "$image")
    step "$root.done" copied "Copying Linux $RELEASE" $copy "$root"
    KERNEL_IMAGE=$(image_in "$root") KDIR=$(headers_in "$root" || echo "$OWN_KERNEL")
    KERNEL_NAME=own-$RELEASE KERNEL_MAKE=("PATH=$root/usr/bin:$PATH")

    # The name by which not-offered.txt knows it.
    major=$(sed -n 's/^#define RHEL_MAJOR //p' "$KDIR/include/generated/uapi/linux/version.h")
    SERIES=${major:+el$major}
    SERIES=${SERIES:-$(grep -oE '^[0-9]+\.[0-9]+' <<<"$RELEASE")}
    if [[ $SERIES == el8 ]]; then
        step $OLD_COMPILER.done "$(declare -f unpack_old_compiler | digest -)" \
            "Unpacking Debian 11's compiler" unpack_old_compiler
        KERNEL_MAKE+=("CC=$OLD_COMPILER/gcc")
    fi
}

# shellcheck shell=bash
# The arm64 guest: cross tools, and a boot from an initramfs. Runs inside the build root.

CROSS=/cache/arm64
ARM64_TARGET=aarch64-unknown-linux-gnu

# Installing Debian's cross compiler would remove gcc-multilib, which the 32-bit client needs.
unpack_cross_tools() {
    rm -rf $CROSS
    unpack_packages trixie amd64 $CROSS/host binutils-aarch64-linux-gnu \
        {cpp,gcc}-14-aarch64-linux-gnu \
        {libgcc-14-dev,libgcc-s1,libc6,libc6-dev,linux-libc-dev}-arm64-cross
    unpack_packages trixie arm64 $CROSS/guest busybox-static "libstd-rust-dev=$1"
    printf '#!/bin/sh\nexec aarch64-linux-gnu-gcc-14 --sysroot=%s "$@"\n' $CROSS/host \
        >$CROSS/host/usr/bin/aarch64-linux-gnu-gcc
    chmod +x $CROSS/host/usr/bin/aarch64-linux-gnu-gcc
    ln -sfn $CROSS/guest/usr/lib/rustlib/$ARM64_TARGET /usr/lib/rustlib/$ARM64_TARGET
}

prepare_cross_tools() {
    local rust
    rust=$(dpkg-query -Wf '${Version}' rustc)
    step $CROSS.done "$rust" "Unpacking the arm64 cross compiler" unpack_cross_tools "$rust"
    export PATH=$CROSS/host/usr/bin:$PATH LD_LIBRARY_PATH=$CROSS/host/usr/lib/x86_64-linux-gnu
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    STAGE=$WORK/stage-arm64
    mkdir -p "$STAGE/bin"
}

stage_arm64_programs() {
    stage_cargo --target $ARM64_TARGET -p vm-tests -p ummunotify-cli --bins --test vm-tests
    make -C vm-tests/c STAGE="$STAGE" CC=aarch64-linux-gnu-gcc bare
}

build_arm64_programs() { quietly "Building the programs for arm64" stage_arm64_programs; }

# make_initramfs RUN_DIR: each file keeps its path, so the guest's settings hold as they are.
make_initramfs() (
    local root=$1/root
    mkdir -p "$root"/{usr/bin,usr/sbin,lib,dev,proc,sys,tmp}
    ln -s usr/bin "$root/bin"
    cp $CROSS/guest/usr/bin/busybox "$root/usr/bin"
    cp $CROSS/host/usr/aarch64-linux-gnu/lib/{ld-*,libc.so.6,libm.so.6,libgcc_s.so.1} "$root/lib"
    mkdir -p "$root/lib/modules/$RELEASE"
    xzcat "$SERIES_DIR/root/lib/modules/$RELEASE/kernel/drivers/block/brd.ko.xz" \
        >"$root/lib/modules/$RELEASE/brd.ko"
    cp --parents "$STAGE"/bin/* "$MODULE_FILE" ${BROKEN_MODULE_FILE:+"$BROKEN_MODULE_FILE"} \
        "$HARNESS/guest" "$1"/{settings,command} "$root"
    cp "$HARNESS/arm64-init" "$root/init"
    cd "$root" || exit
    find . | cpio --quiet -o -H newc >"$1/initramfs"
)

# run_arm64 RUN_DIR CPUS SECONDS: the first serial port is the console, and a second the output.
run_arm64() {
    local run=$1 cpus=$2 options=(-m "${MEMORY:-3G}")
    make_initramfs "$run"
    # Two nodes, so that tests can migrate pages.
    ((cpus < 2)) || [[ -n ${MEMORY:-} ]] ||
        options+=(-object "memory-backend-ram,id=first,size=1536M"
            -object "memory-backend-ram,id=second,size=1536M"
            -numa "node,memdev=first,cpus=0" -numa "node,memdev=second,cpus=1-$((cpus - 1))")
    # The emulator's own pointer authentication is far quicker than the architected one.
    timeout --foreground --kill-after=10 "$3" qemu-system-aarch64 -M virt -accel tcg \
        -cpu max,pauth-impdef=on,sve=off,sme=off -smp "$cpus,sockets=$cpus" "${options[@]}" \
        -nodefaults -nic none -display none -no-reboot -serial "file:$run/console" -serial stdio \
        -kernel "$KERNEL_IMAGE" -initrd "$run/initramfs" \
        -append "console=ttyAMA0 panic=-1 quiet cryptomgr.notests $VM_MARK RUN=$run \
            GUEST=$HARNESS/guest" || return
    local status
    status=$(sed -n 's/.*the guest has finished with status \([0-9]*\).*/\1/p' "$run/console")
    [[ -z $status ]] || : >"$run/finished"
    return "${status:-1}"
}

# shellcheck shell=bash
# Boots the prepared kernel, and judges the run. Runs inside the build root.

# Lines that mean a kernel bug. OOM kills and injected faults print none of these.
KERNEL_TROUBLE='WARNING:|BUG:|Oops|Kernel panic|rust_kernel: panicked|detected stalls?'
KERNEL_TROUBLE+='|blocked for more than|kmemleak: [0-9]+ new'

# Scripts that load the module look for this on the kernel's command line.
VM_MARK=ummunotify_test_vm

# Without hardware support, a /dev/kvm cannot run a stock kernel.
has_kvm() { [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; }

# run_x86_64 RUN_DIR CPUS SECONDS: boots with virtme-ng, whose root is the build root.
run_x86_64() {
    local run=$1 cpus=$2
    local options=(--run "$KERNEL_IMAGE" --memory "${MEMORY:-3G}" --user root --append "$VM_MARK"
        --rwdir "$CHECKOUT" --rwdir "$run" --cwd "$CHECKOUT")
    if is_on ICOUNT; then
        # One guest nanosecond is then one instruction.
        cpus=1
        options+=(--disable-kvm --qemu-opts='-icount shift=0,sleep=off')
    elif ! has_kvm; then
        options+=(--disable-kvm)
    fi
    # Two nodes, so that tests can migrate pages.
    ((cpus < 2)) || [[ -n ${MEMORY:-} ]] ||
        options+=(--numa "1536M,cpus=0" --numa "1536M,cpus=1-$((cpus - 1))")
    options+=(--cpus "$cpus,sockets=$cpus")
    # Early in a boot, identify_cpu() forgets for a moment that paging has five levels. KASAN takes
    # any interrupt then for a wild access, which taints the kernel and turns its checks off.
    [[ $KERNEL != debug ]] || options+=(--append kmemleak=on --append no5lvl)
    # After an oops, the guest would often hang until its time was up.
    options+=(--append oops=panic)
    # Before Linux 5.15, the kernel cannot mount virtiofs as its root by itself.
    [[ -z ${OWN_KERNEL:-} ]] || options+=(--force-initramfs)
    # virtiofsd fills the guest's pages behind QEMU's back, so QEMU would go on running what it had
    # translated from a page's earlier contents. The guest's own clearing of the page discards that.
    options+=(--append init_on_alloc=1)

    if [[ ! -s $run/command ]]; then
        printf '#!/bin/sh\nexec %q %q\n' "$HARNESS/guest" "$run" >"$run/shell"
        chmod +x "$run/shell"
        vng "${options[@]}" --shell "$run/shell"
        return
    fi
    # QEMU opens its streams several times, so they must be pipes: in a file they would overwrite
    # each other.
    : | timeout --kill-after=10 "$3" vng "${options[@]}" --exec "$HARNESS/guest $run" \
        --qemu-opts="-set chardev.console.path=$run/console" 2> >(cat >&2) | cat
}

# boot COMMAND: runs COMMAND as root in the guest, or a shell if it is empty. It fails if COMMAND
# does, if the kernel reports trouble, or after TIMEOUT seconds. The console is always kept.
boot() {
    local run status=0 cpus=${CPUS:-2} limit=${TIMEOUT:-1800} rdma=0 module=0 console lacks verdict=
    [[ $limit =~ ^[0-9]+$ ]] || die "TIMEOUT is '$limit': use a number of seconds"
    [[ $cpus =~ ^[1-9][0-9]*$ ]] || die "CPUS is '$cpus': use a whole number"
    [[ -n $1 || -t 0 ]] || die "a shell needs a terminal: pass RUN='command'"
    if is_on RDMA; then rdma=1; fi
    if MODULE=${MODULE:-1} is_on MODULE; then module=1; fi
    [[ $ARCH-$rdma != arm64-1 ]] || die "the arm64 guest has no Soft-RoCE: unset RDMA or ARCH"
    if [[ $ARCH == arm64 ]]; then need arm64; else need guest; fi

    lacks=$(not_offered)
    run=$(mktemp -d "$WORK/run.XXXXXX")
    chmod 755 "$run"
    printf 'export %s=%q\n' RDMA $rdma MODULE $module STAGE "$STAGE" KERNEL "$KERNEL" \
        UMMUNOTIFY_KO "$MODULE_FILE" BROKEN_KO "${BROKEN_MODULE_FILE:-}" SEED "${SEED:-}" \
        MINUTES "${MINUTES:-}" OLD_STACKS "$OLD_STACKS" OTHER_MPIS "$OTHER_MPIS" \
        NOT_OFFERED "${lacks//$'\n'/ }" >"$run/settings"
    printf '%s' "$1" >"$run/command"
    : >"$run/console"

    say "Booting $KERNEL_NAME, with the $BUILD build"
    { flock -s 8 && "run_$ARCH" "$run" "$cpus" "$limit" 8>&-; } 8>"$ROOT_LOCK" || status=$?

    if ((status == 124 || status == 137)) && [[ ! -f $run/finished ]]; then
        verdict="the guest did not finish in $limit seconds (TIMEOUT= sets the limit)"
    elif grep -qE "$KERNEL_TROUBLE" "$run/console" || [[ -f $run/tainted ]]; then
        verdict="the guest's kernel reported a problem"
    elif [[ -n $1 && ! -f $run/finished ]]; then
        verdict="the guest stopped before the command had finished"
    fi
    # The console is quiet during the boot, which the guest's own log covers too.
    console=$(log_for "console $KERNEL_NAME $BUILD $(date +%y%m%d.%H%M%S)")
    cat "$run/console" "$run/tainted" >"$console" 2>/dev/null || true
    rm -rf "$run"
    if [[ -n $verdict ]]; then
        grep -aE -m3 -B2 -A70 "$KERNEL_TROUBLE" "$console" >&2 || tail -n 100 "$console" >&2
        die "$verdict. Its console is in $ROOT_OUTSIDE$console"
    fi
    return $status
}

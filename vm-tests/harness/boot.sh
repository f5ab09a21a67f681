# shellcheck shell=bash
# Boots the prepared kernel with virtme-ng. Runs inside the build root.

# Lines that mean a kernel bug. OOM kills and injected faults print none of these.
KERNEL_TROUBLE='WARNING:|BUG:|Oops|Kernel panic|rust_kernel: panicked|detected stalls?'
KERNEL_TROUBLE+='|blocked for more than|kmemleak: [0-9]+ new'

is_on() {
    case ${!1:-0} in
    1 | yes | on | true) ;;
    0 | no | off | false) return 1 ;;
    *) die "$1 is '${!1}': use 1 or 0" ;;
    esac
}

# boot COMMAND: runs COMMAND as root in the guest, or a shell if it is empty. It fails if COMMAND
# does, if the kernel reports trouble, or after TIMEOUT seconds.
boot() {
    local command=$1 run status=0 cpus=${CPUS:-2} limit=${TIMEOUT:-1800}
    [[ $limit =~ ^[0-9]+$ ]] || die "TIMEOUT is '$limit': use a number of seconds"
    run=$(mktemp -d "$WORK/run.XXXXXX")
    chmod 755 "$run"

    local options=(--run "$KERNEL_IMAGE" --memory "${MEMORY:-3G}" --user root
        --rwdir "$CHECKOUT" --rwdir "$run" --cwd "$CHECKOUT")
    if is_on ICOUNT; then
        # One guest nanosecond is then one instruction.
        cpus=1
        options+=(--disable-kvm --qemu-opts='-icount shift=0,sleep=off')
    elif [[ ! -w /dev/kvm ]] || ! grep -qwE 'vmx|svm' /proc/cpuinfo; then
        # Without hardware support, a /dev/kvm cannot run a stock kernel.
        options+=(--disable-kvm)
    fi
    # Two nodes, so that tests can migrate pages.
    ((cpus < 2)) || [[ -n ${MEMORY:-} ]] ||
        options+=(--numa "1536M,cpus=0" --numa "1536M,cpus=1-$((cpus - 1))")
    options+=(--cpus "$cpus,sockets=$cpus")
    [[ $KERNEL != debug ]] || options+=(--append kmemleak=on)

    local rdma=0 module=0
    if is_on RDMA; then rdma=1; fi
    if MODULE=${MODULE:-1} is_on MODULE; then module=1; fi
    printf 'export %s=%q\n' RDMA $rdma MODULE $module STAGE "$STAGE" KERNEL "$KERNEL" \
        UMMUNOTIFY_KO "$MODULE_FILE" SEED "${SEED:-}" MINUTES "${MINUTES:-}" >"$run/settings"
    printf '%s' "$command" >"$run/command"

    say "Booting $KERNEL_NAME"
    if [[ -z $command ]]; then
        [[ -t 0 ]] || die "a shell needs a terminal: pass RUN='command'"
        printf '#!/bin/sh\nexec %q %q\n' "$HARNESS/guest" "$run" >"$run/shell"
        chmod +x "$run/shell"
        vng "${options[@]}" --shell "$run/shell" || status=$?
        rm -rf "$run"
        return $status
    fi

    # QEMU opens its streams several times, so they must be pipes: in a file they would overwrite
    # each other.
    : | timeout --kill-after=10 "$limit" vng "${options[@]}" --exec "$HARNESS/guest $run" \
        --qemu-opts="-set chardev.console.path=$run/console" 2> >(cat >&2) | cat || status=$?

    local verdict=
    if ((status == 124 || status == 137)) && [[ ! -f $run/finished ]]; then
        verdict="the guest did not finish in $limit seconds (TIMEOUT= sets the limit)"
    elif grep -qE "$KERNEL_TROUBLE" "$run/console" || [[ -f $run/tainted ]]; then
        verdict="the guest's kernel reported a problem"
    elif [[ ! -f $run/finished ]]; then
        verdict="the guest stopped before the command had finished"
    fi
    if [[ -n $verdict ]]; then
        # The console is quiet during the boot, which the guest's own log covers too.
        cat "$run/console" "$run/tainted" >"$WORK/console.log" 2>/dev/null || true
        say "The guest's console:"
        grep -aE -m3 -B2 -A70 "$KERNEL_TROUBLE" "$WORK/console.log" >&2 ||
            tail -n 100 "$WORK/console.log" >&2
    fi
    rm -rf "$run"
    [[ -z $verdict ]] || die "$verdict"
    return $status
}

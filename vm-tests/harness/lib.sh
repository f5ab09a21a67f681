# shellcheck shell=bash
# Paths and helpers that every harness script shares.

HARNESS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
CHECKOUT=$(cd "$HARNESS/../.." && pwd)
export HARNESS CHECKOUT

say() { printf '\033[1m==>\033[0m %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# step STAMP KEY MESSAGE COMMAND...
# Runs COMMAND unless STAMP says that it has already finished for KEY. The stamp is written last,
# so an interrupted step runs again, and the lock lets two runs share one cache.
step() {
    local stamp=$1 key=$2 message=$3
    shift 3
    mkdir -p "$(dirname "$stamp")"
    (
        flock -n 9 || { say "Waiting for another run: $message" && flock 9; }
        [[ -f $stamp && $(<"$stamp") == "$key" ]] && exit
        say "$message"
        rm -f "$stamp"
        "$@" 9>&-
        echo "$key" >"$stamp"
    ) 9>"$stamp.lock"
}

# Prints a short digest of the named files, or of standard input.
digest() { cat "$@" | sha256sum | cut -c1-16; }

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

# clean VALUE: prints it in lower case, without spaces.
clean() { tr -d '[:space:]' <<<"${1,,}"; }

# is_on NAME: whether that setting is on.
is_on() {
    case $(clean "${!1:-0}") in
    1 | yes | on | true) ;;
    0 | no | off | false) return 1 ;;
    *) die "$1 is '${!1}': use 1 or 0" ;;
    esac
}

# log_for MESSAGE: prints the name of a log in LOGS.
log_for() {
    mkdir -p "$LOGS"
    echo "$LOGS/$(tr -cs '[:alnum:].' - <<<"${1,,}" | cut -c1-60 | sed 's/-$//').log"
}

# quietly MESSAGE COMMAND...
# Shows MESSAGE, and runs COMMAND in a subshell with its output in a log. If it fails, this shows
# the end of the log, and exits. Never call it as a condition, which would turn `set -e` off.
quietly() {
    local log status
    log=$(log_for "$1")
    say "$1"
    set +e
    (
        set -e
        "${@:2}"
    ) >"$log" 2>&1
    status=$?
    set -e
    ((status != 0)) || return 0
    tail -n 60 "$log" >&2
    die "that step failed. Its whole log is ${ROOT_OUTSIDE:-}$log"
}

# step STAMP KEY MESSAGE COMMAND...
# Runs COMMAND quietly, unless STAMP says that it has already finished for KEY. The stamp is written
# last, so an interrupted step runs again, and the lock lets two runs share one cache.
step() {
    local stamp=$1 key=$2 message=$3
    shift 3
    mkdir -p "$(dirname "$stamp")"
    (
        flock -n 9 || { say "Waiting for another run: $message" && flock 9; }
        [[ -f $stamp && $(<"$stamp") == "$key" ]] && exit
        rm -f "$stamp"
        quietly "$message" "$@" 9>&-
        echo "$key" >"$stamp"
    ) 9>"$stamp.lock"
}

# Prints a short digest of the named files, or of standard input.
digest() { cat "$@" | sha256sum | cut -c1-16; }

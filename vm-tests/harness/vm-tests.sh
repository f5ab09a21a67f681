# shellcheck shell=bash
# Runs the VM tests, on one kernel or on several. Runs inside the build root.

# What the arm64 guest can run: it has busybox and glibc, and nothing else.
ARM64_GROUPS='abi:: stale:: races:: monitor:: selftest::'

# Every group but `integration`, which runs on two threads.
mapfile -t ALONE_GROUPS < <(sed -n '/integration/!s/^mod \([a-z_]*\).*/\1/p' "$CHECKOUT/vm-tests/tests/main.rs")

# listed_for KERNEL...: prints the names that not-offered.txt lists for any of those.
listed_for() {
    local name kernels kernel
    while read -r name kernels _; do
        for kernel; do
            [[ ,$kernels, != *,$kernel,* ]] || { echo "$name" && break; }
        done
    done < <(grep '^[a-z]' "$CHECKOUT/vm-tests/not-offered.txt")
}

# Prints the first word of each line of the user's own list.
listed_by_the_user() {
    local name
    while read -r name _ || [[ -n $name ]]; do
        [[ ${name,,} =~ ^[a-z0-9_:/-]+$ ]] ||
            die "$NOT_OFFERED has '$name', which names no test or feature: see vm-tests/not-offered.txt"
        echo "${name,,}"
    done < <(sed -E 's/^\xef\xbb\xbf//; s/#.*|\r//g; /^\s*$/d' "${NOT_OFFERED:-/dev/null}")
}

# Prints the name of each test and feature that the prepared kernel does not offer.
not_offered() {
    local names
    names=$(listed_for "$SERIES" "$KERNEL" "$ARCH" "${PAGES:-4k}" && listed_by_the_user)
    # shellcheck disable=SC2046,SC2086 # They are plain words.
    printf '%s\n' $names $(listed_for $(printf 'no-%s ' $names)) | sort -u
}

# run_vm_tests ARGUMENTS: one boot. On the debug kernel it ends with the search for leaks.
run_vm_tests() {
    # The log has each test's time, which is an unstable option.
    local command="RUSTC_BOOTSTRAP=1 vm-tests -Zunstable-options --report-time $1" name lacks log
    build_module
    build_broken_module
    if [[ $ARCH == arm64 ]]; then
        build_arm64_programs
    else
        build_vm_tests
        local -x RDMA=1
    fi
    if [[ $1 == *old_stacks* ]]; then build_old_stacks; else command+=" --skip old_stacks::"; fi
    if [[ $1 == *other_mpis* ]]; then build_other_mpis; else command+=" --skip other_mpis::"; fi
    lacks=$(not_offered)
    while read -r name; do
        [[ $name != *::* ]] || command+=" --skip $name"
    done <<<"$lacks"
    command+=" --skip nothing_has_leaked --skip cluster::"
    command="$command --skip integration::; alone=\$?
        $command --test-threads=2$(printf ' --skip %s::' "${ALONE_GROUPS[@]}") && [ \$alone = 0 ]"
    if [[ $KERNEL == debug ]]; then
        local -x TIMEOUT=${TIMEOUT:-14400}
        command+=" && vm-tests nothing_has_leaked"
    else
        local -x TIMEOUT=${TIMEOUT:-5400}
    fi
    log=$(log_for "vm tests $KERNEL_NAME $BUILD")
    boot "$command" | tee "$log" | { grep --line-buffered -aEv '\.\.\. ok( <.*)?$|^$' || true; }
    grep -aq '^test result: ok\. [1-9]' "$log" || die "no VM test matches '$1'"
    echo "not offered by $KERNEL_NAME: $(wc -w <<<"$lacks"), listed in vm-tests/not-offered.txt${NOT_OFFERED:+ and $NOT_OFFERED}"
}

# `make test-vm`. On arm64 it tries both page sizes, unless PAGES names one.
test_vm() {
    local pages sizes=${PAGES:-4k 16k}
    choose_kernel
    if [[ $ARCH != arm64 ]]; then
        run_vm_tests "${FILTER:-} --skip soak::"
        return
    fi
    for pages in $sizes; do
        (PAGES=$pages run_vm_tests "${FILTER:-$ARM64_GROUPS}")
    done
}

# on SETTING...: runs the VM tests with only these settings of the kernel and the build.
on() { env -u KERNEL -u SERIES -u ARCH -u PAGES -u PORTABLE "$@" "$HARNESS/task" test-vm; }

# on_backports SETTING...: the same, for as long as the archive has such a kernel.
on_backports() {
    if backports_kernel_exists; then
        on "$@"
    else
        say "Debian's backports no longer carry Linux $BACKPORTS_SERIES, so this run is left out: $*"
    fi
}

# The VM part of `make test`: the quick tests on both builds, unless the settings name a kernel.
test_both_builds() {
    if [[ -n ${KERNEL:-}${SERIES:-}${ARCH:-}${PORTABLE:-} ]]; then
        test_vm
        return
    fi
    local quick
    quick=$(sed -n 's/^[a-z]/--skip &/p' "$CHECKOUT/vm-tests/slow.txt" | xargs)
    on FILTER="${FILTER:-$quick}"
    ! backports_kernel_exists ||
        on SERIES="$STABLE_SERIES" FILTER="${FILTER:-$quick --skip integration::}"
}

# The VM part of `make test-all`.
test_every_kernel() {
    local series portable
    for series in "${!SUITE_OF[@]}"; do
        on SERIES="$series"
    done
    on ARCH=arm64
    on SERIES="$STABLE_SERIES" FILTER="old_stacks:: other_mpis::"
    on SERIES="$STABLE_SERIES" FILTER="stale:: races:: cache::" \
        NOT_OFFERED="$CHECKOUT/vm-tests/without-io_uring.txt"
    on_backports SERIES=7.2
    for portable in 0 1; do
        on_backports PORTABLE=$portable
        on_backports PORTABLE=$portable KERNEL=debug
    done
}

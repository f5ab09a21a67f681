# shellcheck shell=bash
# `make bench`. Runs inside the build root.

# Sets UCX_SOURCE to where UCP's inline hit can be compiled from, or else unsets it.
find_ucx_source() {
    local debians log
    debians=/cache/ucx-$(dpkg-query -Wf '${Version}' libucx-dev) log=$(log_for "ucx source")
    if [[ -n ${UCX_SOURCE:-} ]]; then
        [[ -f $UCX_SOURCE/src/ucs/memory/rcache.inl ]] ||
            die "UCX_SOURCE is '$UCX_SOURCE': use a folder in this checkout with the source of" \
                "UCX 1.18 to 1.20"
        UCX_SOURCE=$(realpath "$UCX_SOURCE")
    elif [[ -d $debians ]] || unpack_source_package trixie "$debians" ucx &>"$log"; then
        export UCX_SOURCE=$debians
    else
        say "The mirror did not give Debian's source of UCX (see $ROOT_OUTSIDE$log), so a stand-in" \
            "is timed for UCP. Pass UCX_SOURCE=folder to time the real one"
        unset UCX_SOURCE
    fi
}

stage_bench() {
    stage_cargo --release -p ummunotify-bench
    make -C userspace install PREFIX="$STAGE/release"
    local compile=(mpicc.openmpi -O2 -Wall -Wextra -Werror userspace/bench/src/patterns.c)
    local size libraries=(-lopen-pal -lucp -lucs -libverbs)
    mpicc.openmpi -O2 -Wall -Wextra -Werror userspace/bench/src/loops.c -o "$STAGE/bin/loops"
    "${compile[@]}" -o "$STAGE/bin/patterns" "${libraries[@]}" -lfabric
    "${compile[@]}" -o "$STAGE/bin/patterns-static" -l:libfabric.a "${libraries[@]}" \
        -l:libpsm2.so.2 -l:librdmacm.so.1 -lefa -latomic
    make -C vm-tests/c STAGE="$STAGE" OTHER_MPIS="$OTHER_MPIS" \
        "$STAGE"/{future,bin/handwritten,bin/gpu,bin/gpu-ucp}
    gcc -shared -xc /dev/null -o "$STAGE/lib/libempty.so"
    for size in 1 100; do
        gcc -static -xc - -o "$STAGE/bin/static-$size" <<<"const char text[$size * 1000000] = {1}; int main() {}"
    done
    gcc -O2 -Wall -Wextra -Wno-unused-parameter -Werror -o "$STAGE/bin/c-hits" \
        userspace/bench/src/c-hits.c -I"$STAGE/release/include" -L"$STAGE/release/lib" \
        -lummunotify "$("$STAGE/bin/ummunotify-bench" where-ucp-is)" -lucs
}

bench() {
    local names name in_guest=() data=$CHECKOUT/.bench-sizes
    read -ra names <<<"${FILTER:-native hits coverage peers register unmap sizes growth large holds files neighbours preload starts gpu patterns jobs}"
    build_module
    need peers plot mpi
    build_userspace
    need_other_mpis
    find_ucx_source
    quietly "Building the benchmarks" stage_bench

    for name in "${names[@]}"; do
        case $name in
        native) env STAGE="$STAGE" "$STAGE/bin/ummunotify-bench" native ;;
        sizes) in_guest+=("sizes=$data") ;;
        *) in_guest+=("$name") ;;
        esac
    done
    ((${#in_guest[@]} == 0)) || ICOUNT=1 RDMA=1 boot "ummunotify-bench ${in_guest[*]}"

    if [[ -f $data ]]; then
        gnuplot -c userspace/bench/plot.gp "$data" >docs/performance.svg
        rm "$data"
        say "Drew docs/performance.svg"
    fi
}

# shellcheck shell=bash
# `make bench`. Runs inside the build root.

stage_bench() {
    stage_cargo --release -p ummunotify-bench
    make -C userspace install PREFIX="$STAGE/release"
    mpicc.openmpi -O2 -Wall -Wextra -Werror -o "$STAGE/bin/hits" userspace/bench/src/hits.c \
        -lopen-pal -lucp -lucs -lfabric
    gcc -O2 -Wall -Wextra -Werror -o "$STAGE/bin/c-hits" userspace/bench/src/c-hits.c \
        -I"$STAGE/release/include" -L"$STAGE/release/lib" -lummunotify
}

bench() {
    local names name in_guest=() data=$CHECKOUT/.bench-sizes
    read -ra names <<<"${FILTER:-native hits coverage peers register unmap sizes growth holds files preload}"
    build_module
    need rdma peers plot mpi
    quietly "Building the benchmarks" stage_bench

    for name in "${names[@]}"; do
        case $name in
        native) "$STAGE/bin/ummunotify-bench" native ;;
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

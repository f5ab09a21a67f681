# shellcheck shell=bash
# `make demo`. Runs inside the build root.

# What the guest runs.
# shellcheck disable=SC2016 # Its shell expands it.
DEMO='set -e
echo "io_uring: send, free, reuse the address, send again"
stale
echo && echo "RDMA: two processes, with buffers that keep being freed"
transport

. vm-tests/soft-roce.env
mpirun="mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 2
    --mca mpi_yield_when_idle 1 --mca pml ucx --mca btl self"
is_right() {
    echo "\$ mpirun ummunotify run ./app"
    $mpirun ummunotify run mpi two-sided >/tmp/output 2>&1
    cat /tmp/output
    test "$(grep -c ": right" /tmp/output)" = 2 && grep -q "is $1" /tmp/output
}
echo && echo "Open MPI over UCX, with mremap, fallocate and ftruncate between messages"
echo "\$ mpirun ./app"
$mpirun mpi two-sided | grep WRONG
is_right watched
echo "\$ rmmod ummunotify"
until rmmod ummunotify 2>/dev/null; do sleep 0.1; done
is_right uncached'

demo() {
    build_module
    [[ $ARCH != arm64 ]] || die "the demo needs Soft-RoCE, which the arm64 guest lacks: unset ARCH"
    build_userspace
    need mpi
    quietly "Building an MPI program" make -C vm-tests/c STAGE="$STAGE" "$STAGE/bin/mpi"
    RDMA=1 boot "$DEMO"
}

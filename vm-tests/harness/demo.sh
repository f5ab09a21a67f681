# shellcheck shell=bash
# `make demo`. Runs inside the build root.

# What the guest runs.
# shellcheck disable=SC2016 # Its shell expands it.
DEMO='set -e
. vm-tests/soft-roce.env
mpirun="mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 2
    --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl self,uct --mca osc rdma"
is_right() {
    echo "\$ mpirun ummunotify run ${1:+$1 }./coarrays"
    $mpirun ummunotify run $1 coarrays >output 2>&1
    cat output
    test "$(grep -c "is right" output)" = 2 && grep -q "is $2" output
}
cd /tmp
echo "A Fortran program with coarrays, on the Open MPI of Debian, with its ob1 and uct components"
echo "\$ mpirun ./coarrays"
$mpirun coarrays | grep WRONG
echo && is_right --trace watched
echo && echo "\$ ummunotify report ummunotify-local.jsonl"
ummunotify report ummunotify-local.jsonl

echo && echo "The cache of the crate, with io_uring: send, free, reuse the address, send again"
stale
echo && echo "The same with RDMA: two processes, with buffers that keep being freed"
transport

echo && echo "\$ rmmod ummunotify"
until rmmod ummunotify 2>/dev/null; do sleep 0.1; done
is_right "" uncached'

demo() {
    build_module
    [[ $ARCH != arm64 ]] || die "the demo needs Soft-RoCE, which the arm64 guest lacks: unset ARCH"
    build_userspace
    need mpi programs
    quietly "Building an MPI program" make -C vm-tests/c STAGE="$STAGE" "$STAGE/bin/coarrays"
    RDMA=1 boot "$DEMO"
}

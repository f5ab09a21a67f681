# shellcheck shell=bash
# `make test-cluster`. Runs inside the build root.

CONTAINERS=/cache/containers

need_containers() {
    step $CONTAINERS.done "$(declare -f need_containers | digest -)" "Installing Apptainer and UCX from conda-forge" \
        from_conda_forge $CONTAINERS apptainer ucx=1.18
}

# What a site installs, for the glibc of the packages, and two images that have nothing of ours.
stage_cluster() {
    local site=$STAGE/site
    rm -rf "$site"
    for_old_glibc make -C userspace install install-slurm PROFILE=dev DESTDIR="$site" \
        CARGO_TARGET_DIR="$WORK/site-target"
    stage_cargo -p vm-tests --all-features --test vm-tests
    make -C vm-tests/c STAGE="$STAGE" CONTAINERS=$CONTAINERS OLD_ROOT="$OLD_GLIBC_ROOT" OLD_CC="$WORK/old-cc" \
        "$STAGE"/{bin/mpi,bin/rcache,bin/slurmstepd,images}
}

# cluster_guest RUN_DIR NUMBER: its one link is a socket, whose other end is the other guest's.
cluster_guest() {
    local link=stream,id=link,addr.type=unix,addr.path=$1/link
    local options=(--run "$KERNEL_IMAGE" --name "n$2" --user root --append "$VM_MARK" --cwd "$CHECKOUT"
        --rwdir "$1" --memory 2G --cpus 1 --disable-microvm --exec "$HARNESS/cluster-node $1 $2")
    has_kvm || options+=(--disable-kvm)
    if (($2 == 1)); then link+=,server=on; else link+=,reconnect-ms=500; fi
    : >"$1/console.n$2"
    : | timeout --kill-after=10 "${TIMEOUT:-1800}" vng "${options[@]}" \
        --qemu-opts="-set chardev.console.path=$1/console.n$2" \
        --qemu-opts="-netdev $link -device virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:0$2" 2>&1 | cat
}

test_cluster() {
    local run=$WORK/cluster
    build_module
    need guest rdma mpi peers slurm cluster
    need_old_stacks
    need_containers
    quietly "Building a site's installation, and the images" stage_cluster

    rm -rf "$run"
    install -dm755 "$run" "$run/home"
    head -c 128 /dev/urandom >"$run/munge.key"
    printf 'export %s=%q\n' SHARED "$run" STAGE "$STAGE" CHECKOUT "$CHECKOUT" CONTAINERS $CONTAINERS \
        UMMUNOTIFY_KO "$MODULE_FILE" NOT_OFFERED "" >"$run/settings"
    echo "${RUN:-RUSTC_BOOTSTRAP=1 vm-tests -Zunstable-options --report-time ${FILTER:-cluster::}}" >"$run/command"
    say "Booting two nodes of $KERNEL_NAME, with the $BUILD build"
    (
        flock -s 8
        cluster_guest "$run" 2 &
        cluster_guest "$run" 1
        wait
    ) 8>"$ROOT_LOCK" || true
    ! grep -aE "$KERNEL_TROUBLE" "$run"/console.* || die "a guest's kernel reported a problem"
    [[ $(cat "$run/status" 2>/dev/null) == 0 ]] ||
        die "the cluster's tests failed or did not finish. The logs are in $ROOT_OUTSIDE$run"
}

//! GPU memory, from the stand-in for CUDA in `vm-tests/c/cuda.c`.

use super::*;

const STAND_IN: &str = "LD_PRELOAD=$STAGE/cuda/libcuda.so.1";

#[test]
#[parallel]
fn a_reallocated_buffer_is_wrong_with_a_naive_cache_and_right_with_ours() {
    assert_eq!(sh("gpu naive"), "WRONG\n");
    assert_eq!(sh("gpu reallocated"), "right, with 9 registrations\n");
    // The flags are UMMUNOTIFY_CACHE_GPU_MEMORY, and then UMMUNOTIFY_CACHE_ONE_THREAD too.
    for command in [
        "UMMUNOTIFY_GPU_MEMORY=Yes gpu reallocated",
        "gpu reallocated 128",
        "gpu reallocated 130",
        "gpu-hip reallocated 128",
    ] {
        assert_eq!(sh(command), "right, with 3 registrations\n", "{command}");
    }
}

#[test]
#[parallel]
fn pools_and_managed_memory_stay_uncached() {
    assert_eq!(sh("gpu remapped 128"), "right, with 4 registrations\n");
}

#[test]
#[parallel]
fn a_get_that_only_hits_never_registers_and_asks_the_driver_once() {
    assert_eq!(sh("gpu tried 128"), "right, with 1 registrations\n");
}

#[test]
#[parallel]
fn the_reaper_releases_a_freed_allocation() {
    assert_eq!(sh("gpu freed 128; gpu freed 130"), "right, with 1 registrations\n".repeat(2));
}

#[test]
#[parallel]
fn the_verdict_says_whose_job_a_programs_own_gpu_memory_is() {
    prints(
        "ummunotify run --require gpu naive",
        &["1 of GPU or other device memory, which is its own job"],
    );
}

#[test]
#[parallel]
fn libfabric_keeps_it_only_where_the_buffer_id_is_checked() {
    prints(&format!("{STAND_IN} fabric gpu"), &["gpu: cached, stale"]);
    prints(&format!("{STAND_IN} ummunotify run fabric gpu"), &["gpu: uncached, fresh"]);
    prints(
        &format!("{STAND_IN} ummunotify run fabric-static gpu"),
        &["gpu: cached, fresh", "is replaced"],
    );
}

//! Two-rank jobs over Soft-RoCE, wrong without us and right under `ummunotify run`.

use super::*;
use serde_json::Value;

/// Open MPI's launcher takes the number of ranks next.
pub const OPEN_MPI: &str =
    "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 -n";
pub const PML_UCX: &str = "--mca pml ucx --mca osc ucx --mca btl self";
pub const BTL_UCT: &str = "--mca pml ob1 --mca btl self,uct --mca osc rdma";
/// An MTL carries only two-sided messages, so the windows of this job go through UCX.
pub const MTL_OFI: &str = "--mca pml cm --mca mtl ofi --mca btl self --mca osc ucx";
pub const MPICH: &str = "mpiexec.mpich -launcher fork -n";

pub fn open_mpi(options: &str) -> String {
    format!("mpirun.openmpi {OPEN_MPI} 2 {options}")
}

/// Runs `program` under the launcher, and returns its output and the reports of ranks 0 and 1.
fn protected(mpirun: &str, program: &str) -> (String, Vec<Value>) {
    let command =
        format!("rm -f /tmp/report; {mpirun} ummunotify run --report /tmp/report {program}");
    let output = over_soft_roce(&command);
    let mut reports = reports("/tmp/report");
    reports.retain(|report| report["verdict"] != "nothing_to_protect");
    reports.sort_by_key(|report| report["rank"].as_u64());
    assert_eq!(Vec::from_iter(reports.iter().map(|report| &report["rank"])), [0, 1], "{output}");
    assert!(reports.iter().all(|report| report["verdict"] == "protected"), "{reports:#?}");
    let has_misses = reports.iter().any(|report| report["missed"] != 0);
    assert_eq!(output.matches("ummunotify:").count(), 1 + usize::from(has_misses), "{output}");
    (output, reports)
}

/// The counts of the cache whose name starts with `name`.
fn counts<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut caches = report["caches"].as_array().unwrap().iter();
    caches.find(|cache| cache["name"].as_str().unwrap().starts_with(name)).expect(name)
}

/// Each scene of `program` must go wrong on both sides without us, and on neither with us.
#[track_caller]
fn is_mended(mpirun: &str, program: &str, results: usize, cache: &str) -> Vec<Value> {
    let stock = over_soft_roce(&format!("{mpirun} {program}"));
    assert_eq!(stock.matches("WRONG").count(), results, "{stock}");
    let (output, reports) = protected(mpirun, program);
    assert_eq!(
        (output.matches(": right").count(), output.contains("WRONG")),
        (results, false),
        "{output}"
    );
    assert!(output.contains("ummunotify: rank 0 on ") && output.contains(cache), "{output}");
    assert!(
        reports.iter().all(|report| counts(report, cache)["changed"].as_u64() > Some(0)),
        "{reports:#?}"
    );
    reports
}

#[test]
#[serial]
fn open_mpi_over_ucx() {
    let mpirun = open_mpi(PML_UCX);
    for report in is_mended(&mpirun, "mpi in-use two-sided one-sided", 4, "UCX") {
        assert!(counts(&report, "UCX")["missed"].as_u64() >= Some(3), "{report:#}");
        assert!(counts(&report, "UCX")["missed_unmaps"].as_u64() >= Some(1), "{report:#}");
    }
}

#[test]
#[serial]
fn open_mpi_over_its_own_cache() {
    let mpirun = open_mpi(BTL_UCT);
    for report in is_mended(&mpirun, "mpi in-use two-sided one-sided", 4, "Open MPI") {
        assert!(counts(&report, "Open MPI")["missed"].as_u64() >= Some(3), "{report:#}");
    }
}

#[test]
#[serial]
fn open_mpis_cache_starts_no_thread_of_ours_before_it_has_patched_libc() {
    let job = format!(
        "mpirun.openmpi {OPEN_MPI} 1 {BTL_UCT} -x LD_PRELOAD=libpatches.so \
         ummunotify run --report /dev/null mpi"
    );
    prints(&job, &["patched after 0 threads of ours", "rcache is watched"]);
    let _module = Module::unloaded();
    prints(&job, &["patched after 0 threads of ours", "rcache is uncached"]);
}

#[test]
#[serial]
fn open_mpis_cache_leaves_no_leak_of_ours_for_a_sanitizer_to_report() {
    // Open MPI leaks by itself. A stack of two frames ends in the caller of malloc.
    let job = format!(
        "LSAN_OPTIONS=exitcode=0:malloc_context_size=2 \
         mpirun.openmpi {OPEN_MPI} 1 {BTL_UCT} ummunotify run mpi-lsan"
    );
    let output = prints(&job, &["rcache is watched", "LeakSanitizer: detected memory leaks"]);
    assert!(
        !output.contains("ummunotify_preload") && !output.contains("libummunotify"),
        "{output}"
    );
}

#[test]
#[serial]
fn open_mpi_over_libfabric() {
    let mpirun = open_mpi(MTL_OFI);
    for report in is_mended(&mpirun, "mpi in-use two-sided one-sided", 4, "libfabric") {
        assert_eq!(counts(&report, "libfabric")["missed"], Value::Null);
    }
}

#[test]
#[serial]
fn mpich() {
    is_mended(&format!("{MPICH} 2"), "mpi-mpich in-use two-sided one-sided", 4, "UCX");
}

#[test]
#[serial]
fn threads_over_ucx() {
    is_mended(&open_mpi(PML_UCX), "mpi threads", 2, "UCX");
    is_mended(&format!("{INLINED} {}", open_mpi(PML_UCX)), "mpi threads", 2, "UCX 1.99");
}

#[test]
#[serial]
fn threads_over_open_mpis_own_cache() {
    is_mended(&open_mpi(BTL_UCT), "mpi threads", 2, "Open MPI");
}

#[test]
#[serial]
fn threads_over_libfabric() {
    is_mended(&open_mpi(MTL_OFI), "mpi threads", 2, "libfabric");
}

#[test]
#[serial]
fn mpi4py() {
    is_mended(
        &format!("LD_PRELOAD=libonce.so {}", open_mpi(PML_UCX)),
        "/usr/bin/python3 vm-tests/mpi.py",
        4,
        "UCX",
    );
}

#[test]
#[serial]
fn what_the_hooks_saw_or_a_pin_caused_is_not_counted_as_missed() {
    // Where write protection is reported, NUMA hinting adds changes that no hook could see.
    let missed = if vm_tests::is_offered("silent-protection") { "missed" } else { "missed_unmaps" };
    for (options, cache) in [(PML_UCX, "UCX"), (BTL_UCT, "Open MPI")] {
        let (output, reports) = protected(&open_mpi(options), "mpi only-read munmap");
        assert_eq!(output.matches(": right").count(), 2, "{output}");
        for counts in reports.iter().map(|report| counts(report, cache)) {
            assert!(counts[missed] == 0 && counts["watched"].as_u64() > Some(2), "{counts}");
        }
    }
}

#[test]
#[serial]
fn the_preload_serves_open_mpi_under_its_other_name_and_without_the_launcher() {
    let command =
        format!("{} -x LD_PRELOAD=libummunotify-fabric.so mpi two-sided", open_mpi(MTL_OFI));
    let output = prints(&command, &["libfabric 2.1 is watched"]);
    assert_eq!(output.matches(": right").count(), 2, "{output}");
}

/// `mpirun` must start one rank. `state` is that of the cache that each process uses.
pub fn follows_a_spawn(mpirun: &str, program: &str, state: &str) {
    prints(&format!("{mpirun} {program}"), &["WRONG"]);
    let launcher = "ummunotify run --require --report /tmp/report";
    let output = over_soft_roce(&format!("rm -f /tmp/report; {mpirun} {launcher} {program}"));
    assert_eq!(output.matches(": right").count(), 2, "{output}");
    let states = Vec::from_iter(reports("/tmp/report").iter().map(|it| it["state"].clone()));
    assert_eq!(states, [state; 3], "{output}");
}

/// With or without us, Debian's MPICH cannot spawn, and its Open MPI crashes on several commands.
#[test]
#[serial]
fn spawned_workers_are_launched_as_their_parent_was() {
    follows_a_spawn(&format!("mpirun.openmpi {OPEN_MPI} 1 {MTL_OFI}"), "mpi spawn", "watched");
}

//! The SPANK plugin. No script here names us.

use super::*;

/// The output must end with our one line.
#[track_caller]
fn ends_with(result: (i32, String), wanted: &str) -> String {
    let output = result.1;
    let last = output.lines().last().unwrap_or_default();
    assert!(last.contains(wanted) && output.matches("ummunotify:").count() == 1, "{output}");
    assert_eq!(
        sh("find /var/spool/ummunotify $SHARED/home/*/.cache/ummunotify/slurm -mindepth 1"),
        ""
    );
    output
}

#[test]
fn mpirun_in_a_batch_script_is_right_and_gets_one_line() {
    let _plugin = Change::plugin();
    let output = ends_with(
        batch("alice", "-N2", "mpirun.openmpi -n 2 mpi two-sided"),
        ": protected: 2 processes on 2 nodes (2 watched)",
    );
    assert_eq!(output.matches(": right").count(), 2, "{output}");
}

#[test]
fn the_line_is_for_the_whole_job_and_counts_killed_ranks() {
    let _plugin = Change::plugin();
    let line =
        "protected: 5 processes on 2 nodes (5 watched, 2 killed or cut short), 5 changes missed";
    ends_with(batch("bob", "-N2", "srun rcache; END=9 srun rcache; rcache"), line);
    ends_with(login("alice", "srun -N2 -n3 rcache"), ".0: protected: 3 processes on 2 nodes");
    let output =
        ends_with(batch("alice", "--array=7", "rcache"), "_7: protected: 1 process on 1 node");
    assert!(output.contains("cached, fresh"), "{output}");
}

#[test]
fn users_can_turn_it_off_or_require_it() {
    let _plugin = Change::plugin();
    let off = "srun --ummunotify=OFF sh -c 'rcache; echo [$UCX_RCACHE_ENABLE$LD_PRELOAD]'";
    assert_eq!(batch("alice", "", off), (0, "cached, stale\n[]\n".into()));
    assert_eq!(batch("alice", "--ummunotify=off", "srun rcache"), (0, "cached, stale\n".into()));
    has(login("alice", "srun --ummunotify=maybe true"), false, &["on, off or require"]);
    let _change = Change::no_module_on_n2();
    has(
        login("alice", "srun -N2 -t2 --ummunotify=require sleep 999"),
        false,
        &["on n2", "modprobe"],
    );
    let output = ends_with(
        login("alice", "srun -N2 rcache"),
        "safe, but slower: 2 processes on 2 nodes (1 watched, 1 uncached)",
    );
    assert!(output.contains("on n2, UCX") && !output.contains("stale"), "{output}");
}

#[test]
fn a_mistyped_choice_is_named_once_and_the_job_is_protected() {
    let _plugin = Change::plugin();
    let (status, output) = login("alice", "UMMUNOTIFY_CACHE=requird srun -N2 -n3 rcache");
    let complaint = "UMMUNOTIFY_CACHE=\"requird\" is ignored: it takes auto, required or off";
    assert_eq!((status, output.matches(complaint).count()), (0, 1), "{output}");
    assert_eq!(output.matches("cached, fresh").count(), 3, "{output}");
    ends_with(login("alice", "UMMUNOTIFY_CACHE=' ' srun rcache"), "protected: 1 process");
}

#[test]
fn a_job_with_no_cache_runs_as_it_would_without_us() {
    let _plugin = Change::plugin();
    let script = "cp /bin/echo here; srun here 'a b'; srun -Q sh -c 'exit 3' 2>/dev/null; echo $?";
    assert_eq!(login("bob", script), (0, "a b\n3\n".into()));
    assert_eq!(login("bob", "srun busybox echo static"), (0, "static\n".into()));
}

#[test]
fn a_fault_of_ours_fails_only_a_job_that_required_us() {
    let _plugin = Change::plugin();
    let hide = "mv /usr/local/libexec /usr/local/hidden";
    let change = Change::new(on_n2, hide, "mv /usr/local/hidden /usr/local/libexec");
    has(login("alice", "srun -w n2 printenv UCX_RCACHE_ENABLE"), true, &["nO", "is missing"]);
    drop(change);
    let _change = Change::new(
        on_n2,
        "chmod -x /usr/local/bin/ummunotify",
        "chmod +x /usr/local/bin/ummunotify",
    );
    has(login("alice", "srun -w n2 printenv UCX_RCACHE_ENABLE"), true, &["nO", "does not start"]);
    has(login("alice", "srun -w n2 --ummunotify=require true"), false, &["does not start"]);
}

#[test]
fn root_follows_no_link_that_a_user_has_made() {
    let _plugin = Change::plugin();
    sh("mkdir -p /run/roots; echo kept >/run/roots/file");
    let script =
        "rcache; folder=.cache/ummunotify/slurm/$SLURM_JOB_ID; ln -sf /run/roots/file $folder/*";
    has(batch("alice", "-w n1", script), true, &["protected: 1 process", "one node's part"]);
    let script = "rm -r .cache; ln -s /run/roots .cache; srun -w n1 rcache; rm .cache";
    has(login("alice", script), true, &["cached, fresh", "one node's part"]);
    assert_eq!(sh("cd /run/roots; ls -A; cat file"), "file\nkept\n");
}

//! Jobs that ask for us themselves, and the task prolog.

use super::*;

#[test]
fn an_mpi_job_across_the_nodes_is_wrong_without_us_and_right_with_us_under_srun() {
    // Over Soft-RoCE a rank sometimes never ends, so only the output counts.
    let (_, stock) = login("alice", &format!("{MPI}; srun -N2 mpi two-sided"));
    assert_eq!(stock.matches("WRONG").count(), 2, "{stock}");
    let output =
        has(submit("alice", &format!("-N2 {SHARE}/job.sh mpi two-sided")), true, &["2 hosts"]);
    assert_eq!(output.matches(": right").count(), 2, "{output}");
}

#[test]
fn so_it_is_under_mpirun_in_a_batch_script() {
    let script = "timeout 100 mpirun.openmpi -n 2 mpi two-sided; mpirun.openmpi -n 2 ummunotify run --require mpi two-sided";
    let output = has(batch("bob", "-N2", script), true, &["protected: UCX", "on n2"]);
    assert_eq!(["WRONG", ": right"].map(|it| output.matches(it).count()), [2, 2], "{output}");
}

#[test]
fn a_job_that_requires_us_ends_at_once_if_one_node_lacks_the_module() {
    let _change = Change::no_module_on_n2();
    let output = has(
        login("alice", "srun -N2 -t2 ummunotify run --require sleep 999"),
        false,
        &["on n2", "modprobe"],
    );
    assert!(!output.contains("TIME LIMIT"), "{output}");
}

#[test]
fn the_task_prolog_protects_every_task_unless_its_user_declines() {
    let script = format!("ln -sf {SHARE}/task-prolog /run/task-prolog");
    let _prolog = Change::new(on_both, &script, "ln -sf /bin/true /run/task-prolog");
    let output = has(batch("alice", "-N2", "srun rcache; rcache"), true, &["protected: UCX"]);
    assert!(
        output.matches("cached, fresh").count() == 3 && !output.contains("nothing to"),
        "{output}"
    );
    let script = "UMMUNOTIFY_CACHE=off srun sh -c 'rcache; echo [$UCX_RCACHE_ENABLE$LD_PRELOAD]'";
    has(batch("alice", "", script), true, &["cached, stale\n[]"]);
    let off = Change::new(
        on_both,
        "echo PROTECT_JOBS=No >>/etc/default/ummunotify",
        "echo PROTECT_JOBS=yes >>/etc/default/ummunotify",
    );
    assert_eq!(login("bob", "srun rcache"), (0, "cached, stale\n".into()));
    drop(off);
    let _change = Change::no_module_on_n2();
    has(login("bob", "srun -w n2 rcache"), true, &["uncached, fresh", "modprobe"]);
    has(login("bob", "UMMUNOTIFY_CACHE=required srun -w n2 true"), false, &[]);
}

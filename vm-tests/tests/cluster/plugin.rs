//! The SPANK plugin. No script here names us.

use super::*;

/// The lines of ours in its output must hold these texts, one each.
#[track_caller]
fn says(result: (i32, String), wanted: &[&str]) -> String {
    let output = has(result, true, wanted);
    assert_eq!(output.matches("ummunotify:").count(), wanted.len(), "{output}");
    output
}

#[test]
fn mpirun_in_a_batch_script_is_right() {
    let _plugin = Change::plugin();
    let script = "mpirun.openmpi -n 2 mpi two-sided";
    let output = says(
        batch("alice", "-N2", script),
        &["rank 0 on n1: protected: UCX", "on n1: UCX", "on n2: UCX"],
    );
    assert_eq!(output.matches(": right").count(), 2, "{output}");
}

#[test]
fn the_first_node_says_that_all_is_well_and_each_node_gives_its_own_news_once() {
    let _plugin = Change::plugin();
    let logged =
        || sh("grep -c 'job .*missed a change' /run/syslog || :").trim().parse::<u32>().unwrap();
    let before = logged();
    says(
        login("alice", "srun -N2 -n4 -O rcache"),
        &["rank 0 on n1: protected: UCX", "on n1: UCX", "on n2: UCX"],
    );
    assert_eq!(logged(), before + 1);
    has(
        login("bob", "END=9 srun -w n2 rcache"),
        false,
        &["on n2: UCX 1.18.1 test missed a change"],
    );
    assert_eq!(sh("find $SHARED/home /var/spool -name '*ummunotify*'"), "");
}

#[test]
fn a_site_can_take_us_out_and_a_submitted_job_does_not_inherit_us() {
    let _plugin = Change::plugin();
    let file = "/etc/slurm/plugstack.conf.d/zz-ummunotify.conf";
    let script = "sbatch -H --parsable -o inner --wrap 'rcache; env | grep ^UMMUNOTIFY_[CL]; echo $LD_PRELOAD.'";
    let job = has(batch("alice", "", script), true, &[]);
    let off =
        format!("cp {file} /run/plugstack; sed -i '$s,$, default=off folder=/scratch,' {file}");
    let _off = Change::new(
        on_both,
        &off,
        "cp /run/plugstack /etc/slurm/plugstack.conf.d/zz-ummunotify.conf",
    );
    sh(&format!("scontrol release {job}"));
    eventually("the job ends", || sh("squeue -h").is_empty());
    assert_eq!(sh("cat $SHARED/home/alice/inner"), "cached, stale\n.\n");
    says(login("alice", "srun rcache"), &["\"folder=/scratch\", which is ignored"]);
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
    let wanted = ["on n1: protected: UCX", "on n1: UCX", "on n2: safe, but slower: UCX"];
    assert!(!says(login("alice", "srun -N2 rcache"), &wanted).contains("stale"));
}

#[test]
fn a_mistyped_choice_is_named_once_and_the_job_is_protected() {
    let _plugin = Change::plugin();
    let (status, output) = login("alice", "UMMUNOTIFY_CACHE=requird srun -N2 -n3 rcache");
    let complaint = "UMMUNOTIFY_CACHE=\"requird\" is ignored: it takes auto, required or off";
    assert_eq!((status, output.matches(complaint).count()), (0, 1), "{output}");
    assert_eq!(output.matches("cached, fresh").count(), 3, "{output}");
    says(
        login("alice", "UMMUNOTIFY_CACHE=' ' srun rcache"),
        &["protected: UCX", "missed a change"],
    );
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
    let hide = "mv /usr/local/lib/libummunotify-preload.so.0 /run/hidden";
    let change =
        Change::new(on_n2, hide, "mv /run/hidden /usr/local/lib/libummunotify-preload.so.0");
    has(login("alice", "srun -w n2 printenv UCX_RCACHE_ENABLE"), true, &["nO", "is missing"]);
    drop(change);
    let _change = Change::new(on_n2, "mv /usr/local/lib /usr/local/moved; mkdir /usr/local/lib; cp -r /usr/local/moved/ummunotify /usr/local/lib",
        "mv /usr/local/lib /run/spare-lib; mv /usr/local/moved /usr/local/lib");
    has(login("alice", "srun -w n2 --ummunotify=require true"), false, &["is missing"]);
}

#[test]
fn a_running_job_survives_an_upgrade() {
    let _plugin = Change::plugin();
    let upgrade =
        "cd /usr/local/lib; mv libummunotify-preload.so.0.*.* libummunotify-preload.so.0.99.0
        ln -sf libummunotify-preload.so.0.99.0 libummunotify-preload.so.0; touch $SHARED/upgraded";
    let job = "touch started; until [ -e $SHARED/upgraded ]; do sleep 1; done; rcache";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the job starts", || run(0, "test -e $SHARED/home/bob/started").0 == 0);
            sh(upgrade)
        });
        has(
            batch("bob", "-w n1 --ummunotify=require", job),
            true,
            &["protected: UCX", "cached, fresh"],
        );
    });
}

//! The health check, the metrics, and the other files that a site installs.

use super::*;

#[test]
fn the_health_check_drains_and_resumes_only_if_asked_and_only_for_its_own_reason() {
    let check = || {
        sh(&format!("env -i SLURMD_NODENAME=n1 {SHARE}/health-check; sinfo -R -h -n n1 -o '%t %E'"))
    };
    let on_n1 = |script: &str| drop(sh(script));
    let denied = Change::new(on_n1, "chmod 600 /dev/ummunotify", "chmod 666 /dev/ummunotify");
    assert!(check().starts_with("drain ummunotify: device this user may not open"), "{}", check());
    let in_nhc =
        format!("bash -c 'die() {{ echo $*; }}; . {SHARE}/ummunotify.nhc; check_ummunotify'");
    has(run(0, &in_nhc), false, &["1 check_ummunotify: device this user may not open"]);
    drop(denied);
    assert!(check().starts_with("drain") && run(0, &in_nhc) == (0, String::new()));
    sh("echo RESUME=Yes >>/etc/default/ummunotify");
    let reason = sh("sinfo -R -h -n n1 -o %E");
    let set_reason = |more| {
        sh(&format!("scontrol update NodeName=n1 State=DRAIN Reason='{}{more}'", reason.trim()))
    };
    set_reason(" : Not responding");
    assert!(check().starts_with("drain"));
    set_reason("");
    assert_eq!([check(), check()], ["", ""]);
    let drain = "scontrol update NodeName=n1 State=DRAIN Reason='bad fan'";
    let drained = Change::new(on_n1, drain, "scontrol update NodeName=n1 State=RESUME");
    assert!(check().ends_with(" bad fan\n"));
    let denied = Change::new(on_n1, "chmod 600 /dev/ummunotify", "chmod 666 /dev/ummunotify");
    assert!(check().ends_with(" bad fan\n"));
    drop(drained);
    assert!(check().contains("ummunotify: device"), "{}", check());
    drop(denied);
    assert_eq!(check(), "");
    // The harness has made ours ten times as long.
    assert!(sh("scontrol show config | grep HealthCheckInterval").contains("= 3000 sec"));
}

#[test]
fn node_exporter_serves_each_jobs_states_and_misses() {
    let _plugin = Change::plugin();
    let script =
        "sbatch --parsable -w n1 --array=7 --wrap 'END=wait rcache & END=wait rcache & wait'";
    let job = has(login("alice", script), true, &[]).trim().to_owned();
    sh("mkdir -p /run/metrics; echo METRICS_FOLDER=/run/metrics >>/etc/default/ummunotify
        setpriv --reuid nobody prometheus-node-exporter --web.listen-address=127.0.0.1:9100 \
            --collector.disable-defaults --collector.textfile --collector.textfile.directory=/run/metrics >/dev/null 2>&1 &");
    let service =
        "$(sed -n s/^ExecStart=//p /usr/local/lib/systemd/system/ummunotify-metrics.service)";
    let labels = format!("command=\"rcache\",slurm_job=\"{job}_7\"");
    let wanted = [
        format!("ummunotify_launched_processes{{{labels},state=\"watched\",user=\"alice\"}} 2"),
        format!("ummunotify_missed_changes{{{labels},user=\"alice\"}} 2"),
        "node_textfile_scrape_error 0".into(),
    ];
    eventually("the job's series are served", || {
        let (_, served) = run(
            0,
            &format!("umask 077; {service}; curl -s --noproxy '*' http://127.0.0.1:9100/metrics"),
        );
        wanted.iter().all(|series| served.lines().any(|line| line == series))
    });
    sh(&format!("promtool check metrics </run/metrics/ummunotify.prom; pkill prometheus-node; scancel {job}"));
    eventually("the job ends", || sh("squeue -h").is_empty());
}

#[test]
fn each_shell_completes_the_command_and_offers_nothing_hidden() {
    let share = "/usr/local/share";
    let bash = format!(
        ". {share}/bash-completion/completions/ummunotify; COMP_WORDS=(ummunotify run --); COMP_CWORD=2
         _ummunotify ummunotify -- run; echo ${{COMPREPLY[*]}}"
    );
    let fish = format!("fish -N -c 'source {share}/fish/vendor_completions.d/ummunotify.fish; complete -C \"ummunotify run --\"'");
    let zsh = format!("zsh -n {share}/zsh/site-functions/_ummunotify && cat {share}/zsh/site-functions/_ummunotify");
    for script in [bash, fish, zsh] {
        let output = has(login("bob", &script), true, &["--require", "--trace"]);
        assert!(!output.contains("--followed") && !output.contains("task-prolog"), "{output}");
    }
}

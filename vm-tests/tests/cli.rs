//! The `ummunotify` command.

use serde_json::{json, Value};
use std::os::fd::AsFd;
use ummunotify::Monitor;
use vm_tests::{command::*, memory::*, process::*, system, system::Module};

/// Checks the doctor's exit status and its verdicts on the node, and returns its findings.
#[track_caller]
fn doctor(user: u32, before: &str, wanted: (i32, [&str; 5])) -> Vec<Value> {
    let (status, report) = run_json(user, &format!("{before} ummunotify doctor"));
    let checks = report["checks"].as_array().unwrap();
    let verdicts: Vec<_> = checks.iter().map(|check| check["status"].as_str().unwrap()).collect();
    assert_eq!((status, &verdicts[..5]), (wanted.0, &wanted.1[..]), "{report:#}");
    assert_eq!(report["healthy"], status == 0);
    assert!(checks.iter().all(|check| check["status"] != "fail" || check["cure"].is_string()));
    checks.clone()
}

fn says(text: &Value, part: &str) -> bool {
    text.as_str().unwrap().contains(part)
}

#[test]
fn the_doctor_passes_a_healthy_node_and_minds_the_memlock_limit() {
    doctor(NOBODY, "", (0, ["ok"; 5]));
    doctor(NOBODY, "ulimit -l 64;", (0, ["ok", "ok", "ok", "warn", "ok"]));
    doctor(NOBODY, "ulimit -l 0;", (1, ["ok", "ok", "ok", "fail", "ok"]));
    assert!(sh("ummunotify doctor").contains("ok    round-trip"));
    assert_eq!(run(ROOT, "ummunotify surgeon").0, 2);
}

#[test]
fn the_doctor_minds_the_variables() {
    for (value, cause) in [("junk", "a size such as"), ("512", "add a unit")] {
        let checks = doctor(NOBODY, &format!("UMMUNOTIFY_MAX_BYTES={value}"), (1, ["ok"; 5]));
        assert!(checks[5]["status"] == "fail" && says(&checks[5]["detail"], cause));
    }
}

#[test]
fn the_doctor_warns_where_io_uring_is_blocked() {
    assert_eq!(doctor(NOBODY, "", (0, ["ok"; 5]))[6]["status"], "ok");
    let _blocked = system::Knob::set("/proc/sys/kernel/io_uring_disabled", "2");
    let checks = doctor(NOBODY, "", (0, ["ok"; 5]));
    assert!(checks[6]["status"] == "warn" && says(&checks[6]["detail"], "io_uring_disabled"));
}

#[test]
fn the_doctor_fails_a_module_that_reveals_frames() {
    let checks =
        doctor(NOBODY, "LD_PRELOAD=libold-module.so", (1, ["ok", "fail", "skip", "ok", "skip"]));
    assert!(says(&checks[1]["detail"], "physical addresses") && says(&checks[1]["cure"], "reload"));
}

#[test]
fn the_doctor_says_whether_the_kernel_could_load_the_module() {
    let _module = Module::unloaded();
    let checks = doctor(NOBODY, "", (1, ["ok", "fail", "skip", "ok", "skip"]));
    assert!(says(&checks[0]["detail"], "could load") && says(&checks[1]["cure"], "modprobe"));
    assert!(sh("ummunotify status").contains("not loaded"));

    let kernel_with = |option| {
        format!(
            "unshare -m sh -c 'mount -t tmpfs none /boot && \
             echo {option}=y >/boot/config-$(uname -r) && exec \"$@\"' sh"
        )
    };
    doctor(ROOT, &kernel_with("CONFIG_MMU_NOTIFIER"), (1, ["ok", "fail", "skip", "ok", "skip"]));
    let checks =
        doctor(ROOT, &kernel_with("CONFIG_RUST"), (1, ["fail", "fail", "skip", "ok", "skip"]));
    assert!(says(&checks[0]["detail"], "lacks CONFIG_MMU_NOTIFIER"));
}

#[test]
fn the_doctor_finds_a_denied_missing_or_full_device() {
    let container = "unshare -m sh -c 'mount -t tmpfs none /dev && exec \"$@\"' sh";
    let checks = doctor(ROOT, container, (1, ["ok", "ok", "fail", "ok", "skip"]));
    assert!(says(&checks[2]["cure"], "container"));

    let module = Module::restricted();
    let checks = doctor(NOBODY, "", (1, ["ok", "ok", "fail", "ok", "skip"]));
    assert!(says(&checks[2]["detail"], "mode 0600") && says(&checks[2]["cure"], "group"));
    drop(module);

    let _module = Module::with("max_regions=0");
    let checks = doctor(NOBODY, "", (1, ["ok", "ok", "ok", "ok", "fail"]));
    assert!(says(&checks[2]["detail"], "max_regions=0") && says(&checks[4]["cure"], "max_regions"));
}

#[test]
fn status_sums_a_process_and_tames_its_name() {
    in_child(|| {
        nix::sys::prctl::set_name(c"\x1b[2J\n\xffx").unwrap();
        let (memory, monitors) = (Mapping::shared(2), [(); 2].map(|()| Monitor::open().unwrap()));
        let _duplicate = monitors[0].as_fd().try_clone_to_owned().unwrap();
        for (page, monitor) in monitors.iter().enumerate() {
            monitor.register(memory.page(page), 1).unwrap();
        }
        monitors[0].register(memory.page(0), 1).unwrap_err();
        discard(memory.page(0));

        let (_, report) = run_json(ROOT, "ummunotify status");
        let mut processes = report["processes"].as_array().unwrap().iter();
        let us = processes.find(|process| process["pid"] == std::process::id()).unwrap();
        assert_eq!(us["command"], r"\u{1b}[2J\n\xffx");
        assert_eq!([&us["files"], &us["regions"], &us["pending"]], [2, 2, 1]);
        assert_eq!([&us["hits"]["unmapped"], &us["hits"]["replaced"]], [0, 1]);
        assert!(us["refused"].as_u64().unwrap() > 0);
        assert!(us["user_regions"].as_u64() > Some(2) && report["limits"]["max_files"] == 1024);
        let text = sh("ummunotify status");
        assert!(text.contains("Limits: max_files=1024 max_regions=4194304 max_user_regions="));
        assert!(text.contains(r"\u{1b}[2J\n\xffx") && !text.contains('\x1b'), "{text}");

        let (status, report) = run_json(NOBODY, "ummunotify status");
        assert_eq!((status, &report["processes"]), (0, &json!([])));
        assert!(report["unreadable"].as_u64().unwrap() > 0);
    });
}

#[test]
fn status_names_the_user_the_job_and_the_pins_and_keeps_totals() {
    let unmapped =
        || run_json(NOBODY, "ummunotify status").1["totals"]["changes"]["unmapped"].as_u64();
    let (before, ready) = (unmapped().unwrap(), Mapping::shared(1));
    let job = system::Cgroup::new("slurm/job_42", 1 << 30);
    let child = fork(|| {
        job.join();
        become_nobody();
        nix::sys::prctl::set_name(c"a\"b\\\n").unwrap();
        let (memory, monitor) = (Mapping::pages(64), Monitor::open().unwrap());
        let _pin = vm_tests::pin::Pin::new(memory.range());
        monitor.register(memory.page(0), 1).unwrap();
        replace(memory.page(0));
        store(ready.start, 42);
        nix::unistd::pause();
    });
    vm_tests::eventually("the job is ready", || load(ready.start) == 42);

    let (_, report) = run_json(ROOT, "ummunotify status");
    let job = &report["processes"][0];
    assert_eq!(
        [&job["user"], &job["uid"], &job["slurm_job"]],
        [&json!("nobody"), &json!(NOBODY), &json!(42)]
    );
    assert!(job["pinned_bytes"].as_u64() >= Some(64 << 12), "{job}");
    let metrics = sh("ummunotify status --prometheus");
    let series = r#"ummunotify_regions{command="a\\\"b\\\\\\n",slurm_job="42",user="nobody"} 1"#;
    assert!(metrics.lines().any(|line| line == series), "{metrics}");
    assert_eq!(run(ROOT, "ummunotify --json status --prometheus").0, 2);

    child.kill();
    assert_eq!(unmapped(), Some(before + 1));
    let total = format!("ummunotify_changes_total{{kind=\"unmapped\"}} {}\n", before + 1);
    assert!(sh("ummunotify status --prometheus").contains(&total));
}

#[test]
fn status_copes_with_processes_that_vanish() {
    let brief_user = |_| in_child(|| std::mem::forget(Monitor::open().unwrap()));
    beside(2, brief_user, || {
        for _ in 0..5 {
            let (status, report) = run_json(ROOT, "ummunotify status");
            assert_eq!((status, &report["module_loaded"]), (0, &json!(true)));
        }
    });
}

//! The `ummunotify` command.

use serde_json::{json, Value};
use serial_test::serial;
use std::os::fd::AsFd;
use ummunotify::Monitor;
use vm_tests::{command::*, memory::*, process::*, system::Module};

/// Checks the doctor's exit status and verdicts, and returns its findings.
#[track_caller]
fn doctor(user: u32, before: &str, wanted: (i32, [&str; 5])) -> Vec<Value> {
    let (status, report) = run_json(user, &format!("{before} ummunotify doctor"));
    let checks = report["checks"].as_array().unwrap();
    let verdicts: Vec<_> = checks.iter().map(|check| check["status"].as_str().unwrap()).collect();
    assert_eq!((status, &verdicts[..]), (wanted.0, &wanted.1[..]), "{report:#}");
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
#[serial]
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
#[serial]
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
fn status_copes_with_processes_that_vanish() {
    let brief_user = |_| in_child(|| std::mem::forget(Monitor::open().unwrap()));
    beside(2, brief_user, || {
        for _ in 0..5 {
            let (status, report) = run_json(ROOT, "ummunotify status");
            assert_eq!((status, &report["module_loaded"]), (0, &json!(true)));
        }
    });
}

//! `ummunotify selftest`, as a site runs it.

use serde_json::Value;
use vm_tests::{
    command::*,
    process::sh,
    system::{Knob, Module},
};

fn verdict<'a>(report: &'a Value, name: &str) -> &'a Value {
    let results = report["results"].as_array().unwrap();
    &results.iter().find(|result| result["name"] == name).expect(name)["verdict"]
}

#[test]
fn the_command_passes_for_an_ordinary_user() {
    let (status, report) = run_json(NOBODY, "ulimit -l 8192; ummunotify selftest");
    assert_eq!((status, &report["passed"]), (0, &Value::Bool(true)), "{report:#}");
    for name in
        ["munmap", "punch-by-another-process", "read-against-punch", "compare-against-punch"]
    {
        assert_eq!(verdict(&report, name), "caught", "{report:#}");
    }
    assert_eq!(verdict(&report, "huge-page-split"), "harmless");
    let has_guards = vm_tests::is_offered("guard-markers/anonymous");
    assert_eq!(
        verdict(&report, "guard-markers"),
        if has_guards { "caught" } else { "not_offered" }
    );
}

#[test]
fn on_one_cpu_it_says_what_it_has_not_proved() {
    let (status, text) = run(NOBODY, "taskset 1 ummunotify selftest");
    let wanted = ["Not proved: that a pin made during", "needs two CPUs", "Passed in part"];
    assert!(status == 0 && wanted.iter().all(|it| text.contains(it)), "{text}");
}

#[test]
fn it_uses_vmsplice_where_io_uring_is_turned_off() {
    let _off = Knob::set("/proc/sys/kernel/io_uring_disabled", "2");
    let (status, text) = run(NOBODY, "ummunotify selftest");
    assert!(status == 0 && text.ends_with("Pins: vmsplice.\n"), "{text}");
}

#[test]
fn it_fails_against_a_broken_filter() {
    let _module = Module::with_a_broken_filter();
    let (status, report) = run_json(NOBODY, "ummunotify selftest");
    assert_eq!((status, &report["passed"]), (1, &Value::Bool(false)), "{report:#}");
    assert_eq!(verdict(&report, "munmap"), "caught");
    assert_eq!(verdict(&report, "madv-dontneed"), "missed");
    assert_eq!(verdict(&report, "punch-by-another-process"), "missed");
}

#[test]
fn it_fails_without_a_device_that_works() {
    let module = Module::unloaded();
    let (status, text) = run(NOBODY, "ummunotify selftest");
    assert!(status == 1 && text.contains("modprobe ummunotify"), "{text}");
    drop(module);

    let _module = Module::with("max_regions=0");
    let (status, text) = run(NOBODY, "ummunotify selftest");
    assert!(status == 1 && text.contains("max_regions") && text.contains(" 0 caught"), "{text}");
}

#[test]
fn the_module_shows_its_version() {
    assert_eq!(sh("cat /sys/module/ummunotify/version").trim(), env!("CARGO_PKG_VERSION"));
}

//! libfabric's cache, without MPI.

use super::*;

const PRELOAD: &str = "LD_PRELOAD=libummunotify-fabric.so";

#[test]
#[parallel]
fn libfabric_is_fresh_under_the_preload_and_releases_its_pins() {
    let scenes =
        format!("pins: back to the baseline\ncached\n{FRESH}two domains: fresh and cached\n");
    prints(&format!("{PRELOAD} fabric pins changes domains"), &[&scenes, "2.1 is watched"]);
}

#[test]
#[parallel]
fn libfabric_is_fresh_after_the_explicit_call_unless_it_comes_too_late() {
    let fresh = format!("\ncached\n{FRESH}");
    prints("fabric-linked changes", &["installed: 0, 0", &fresh]);
    prints("fabric-linked late changes", &["installed: 0", &fresh]);
    prints("FI_MR_CACHE_MONITOR=memhooks fabric load changes", &["installed: 0", &fresh]);
    prints("fabric glibc load changes", &["installed: -16", "a domain is already open", STALE]);
}

#[test]
#[parallel]
fn two_domains_stay_fresh_in_an_exit_handler() {
    prints("ummunotify run fabric exit", &["at exit: 0 wrong"]);
}

#[test]
#[parallel]
fn the_process_ends_with_its_own_last_thread() {
    prints("timeout -s KILL 60 ummunotify run fabric changes pthread-exit", &["is watched"]);
}

#[test]
#[parallel]
fn the_preload_does_nothing_in_a_process_without_libfabric() {
    let output = sh(&format!("{PRELOAD} ls -l /proc/self/fd /proc/self/task"));
    assert!(!output.contains("ummunotify") && output.matches("\ndr").count() == 1, "{output}");
}

#[test]
#[serial]
fn the_preload_says_why_once_and_is_uncached_without_the_device() {
    let _module = Module::unloaded();
    let output = prints(&format!("{PRELOAD} fabric changes"), &[&format!("uncached\n{FRESH}")]);
    assert_eq!(output.matches("modprobe ummunotify").count(), 1, "{output}");
    prints("fabric-linked changes", &["installed: -19, -19", FRESH]);
}

#[test]
#[parallel]
fn fi_pingpong_passes_under_the_preload() {
    let run = format!("{PRELOAD} fi_pingpong -p verbs -c -e msg -I 5 -S 65536");
    let listening = "until ss -ltn | grep -q :47592; do kill -0 $! && sleep 0.2 || exit; done";
    let output = sh(&format!("{run} & {listening}; {run} 192.0.2.1 && wait $!"));
    assert_eq!(output.matches("is watched (1 registered").count(), 2, "{output}");
}

#[test]
#[parallel]
fn a_change_between_the_pin_and_the_subscription_is_caught() {
    prints("LD_PRELOAD=libwindow.so ummunotify run fabric window", &["window: fresh"]);
    prints("LD_PRELOAD=libwindow.so fabric window", &["window: stale"]);
}

#[test]
#[parallel]
fn freed_buffers_leave_no_watch_and_no_forked_child_hangs() {
    prints("ummunotify run fabric frees forks", &["the watches have gone", "no child hung"]);
}

#[test]
#[parallel]
fn a_registration_that_the_program_holds_is_never_called_protected_once_its_pages_are_replaced() {
    for program in ["fabric", "fabric-static"] {
        let output = prints(
            &format!("ummunotify run {program} held"),
            &["NOT protected", "had it registered"],
        );
        assert!(!output.contains(": protected"), "{output}");
    }
}

#[test]
#[parallel]
fn the_import_is_closed_at_exit() {
    prints(&format!("{PRELOAD} fabric-open verbs closed"), &["the import was closed"]);
}

#[test]
#[parallel]
fn turned_off_the_preload_stands_aside() {
    let output = over_soft_roce(&format!("UMMUNOTIFY_CACHE=off {PRELOAD} fabric changes"));
    assert_eq!(output, format!("cached\n{STALE}"));
}

#[test]
#[serial]
fn required_stops_the_job_without_the_device_unless_nothing_is_cached() {
    let _module = Module::unloaded();
    let required = "UMMUNOTIFY_CACHE=required LD_PRELOAD=libummunotify-preload.so";
    stops(&format!("{required} fabric changes"), "modprobe");
    stops("UMMUNOTIFY_CACHE=required fabric-linked changes", "modprobe");
    assert_eq!(sh(&format!("{required} fabric-open tcp")), "");
}

#[test]
#[parallel]
fn a_provider_that_we_have_never_heard_of_is_unknown() {
    let command = "FI_PROVIDER_PATH=$STAGE/providers ummunotify run fabric-open mock";
    prints(command, &["NOT protected: libfabric 2.1 mock is unknown"]);
}

#[test]
#[parallel]
fn a_provider_in_a_library_of_its_own_finds_its_cache_off() {
    let command =
        |launcher| format!("FI_PROVIDER_PATH=$STAGE/providers {launcher} fabric-open mock");
    prints(&command("FI_MR_CACHE_MONITOR=memhooks"), &["monitor is memhooks"]);
    prints(&command("FI_MR_CACHE_MONITOR=memhooks ummunotify run"), &["monitor is disabled"]);
    prints(
        &command("FI_MR_CACHE_MONITOR=memhooks ummunotify run --keep-caches"),
        &["monitor is memhooks"],
    );
}

#[test]
#[parallel]
fn two_private_copies_both_work() {
    let plugins = "plugins local changes $STAGE/lib/fabric.so $STAGE/twin/fabric.so";
    let command = format!("LD_LIBRARY_PATH=$STAGE/twin ummunotify run {plugins}");
    let output = prints(&command, &[&format!("cached\n{FRESH}").repeat(2)]);
    assert!(
        output.contains("libfabric 2.1 is watched") && !output.contains("uncached"),
        "{output}"
    );
}

#[test]
#[parallel]
fn a_program_that_links_the_library_runs_under_the_launcher() {
    let output = prints("ummunotify run fabric-linked changes", &[FRESH, "protected: libfabric"]);
    assert_eq!(output.matches("protected:").count(), 1, "{output}");
}

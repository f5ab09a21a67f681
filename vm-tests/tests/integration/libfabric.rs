//! libfabric's cache, without MPI.

use super::*;

const PRELOAD: &str = "LD_PRELOAD=libummunotify-fabric.so";

#[test]
fn libfabric_is_stale_without_us() {
    assert_eq!(over_soft_roce("fabric changes"), STALE);
}

#[test]
fn libfabric_is_fresh_under_the_preload_and_releases_its_pins() {
    let output = over_soft_roce(&format!("{PRELOAD} fabric pins changes domains"));
    assert_eq!(
        output,
        format!("pins: back to the baseline\n{FRESH}two domains: fresh and cached\n")
    );
}

#[test]
fn libfabric_is_fresh_after_the_explicit_call_unless_it_comes_late() {
    assert_eq!(over_soft_roce("fabric-linked changes"), FRESH);
    prints("fabric-linked late", &["a domain is already open"]);
}

#[test]
fn libfabric_obeys_its_own_variable() {
    let command = format!("{PRELOAD} FI_MR_CACHE_MONITOR=memhooks fabric changes");
    prints(&command, &[STALE, "FI_MR_CACHE_MONITOR is set"]);
}

#[test]
fn the_preload_does_nothing_in_a_process_without_libfabric() {
    let output = sh(&format!("UMMUNOTIFY_STATS=1 {PRELOAD} ls -l /proc/self/fd /proc/self/task"));
    assert!(!output.contains("ummunotify") && output.matches("\ndr").count() == 1, "{output}");
}

#[test]
#[serial]
fn the_preload_says_why_once_and_stands_aside_without_the_device() {
    let _module = Module::unloaded();
    let output = prints(&format!("{PRELOAD} fabric changes"), &[STALE]);
    assert_eq!(output.matches("modprobe ummunotify").count(), 1, "{output}");
}

#[test]
fn fi_pingpong_passes_under_the_preload() {
    let run = format!("UMMUNOTIFY_STATS=1 {PRELOAD} fi_pingpong -p verbs -c -e msg -I 5 -S 65536");
    let listening = "until ss -ltn | grep -q :47592; do kill -0 $! && sleep 0.2 || exit; done";
    let output = sh(&format!("{run} & {listening}; {run} 192.0.2.1 && wait $!"));
    assert_eq!(output.matches("libfabric monitor: watches=1 ").count(), 2, "{output}");
}

#[test]
fn a_change_between_the_pin_and_the_subscription_is_caught() {
    for preload in ["libummunotify-fabric.so", "libummunotify-preload.so"] {
        prints(&format!("LD_PRELOAD={preload}:libwindow.so fabric window"), &["window: fresh"]);
    }
    prints("LD_PRELOAD=libwindow.so fabric window", &["window: stale"]);
}

#[test]
fn freed_buffers_leave_no_watch_and_no_forked_child_hangs() {
    prints("ummunotify run fabric frees forks", &["the watches have gone", "no child hung"]);
}

#[test]
fn the_import_is_closed_at_exit() {
    prints(&format!("{PRELOAD} fabric-open verbs closed"), &["the import was closed"]);
}

#[test]
fn required_stops_the_job_and_off_stands_aside() {
    for preload in [PRELOAD, "LD_PRELOAD=libummunotify-preload.so"] {
        let required = format!("UMMUNOTIFY_CACHE=required FI_MR_CACHE_MONITOR=memhooks {preload}");
        stops(&format!("{required} fabric changes"), "FI_MR_CACHE_MONITOR is set");
        prints(&format!("UMMUNOTIFY_CACHE=off {preload} fabric changes"), &[STALE, "turned off"]);
    }
}

#[test]
#[serial]
fn required_stops_the_job_without_the_device_unless_nothing_is_cached() {
    let _module = Module::unloaded();
    let required = "UMMUNOTIFY_CACHE=required LD_PRELOAD=libummunotify-preload.so";
    stops(&format!("{required} fabric changes"), "modprobe");
    stops("UMMUNOTIFY_CACHE=required fabric-linked changes", "modprobe");
    assert_eq!(sh(&format!("{required} fabric-open tcp")), "");
    assert_eq!(sh(&format!("{required} FI_MR_CACHE_MONITOR=disabled fabric-open verbs")), "");
}

#[test]
fn a_provider_in_a_library_of_its_own_is_not_protected() {
    let command = "FI_PROVIDER_PATH=$STAGE/providers ummunotify run fabric-open mock";
    prints(command, &["NOT protected: libfabric", "the mock provider is a separate library"]);
}

#[test]
fn libfabric_keeps_its_own_monitor_where_opx_could_be_chosen() {
    let with_adapter =
        |command| format!("touch /dev/hfi1_0; trap 'rm /dev/hfi1_0' EXIT; {command}");
    prints(&with_adapter("ummunotify run fabric changes"), &[STALE, "NOT protected", "opx"]);
    prints(&with_adapter("FI_PROVIDER=^opx ummunotify run fabric changes"), &[FRESH]);
}

#[test]
fn two_private_copies_both_work() {
    let command = |settings: &str, scene: &str| {
        let plugins = format!("plugins local {scene} $STAGE/lib/fabric.so $STAGE/twin/fabric.so");
        format!("LD_LIBRARY_PATH=$STAGE/twin {settings} ummunotify run {plugins}")
    };
    let output = prints(&command("", "changes"), &[&FRESH.repeat(2)]);
    assert_eq!(output.matches("libfabric 2.1 (").count(), 2, "{output}");
    // Without us the second copy caches nothing, so this scene only opens a domain.
    let output = prints(&command("UMMUNOTIFY_CACHE=off", "glibc"), &["NOT protected"]);
    assert_eq!(output.matches("glibc 2.").count(), 2, "{output}");
}

#[test]
fn a_plugin_that_is_bound_past_us_is_not_protected() {
    let command = "ummunotify run plugins deepbind changes $STAGE/lib/fabric.so";
    prints(command, &[STALE, "NOT protected: libfabric", "RTLD_DEEPBIND"]);
}

#[test]
fn a_library_that_only_dlsym_reaches_is_not_protected() {
    prints(
        "LD_PRELOAD=libfabric.so.1 ummunotify run bash -c :",
        &["NOT protected: libfabric", "dlsym"],
    );
}

#[test]
fn a_program_that_links_the_library_runs_under_the_launcher() {
    let output = prints("ummunotify run fabric-linked changes", &[FRESH, "protected: libfabric"]);
    assert_eq!(output.matches("ummunotify:").count(), 1, "{output}");
}

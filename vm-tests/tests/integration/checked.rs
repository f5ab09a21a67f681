//! Code that holds registrations and has no cache that we know, such as NCCL or a program's own.

use super::{hunting::hunt, *};

/// How `pins.c` reaches libibverbs, with `LAUNCH` and `SCENE` to fill in, and the state that it gets.
const WAYS: [(&str, &str); 7] = [
    ("LAUNCH pins SCENE", "checked"),
    ("WAY=dlvsym LAUNCH pins SCENE", "checked"),
    ("LAUNCH plugins deepbind SCENE $STAGE/lib/pins.so", "checked"),
    ("WAY=cache LAUNCH pins SCENE", "checked"),
    ("WAY=child LAUNCH pins SCENE", "checked"),
    ("LAUNCH pins-static SCENE", "replaced"),
    ("WAY=child LAUNCH pins-static SCENE", "replaced"),
];

/// It must run to its end under `--require`, with the right bytes and no word but the verdict.
#[track_caller]
fn is_left_alone(command: &str, state: &str) {
    let (output, summary) = hunt("--require", command);
    let is_right = output.contains("right\n") && output.contains("status 0");
    assert!(is_right && output.matches("ummunotify:").count() == 1, "{command}: {output}");
    assert!(output.contains("ummunotify: protected: "), "{command}: {output}");
    let is_clean = summary["missed"] == 0 && summary["verdicts"]["not_protected"].is_null();
    assert!(is_clean && summary["caches"][0]["state"] == state, "{command}: {summary:#}");
}

/// It must send the wrong bytes without us, and be stopped before that with us.
#[track_caller]
fn is_stopped(command: &str) -> String {
    prints(&command.replace("LAUNCH", ""), &["WRONG\n"]);
    let (output, summary) = hunt("", command);
    let wanted = ["posted work over stale pages", "status 125"];
    assert!(
        wanted.iter().all(|it| output.contains(it)) && !output.contains("WRONG"),
        "{command}: {output}"
    );
    assert!(
        summary["missed"] == 1 && summary["verdicts"]["not_protected"] == 1,
        "{command}: {summary:#}"
    );
    output
}

#[test]
#[parallel]
fn only_a_stale_post_is_stopped_however_libibverbs_is_called() {
    for (way, state) in WAYS {
        for scene in ["healthy", "released", "migrated"] {
            is_left_alone(&way.replace("SCENE", scene), state);
        }
        // A replaced stack's own cache would have missed that truncation, and the verdict says so.
        if state == "checked" {
            is_left_alone(&way.replace("SCENE", "released-file"), state);
        }
        let output = is_stopped(&way.replace("SCENE", "stale"));
        assert!(output.contains("the rest is intact"), "{way}: {output}");
    }
}

#[test]
#[parallel]
fn no_pin_escapes_through_a_race_or_a_refused_change() {
    for scene in ["first 0", "first 1", "first 2", "first 3", "refused"] {
        is_stopped(&format!("LAUNCH pins {scene}"));
    }
}

#[test]
#[parallel]
fn pages_that_are_used_through_other_addresses_are_left_alone() {
    for scene in ["alias", "zero-based-alias", "grown"] {
        is_left_alone(&format!("LAUNCH pins {scene}"), "checked");
    }
}

#[test]
#[serial]
fn a_huge_page_that_loses_only_its_entry_is_left_alone() {
    vm_tests::system::provide_huge_pages();
    is_left_alone("LAUNCH pins huge", "checked");
}

#[test]
#[parallel]
fn a_registration_of_over_4_gib_is_checked_too() {
    stops("LD_PRELOAD=libshort.so ummunotify run pins vast", "posted work over stale pages");
}

#[test]
#[parallel]
fn a_storm_of_harmless_events_neither_stops_nor_accuses() {
    let seed = vm_tests::setting("SEED").unwrap_or(1) % 1000;
    is_left_alone(&format!("SEED={seed} LAUNCH pins storm"), "checked");
}

#[test]
#[parallel]
fn a_released_registration_leaves_no_watch() {
    prints("WAY=dlvsym ummunotify run pins many", &["ummunotify-regions:\t1\n", "201 registered"]);
}

#[test]
#[parallel]
fn pages_that_are_replaced_under_a_peers_key_are_never_called_protected() {
    let (output, summary) = hunt("", "LAUNCH pins exposed 0");
    assert!(
        output.contains("NOT protected: a buffer of 128 KiB") && output.contains("status 0"),
        "{output}"
    );
    assert!(
        !output.contains(": protected") && summary["verdicts"]["not_protected"] == 1,
        "{output}"
    );
    let output = stops("ummunotify run --require pins exposed 100", "had it registered");
    assert!(!output.contains("right"), "{output}");
    stops("WAY=cache ummunotify run --require pins exposed 100", "had it registered");
}

#[test]
#[parallel]
fn a_change_that_the_programs_own_cache_may_have_heard_of_is_left_to_it() {
    let (output, summary) =
        hunt("--require", "WAY=cache TRUNCATE_AN_IDLE_ENTRY=1 LAUNCH pins healthy");
    assert!(output.contains("status 0") && !output.contains("protected"), "{output}");
    assert!(summary["missed"] == 0 && summary["verdicts"]["undecided"] == 1, "{summary:#}");
}

#[test]
#[parallel]
fn a_key_that_outlives_its_memory_is_counted_and_the_job_goes_on() {
    let (output, summary) = hunt("--require", "LAUNCH pins outlived");
    assert!(output.contains("1 outlived the memory") && output.contains("status 0"), "{output}");
    assert_eq!(summary["caches"][0]["outlived"], 1);
}

#[test]
#[serial]
fn perftest_runs_under_require() {
    let run = "ummunotify run --require ib_write_bw -d rxe0 -x 1 -n 5 -s 4096 -F -p 18599";
    let output = over_soft_roce(&format!(
        "{run} & until ss -ltn | grep -q :18599; do kill -0 $! && sleep 1 || exit; done; \
         {run} 192.0.2.1 && wait $!"
    ));
    assert_eq!(output.matches("ib_write_bw is checked").count(), 2, "{output}");
}

#[test]
#[serial]
fn without_the_device_it_is_unknown() {
    let _module = Module::unloaded();
    prints("ummunotify run pins healthy", &["right", "NOT protected: ", "modprobe ummunotify"]);
}

//! The pins that go through libibverbs: our cache under them, tools that wrap them, and a program's own.

use super::*;

#[test]
#[parallel]
fn overlapping_transfers_get_keys_of_their_own_and_are_cached() {
    let wanted = "overlaps: the same keys, and new keys after a change";
    prints("ummunotify run --require fabric-static overlaps", &[wanted, "is replaced"]);
}

#[test]
#[parallel]
fn the_extra_registrations_of_one_buffer_stay_within_the_budget() {
    assert!((512..=1024).contains(&pinned_kib("UMMUNOTIFY_MAX_BYTES=1M", "duplicates")));
}

/// What stays pinned after that scene of a replaced stack's.
fn pinned_kib(settings: &str, scene: &str) -> u32 {
    let output = prints(
        &format!("{settings} ummunotify run pins-static {scene}"),
        &["right", "is replaced"],
    );
    output.split_whitespace().skip_while(|word| *word != "VmPin:").nth(1).unwrap().parse().unwrap()
}

#[test]
#[parallel]
fn a_replaced_caches_own_limits_hold() {
    assert!(pinned_kib("", "limited") > 6000);
    for limit in [
        "FI_MR_CACHE_MAX_SIZE=1048576",
        "FI_MR_CACHE_MAX_COUNT=8",
        "FI_MR_CACHE_MAX_SIZE=9999999 UMMUNOTIFY_MAX_BYTES=1M",
    ] {
        assert!((512..=1024).contains(&pinned_kib(limit, "limited")), "{limit}");
    }
}

#[test]
#[parallel]
fn a_replaced_cache_registers_a_buffer_once() {
    // The others are the inbox's, and those whose own pins have broken copy-on-write.
    let output = prints("ummunotify run pins-static many", &["0 changed, 199 reused)"]);
    assert!(
        (2..=4).any(|count| output.contains(&format!("is replaced ({count} registered"))),
        "{output}"
    );
}

#[test]
#[parallel]
fn a_child_that_is_forked_beside_busy_threads_can_register() {
    prints("LD_PRELOAD=libslow-locks.so ummunotify run -q pins-static forks", &["right"]);
}

#[test]
#[parallel]
fn what_our_cache_keeps_never_makes_a_pin_fail() {
    prints(
        &format!("ulimit -l 8192; {AS_NOBODY} ummunotify run fabric-static crowds"),
        &["every pin fitted"],
    );
}

#[test]
#[parallel]
fn a_tool_that_wraps_libibverbs_can_stand_before_us_or_behind() {
    for preloads in ["libtool.so:$LD_PRELOAD", "$LD_PRELOAD:libtool.so"] {
        for (before, program, state) in [
            ("", "ucp", "is watched"),
            (INLINED, "ucp", "is replaced"),
            ("", "fabric changes", "is watched"),
            ("", "fabric-static changes", "is replaced"),
        ] {
            let script = format!(
                "LD_PRELOAD=$(echo {preloads} | sed s,libtool,$STAGE/lib/libtool,) exec {program}"
            );
            let output =
                prints(&format!("{before} ummunotify run --require sh -c '{script}'"), &[state]);
            assert!(
                ["WRONG", "stale", "uncached"].iter().all(|it| !output.contains(it)),
                "{output}"
            );
        }
    }
}

#[test]
#[parallel]
fn a_programs_own_pin_is_seen_whichever_way_it_goes() {
    for way in ["plain", "iova", "dlsym"] {
        let wanted = ["done", "ummunotify: protected: ", "pinner is checked (1 registered"];
        prints(&format!("{AS_NOBODY} ummunotify run --require pinner {way}"), &wanted);
    }
    let wanted = ["done", "NOT protected: ", "pinner is unknown"];
    prints(&format!("{AS_NOBODY} ummunotify run pinner io_uring"), &wanted);
    prints("ummunotify run pinner none", &["nothing to protect", "that could go stale"]);
    prints("pinner install", &["linked statically"]);
}

#[test]
#[parallel]
fn a_program_that_uses_our_own_cache_is_never_accused() {
    assert!(
        !sh("ummunotify run vm-tests cache::verbs:: --skip the_examples").contains("NOT protected")
    );
}

//! UCX's caches, without MPI.

use super::*;

#[test]
#[parallel]
fn the_example_is_stale_without_us_and_fresh_with_us() {
    assert_eq!(sh("ucx-example --without"), format!("6 sends, 2 registrations\n{STALE}"));
    assert_eq!(sh("ucx-example"), format!("6 sends, 2 registrations\n{FRESH}"));
}

#[test]
#[parallel]
fn a_release_that_we_have_never_seen_is_watched() {
    prints(
        &format!("{FUTURE} ummunotify run --require rcache"),
        &["cached, fresh", "1 changed", "UCX 1.99.9 test is watched"],
    );
}

#[test]
#[parallel]
fn a_cache_that_we_cannot_watch_and_no_switch_turns_off_is_made_to_miss() {
    let cause = "UCX 1.18.1 test is uncached: we cannot find its operations";
    prints("HEAP=1 ummunotify run rcache", &[cause, "uncached, fresh"]);
    let output = stops("HEAP=1 ummunotify run --require rcache", cause);
    assert!(!output.contains(", fresh"), "{output}");
}

#[test]
#[parallel]
fn a_library_may_pin_from_its_own_cache() {
    prints("ACCESS=1 ummunotify run --require rcache", &["cached, fresh", "test is watched"]);
}

#[test]
#[parallel]
fn a_region_beyond_user_space_stays_cached() {
    let output =
        "cached, stale\nummunotify: protected: UCX 1.18.1 test is watched (0 registered, 0 ";
    assert!(sh("BEYOND=1 ummunotify run --require rcache").starts_with(output));
}

#[test]
#[parallel]
fn an_on_demand_region_stays_cached() {
    let output = prints("ACCESS=65 ummunotify run --require rcache", &["0 changed, 0 missed"]);
    assert!(output.starts_with("cached, stale"), "{output}");
}

#[test]
#[parallel]
fn where_ucx_would_have_no_cache_we_add_none() {
    for setting in ["UCX_MEM_MMAP_HOOK_MODE=none", "UCX_MEM_EVENTS=n"] {
        let output = prints(&format!("{setting} ummunotify run ucp"), &["is uncached"]);
        assert!(
            ["WRONG", "is watched", "is replaced"].iter().all(|it| !output.contains(it)),
            "{output}"
        );
    }
}

#[test]
#[serial]
fn a_receiver_survives_its_peer_with_no_module_and_with_no_preload() {
    let _module = Module::unloaded();
    let settings = "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_RNDV_SCHEME=put_zcopy";
    for launcher in ["", "ummunotify run", "ummunotify run start raw"] {
        prints(&format!("{settings} {launcher} $STAGE/bin/ucp dying"), &["has survived"]);
    }
}

#[test]
#[parallel]
fn two_private_copies_are_both_protected() {
    // Even without us, two copies abort if one loads its FUSE module, or if both patch libc.
    let settings = "UCX_MODULES=^fuse NO_HOOKS=1 LD_LIBRARY_PATH=$STAGE/twin";
    let plugins = "plugins local '' $STAGE/lib/rcache.so $STAGE/twin/rcache.so";
    let output = prints(&format!("{settings} ummunotify run {plugins}"), &["protected: UCX"]);
    assert_eq!(output.matches("cached, fresh").count(), 2, "{output}");
    assert!(
        output.contains("UCX 1.18.1 test is watched (2 ")
            && output.contains("UCX 1.18.9 test is watched (2 "),
        "{output}"
    );
}

#[test]
#[parallel]
fn a_plugin_that_is_bound_past_us_is_safe_unless_it_makes_its_own_cache() {
    let command = "ummunotify run plugins deepbind '' $STAGE/lib/rcache.so";
    prints(command, &["cached, stale", "NOT protected: the UCX cache of", "RTLD_DEEPBIND"]);
    let output = over_soft_roce("ABRUPTLY=1 ummunotify run plugins deepbind '' $STAGE/lib/ucp.so");
    assert_eq!(output.matches(": right").count(), 2, "{output}");
}

#[test]
#[parallel]
fn a_forked_child_can_have_a_cache_of_its_own() {
    assert_eq!(sh("ummunotify run --quiet rcache fork"), "cached, fresh\n".repeat(2));
}

#[test]
#[serial]
fn a_region_that_the_device_refuses_is_not_kept() {
    let _module = Module::with("max_regions=0");
    prints("ummunotify run rcache", &["uncached, fresh", "is uncached", "max_user_regions"]);
}

#[test]
#[parallel]
fn a_region_outlives_reclaim_and_a_fork_where_that_is_safe() {
    vm_tests::system::provide_swap();
    prints("DISTURB=1 ACCESS=1 rcache", &["uncached"]);
    let state = if vm_tests::is_offered("copy-on-fork") { "cached" } else { "uncached" };
    assert_eq!(sh("DISTURB=1 ACCESS=1 ummunotify run --quiet rcache"), format!("{state}, fresh\n"));
}

#[test]
#[parallel]
fn a_cancelled_thread_finishes_its_miss_first() {
    assert_eq!(sh("CANCEL=1 ummunotify run --quiet rcache"), "cached, fresh\n");
}

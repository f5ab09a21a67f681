//! UCX's caches, without MPI.

use super::*;

#[test]
fn the_example_is_stale_without_us_and_fresh_with_us() {
    assert_eq!(sh("ucx-example --without"), format!("6 sends, 2 registrations\n{STALE}"));
    assert_eq!(sh("ucx-example"), format!("6 sends, 2 registrations\n{FRESH}"));
}

#[test]
fn a_future_release_gets_a_loud_refusal() {
    let refusal = "NOT protected: UCX 1.99.9: this ummunotify knows only UCX 1.12 to";
    prints("LD_LIBRARY_PATH=$STAGE/future ummunotify run rcache", &[refusal, "cached, stale"]);
    let output = stops("LD_LIBRARY_PATH=$STAGE/future ummunotify run --require rcache", refusal);
    assert!(!output.contains("stale"), "{output}");
}

#[test]
fn two_private_copies_are_both_protected() {
    // Even without us, two copies abort if one loads its FUSE module, or if both patch libc.
    let settings = "UCX_MODULES=^fuse NO_HOOKS=1 LD_LIBRARY_PATH=$STAGE/twin";
    let plugins = "plugins local '' $STAGE/lib/rcache.so $STAGE/twin/rcache.so";
    let output = prints(&format!("{settings} ummunotify run {plugins}"), &["protected: UCX"]);
    assert_eq!(output.matches("cached, fresh").count(), 2, "{output}");
    assert!(
        output.contains("UCX 1.18.1 test (2 ") && output.contains("UCX 1.18.9 test (2 "),
        "{output}"
    );
}

#[test]
fn a_plugin_that_is_bound_past_us_is_not_protected() {
    let command = "ummunotify run plugins deepbind '' $STAGE/lib/rcache.so";
    prints(command, &["cached, stale", "NOT protected: UCX", "RTLD_DEEPBIND"]);
}

#[test]
fn a_forked_child_can_have_a_cache_of_its_own() {
    assert_eq!(sh("ummunotify run --quiet rcache fork"), "cached, fresh\n".repeat(2));
}

#[test]
#[serial]
fn a_region_that_the_device_refuses_is_not_kept() {
    let _module = Module::with("max_regions=0");
    prints("ummunotify run rcache", &["uncached, fresh", "3 left uncached"]);
}

#[test]
fn a_cancelled_thread_finishes_its_miss_first() {
    assert_eq!(sh("CANCEL=1 ummunotify run --quiet rcache"), "cached, fresh\n");
}

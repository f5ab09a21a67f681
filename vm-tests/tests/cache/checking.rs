//! The checking mode, which needs real page frames.

use super::*;
use ummunotify::Error;
use vm_tests::{memory::*, process::*};

/// Gets a page again after it has been discarded.
fn get_after_a_discard() -> ummunotify::Result<Handle<Pins>> {
    let (memory, rig) = (Mapping::pages(1), Rig::with(4, |b| b.check_hits(true)));
    (0..3).for_each(|_| drop(rig.get(memory.range())));
    assert_eq!(rig.cache.stats().hits, 2);
    discard(memory.range());
    stamp(memory.start);
    try_get(&rig.cache, memory.range(), Access::READ)
}

#[test]
fn it_passes_a_sound_module_and_catches_one_with_a_broken_filter() {
    assert!(get_after_a_discard().is_ok());
    let _module = system::Module::with_a_broken_filter();
    assert!(matches!(get_after_a_discard(), Err(Error::Stale(_))));
}

#[test]
fn it_says_what_it_needs() {
    in_child(|| {
        become_nobody();
        let error = caching(AcceptsAnything).check_hits(true).build().unwrap_err();
        assert!(error.to_string().contains("CAP_SYS_ADMIN"), "{error}");
    });
}

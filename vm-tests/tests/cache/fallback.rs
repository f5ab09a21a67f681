//! The whole API with the device absent, denied, or full.

use super::*;
use ummunotify::{Error, Hooks, Support};
use vm_tests::{memory::*, process::*};

fn works_uncached(explain: impl Fn(&Rig) -> String, expected: &str) {
    let (memory, rig) = (Mapping::pages(2), Rig::with(4, |b| b.policy(Policy::Auto).reaper(true)));
    for _ in 0..3 {
        assert!(!rig.get(memory.page(0)).is_cached());
        replace(memory.page(0));
    }
    unmap(memory.page(1));
    assert!(matches!(try_get(&rig.cache, memory.page(1), Access::READ), Err(Error::Unmapped(_))));
    assert!(matches!(try_get(&rig.cache, 5..5, Access::READ), Err(Error::BadRange(_))));
    rig.cache.invalidate(memory.range()).and(rig.cache.drain()).and(rig.cache.flush()).unwrap();
    let stats = rig.cache.stats();
    assert_eq!((stats.hits, stats.registrations, stats.entries, stats.pinned_bytes), (0, 3, 0, 0));
    assert!(explain(&rig).contains(expected), "{}", explain(&rig));

    let hooks = Hooks::new();
    assert!(hooks.watch(memory.page(0)).unwrap_err().to_string().contains(expected));
    hooks.drain().unwrap();
}

fn cannot_open(expected: &str) {
    works_uncached(|rig| rig.cache.mode().to_string(), expected);
    let backend = Adapter::default().backend(1);
    let error = Cache::builder(backend).policy(Policy::Required).build().unwrap_err();
    assert!(error.to_string().contains(expected), "{error}");
    let hooks = Hooks::new();
    assert!(
        hooks.support() == Support::None
            && hooks.fd().is_none()
            && hooks.subscribe(|_| ()).is_err()
    );
}

#[test]
fn it_works_uncached_with_no_device() {
    let _module = system::Module::unloaded();
    cannot_open("modprobe ummunotify");
}

#[test]
fn it_works_uncached_with_a_denied_device() {
    let _module = system::Module::restricted();
    in_child(|| {
        become_nobody();
        cannot_open("join the group");
    });
}

#[test]
fn it_works_uncached_with_a_full_device() {
    let _module = system::Module::with("max_regions=0");
    works_uncached(|rig| rig.cache.last_refusal().unwrap().to_string(), "max_regions");
}

#[test]
fn a_reservation_is_served_uncached_and_counted() {
    let (memory, cache) = (Mapping::pages(2), ummunotify::Cache::builder(AcceptsAnything));
    let cache = cache.policy(Policy::Required).build().unwrap();
    protect(memory.page(1), libc::PROT_NONE).unwrap();
    // SAFETY: No device ever touches the memory.
    let is_cached =
        |page| unsafe { cache.get(memory.page(page), Access::READ) }.unwrap().is_cached();
    assert_eq!(
        ([0, 1, 1].map(is_cached), cache.stats().refused_watches),
        ([true, false, false], 2)
    );
    assert!(matches!(cache.last_refusal(), Some(Error::NotOrdinary(_))));
}

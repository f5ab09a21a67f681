//! Explores the interleavings and memory orderings of hits, misses, drains, evictions and drops.
//!
//! Run it with `RUSTFLAGS='--cfg loom' cargo test --test loom`.
#![cfg(loom)]

mod common;

// Cross-cache eviction relies on `membarrier`, which loom cannot model, so its test takes an entry alone.
#[allow(dead_code)]
#[path = "../src/cache/lookup/entry.rs"]
mod entry;
#[allow(dead_code)]
#[path = "../src/sync.rs"]
mod sync;

use common::*;
use loom::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};
use std::sync::Arc;
use ummunotify::{Access, Cache, Simulator};

/// A cache does not fit on loom's default stack.
fn spawn(body: impl FnOnce() + Send + 'static) -> thread::JoinHandle<()> {
    thread::Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

fn check(body: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(2));
    model.check(move || spawn(body).join().unwrap());
}

/// Runs the two at once, on a cache that holds page 0 as region 0, in every order that matters.
fn explore(
    max_entries: usize,
    first: fn(&Simulator, &Cache<Mock>),
    second: fn(&Simulator, &Cache<Mock>),
) {
    check(move || {
        let mock = Mock::new();
        let world = Arc::new(cache(mock.clone(), |b| b.max_entries(max_entries)));
        get(&world.1, pages(0..1));
        let theirs = world.clone();
        let other = spawn(move || second(&theirs.0, &theirs.1));
        first(&world.0, &world.1);
        other.join().unwrap();

        let (simulator, cache) = Arc::into_inner(world).unwrap();
        cache.drain().unwrap();
        let entries = cache.stats().entries;
        assert_eq!((mock.alive().len(), simulator.watches()), (entries, entries));
        drop(cache);
        assert!(mock.alive().is_empty());
    });
}

/// Gets a page, and checks that the region is that page's, and is registered while it is held.
fn use_page(cache: &Cache<Mock>, page: usize) -> usize {
    let handle = get(cache, pages(page..page + 1));
    assert_eq!(handle.range, pages(page..page + 1));
    assert!(cache.backend().log().alive.contains_key(&handle.serial));
    handle.serial
}

/// After the unmap has returned, no region registered before it may be handed out.
fn unmap_then_use(simulator: &Simulator, cache: &Cache<Mock>, page: usize) {
    let older = cache.backend().log().registered;
    simulator.unmap(pages(page..page + 1));
    assert!(use_page(cache, page) >= older, "a stale registration");
}

#[test]
fn a_hit_against_another_threads_drain() {
    explore(
        4,
        |simulator, cache| unmap_then_use(simulator, cache, 0),
        |_, cache| cache.drain().unwrap(),
    );
}

#[test]
fn a_hit_and_its_drop_against_invalidation() {
    explore(
        4,
        |simulator, cache| unmap_then_use(simulator, cache, 0),
        |_, cache| _ = use_page(cache, 0),
    );
}

#[test]
fn a_miss_against_an_unmap_and_its_drain() {
    explore(
        4,
        |simulator, cache| unmap_then_use(simulator, cache, 5),
        |_, cache| _ = use_page(cache, 5),
    );
}

#[test]
fn a_hit_against_eviction_and_reuse_of_its_entry() {
    explore(
        1,
        |_, cache| _ = use_page(cache, 0),
        |_, cache| _ = (use_page(cache, 5), use_page(cache, 7)),
    );
}

#[test]
fn a_hit_against_new_entries_in_its_column() {
    explore(
        4,
        |_, cache| assert_eq!(use_page(cache, 0), 0),
        |_, cache| _ = (use_page(cache, 4), use_page(cache, 7)),
    );
}

#[test]
fn the_last_two_handles_against_the_caches_drop() {
    check(|| {
        let mock = Mock::new();
        let (_simulator, cache) = cache(mock.clone(), |b| b);
        let (mine, theirs) = (get(&cache, pages(0..1)), get(&cache, pages(0..1)));
        let other = spawn(move || assert_eq!(theirs.serial, 0));
        drop((cache, mine));
        other.join().unwrap();
        assert!(mock.alive().is_empty());
    });
}

#[test]
fn a_monitor_that_is_quiet_has_finished_its_callbacks() {
    check(|| {
        let (simulator, monitor) = Simulator::new().unwrap();
        monitor.register(pages(0..1), 1).unwrap();
        simulator.unmap(pages(0..1));
        let world = Arc::new((monitor, AtomicBool::new(false)));
        let theirs = world.clone();
        let other = spawn(move || theirs.0.process(|_| theirs.1.store(true, Relaxed)).unwrap());
        while world.0.changed() {
            thread::yield_now();
        }
        // SAFETY: Loom fails the test if there is a race.
        assert!(unsafe { world.1.unsync_load() });
        other.join().unwrap();
    });
}

#[test]
fn a_hit_after_another_threads_drain_sees_what_that_retired() {
    check(|| {
        let (simulator, cache) = cache(Mock::new(), |b| b);
        let [old, _] = [0, 1].map(|page| get(&cache, pages(page..page + 1)));
        simulator.unmap(pages(0..1));
        let cache = Arc::new(cache);
        let theirs = cache.clone();
        let other = spawn(move || theirs.drain().unwrap());
        use_page(&cache, 1);
        assert!(!old.is_cached());
        other.join().unwrap();
    });
}

/// Runs `second` after another thread has run `first`, but with nothing that orders the two. The
/// cache holds page 0.
fn one_after_the_other(first: fn(&Cache<Mock>), second: fn(&Cache<Mock>)) {
    check(move || {
        let world = Arc::new((cache(Mock::new(), |b| b).1, AtomicBool::new(false)));
        use_page(&world.0, 0);
        let theirs = world.clone();
        let other = spawn(move || {
            first(&theirs.0);
            theirs.1.store(true, Relaxed);
        });
        while !world.1.load(Relaxed) {
            thread::yield_now();
        }
        second(&world.0);
        other.join().unwrap();
    });
}

/// Page 2 has the same place as page 0, so its leaf hangs below that one's. Page 6 has its own.
#[test]
fn a_hit_through_a_leaf_that_another_thread_has_just_made() {
    one_after_the_other(|cache| _ = use_page(cache, 2), |cache| _ = use_page(cache, 2));
    one_after_the_other(|cache| _ = use_page(cache, 6), |cache| _ = use_page(cache, 6));
}

/// Page 2 takes the last entry of the first chunk, and page 1 has its leaf already.
#[test]
fn a_hit_on_an_entry_that_another_thread_has_just_made() {
    one_after_the_other(
        |cache| _ = (use_page(cache, 2), use_page(cache, 1)),
        |cache| _ = use_page(cache, 1),
    );
}

#[test]
fn a_hit_on_an_entry_that_another_thread_has_just_reused() {
    one_after_the_other(
        |cache| _ = (cache.flush(), use_page(cache, 0)),
        |cache| _ = use_page(cache, 0),
    );
}

#[test]
fn a_wrong_guess_against_eviction_and_reuse_of_its_entry() {
    explore(
        1,
        |_, cache| {
            assert!(try_get(cache, pages(0..1), Access::WRITE)
                .unwrap()
                .access
                .contains(Access::WRITE))
        },
        |_, cache| _ = (use_page(cache, 5), use_page(cache, 7)),
    );
}

#[test]
fn a_hit_against_reuse_of_its_entry_for_the_same_page() {
    explore(
        4,
        |_, cache| _ = use_page(cache, 0),
        |_, cache| _ = (cache.flush(), use_page(cache, 0)),
    );
}

struct Released(Arc<AtomicBool>);

impl entry::Payload for Released {
    fn release(self, _: entry::Id) {
        assert!(!self.0.swap(true, Relaxed), "released twice");
    }
}

#[test]
fn the_owners_last_drop_against_an_evictor() {
    check(|| {
        let (entry, is_released) =
            (Arc::new(entry::Entry::new(0)), Arc::new(AtomicBool::new(false)));
        // SAFETY: It is new, and we keep it alive until it has been released.
        let reference = unsafe { entry.fill(Released(is_released.clone()), true) };
        let theirs = entry.clone();
        // SAFETY: It is live, and nobody looks it up.
        let evictor = spawn(move || drop(unsafe { theirs.retire_if_idle() }));
        assert!(!reference.payload().0.load(Relaxed), "released while in use");
        // SAFETY: An evictor leaves the counts of an entry in use alone.
        unsafe { reference.drop_alone() };
        evictor.join().unwrap();
        drop(entry.retire());
        assert!(is_released.load(Relaxed));
    });
}

#[test]
fn the_owners_last_drop_of_gpu_memory_against_the_reaper() {
    check(|| {
        let (entry, is_released) =
            (Arc::new(entry::Entry::new(0)), Arc::new(AtomicBool::new(false)));
        // SAFETY: It is new, and we keep it alive until it has been released.
        let in_the_table = unsafe { entry.fill(Released(is_released.clone()), false) };
        let reference = in_the_table.clone();
        let reaper = thread::spawn(move || Some(in_the_table).filter(|it| !it.is_the_last()));
        assert!(!reference.payload().0.load(Relaxed), "released while in use");
        // SAFETY: The reaper leaves the counts of an entry in use alone.
        unsafe { reference.drop_alone() };
        drop(reaper.join().unwrap());
        assert!(is_released.load(Relaxed));
    });
}

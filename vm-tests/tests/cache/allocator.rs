//! The allocator releases watched memory from inside the cache's own calls.

use super::*;
use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering},
    sync::Mutex,
};
use vm_tests::{memory::*, page_size, process::*};

/// The page that every allocation and every free discards, if it is not 0.
static VICTIM: AtomicUsize = AtomicUsize::new(0);

/// Held during a discard, and while `VICTIM` changes.
static DISCARDING: Mutex<()> = Mutex::new(());

struct Purging;

fn purge() {
    // Every other test allocates here too, and some fork, so they must not take the lock.
    if VICTIM.load(Ordering::Relaxed) == 0 {
        return;
    }
    let _discarding = DISCARDING.lock().unwrap();
    let page = VICTIM.load(Ordering::Relaxed);
    if page != 0 {
        discard(page..page + page_size());
    }
}

/// Waits for a discard that the reaper has begun, which would otherwise hit a buffer in use.
fn set_victim(page: usize) {
    let _discarding = DISCARDING.lock().unwrap();
    VICTIM.store(page, Ordering::Relaxed);
}

// SAFETY: It passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Purging {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        purge();
        // SAFETY: Our caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        purge();
        // SAFETY: Our caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Purging = Purging;

#[test]
fn every_allocation_hits_a_watch() {
    in_child(|| {
        let (memory, rig) = (Mapping::pages(80), Rig::with(64, |b| b.max_entries(4).reaper(true)));
        for page in (2..80).step_by(2) {
            set_victim(0);
            rig.get(memory.page(0));
            set_victim(memory.start);
            rig.get(memory.page(page));
            // A plain miss allocates nothing, but a merge does.
            rig.get(memory.span(page..page + 2));
            try_get(&rig.cache, memory.page(0), Access::READ).unwrap();
        }
        set_victim(0);
        let stats = rig.cache.stats();
        assert!(stats.evictions > 0 && stats.invalidations.replaced > 0, "{stats}");
    });
}

/// Runs under glibc's allocator, and again under each of the others.
#[test]
fn heap_buffers_churn() {
    let wanted = std::env::var("LD_PRELOAD").unwrap_or_default();
    assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains(&wanted));
    let rig = Rig::with(64, |b| b.max_entries(6));
    let work = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for round in 0..40 {
            let size = if round % 8 == 0 { 40 << 20 } else { rng.usize(64..1 << 20) };
            let mut buffer = Vec::<u64>::with_capacity(size / 8);
            let start = buffer.as_mut_ptr().addr();
            rig.get(start..start + size.min(32 << 10) / 8 * 8);
        }
    };
    std::thread::scope(|scope| (0..2).for_each(|seed| _ = scope.spawn(move || work(seed))));
    assert!(rig.cache.stats().invalidations.total() > 0);
}

#[test]
fn the_same_holds_under_jemalloc_and_mimalloc() {
    for settings in [
        "LD_PRELOAD=libjemalloc.so.2 MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0,retain:false",
        "LD_PRELOAD=libmimalloc.so.3 MIMALLOC_PURGE_DELAY=0",
    ] {
        assert!(sh(&format!("{settings} vm-tests heap_buffers_churn")).contains("1 passed"));
    }
}

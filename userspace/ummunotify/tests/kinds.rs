//! The other kinds of get and of cache: slices, bypassing, one thread, and attachments.

mod common;

use common::*;
use std::{io, ops::Range, thread::ThreadId};
use ummunotify::{Access, Backend, Cache, Error, Mode, Policy, Simulator};

const MIB: usize = 1 << 20;

#[test]
fn a_slice_is_covered_and_an_empty_one_is_no_error() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let words = vec![0u64; 3000];
    let Range { start, end } = words.as_ptr_range();
    // SAFETY: No device ever touches the memory.
    let get = |slice: &[u64], access| unsafe { cache.get_slice(slice, access) }.unwrap();
    let whole = get(&words, Access::READ);
    assert!(whole.range.contains(&start.addr()) && whole.range.contains(&(end.addr() - 1)));
    assert_eq!(get(&words[9..9], Access::READ).serial, whole.serial);
    assert_eq!(get(&Vec::new(), Access::READ).range.len(), PAGE);
    let key = get(&words[9..9], Access::REMOTE_WRITE);
    assert!(!whole.range.contains(&key.range.start), "a key opened a page that nobody asked for");
    // SAFETY: As above.
    let too_long = unsafe { cache.get_at(start, usize::MAX, Access::READ) };
    assert!(matches!(too_long, Err(Error::BadRange(_))));
}

#[test]
fn a_get_that_bypasses_the_cache_neither_finds_nor_leaves_an_entry() {
    let (simulator, cache) = cache(Mock::new(), |b| b);
    get(&cache, pages(0..4));
    // SAFETY: No device ever touches the memory.
    let own = unsafe { cache.get_uncached(pages(1..2), Access::READ) }.unwrap();
    assert_eq!((&own.range, own.is_cached(), simulator.watches()), (&pages(1..2), false, 1));
    drop(own);
    assert_eq!(cache.backend().alive(), [pages(0..4)]);
}

#[test]
fn a_local_cache_hits_counts_and_is_never_stale() {
    let (mock, (simulator, monitor)) = (Mock::new(), Simulator::new().unwrap());
    let cache = Cache::builder(mock.clone()).monitor(monitor).max_entries(2).build_local().unwrap();
    let [first, again] = [0, 1].map(|page| get(&cache, pages(page..2)));
    assert!(try_get(&cache, pages(1..2), Access::REMOTE_READ).is_ok_and(|other| other.serial == 1));
    simulator.unmap(pages(0..1));
    assert_eq!((again.serial, get(&cache, pages(0..2)).serial, cache.stats().hits), (0, 2, 1));
    let clone = first.clone();
    drop((cache, first, again));
    assert_eq!(mock.alive(), [pages(0..2)]);
    drop(clone);
    assert_eq!(mock.alive(), []);
}

#[test]
fn a_local_cache_misses_where_its_last_entry_has_gone() {
    let builder = Cache::builder(Mock::new()).monitor(Simulator::new().unwrap().1);
    let cache = builder.build_local().unwrap();
    for (serial, range) in [pages(3..5), pages(0..512), pages(300..301)].into_iter().enumerate() {
        assert_eq!([(); 2].map(|()| get(&cache, range.clone()).serial), [serial; 2]);
        cache.flush().unwrap();
    }
    assert_eq!(get(&cache, pages(301..302)).serial, 3);
}

#[test]
fn entries_of_any_size_and_far_apart_hit_everywhere_until_they_change() {
    let (simulator, cache) = cache(Mock::new(), |b| b);
    let mut rng = fastrand::Rng::with_seed(1);
    let entries = Vec::from_iter((0..28).map(|order| {
        let first = (order << 29) + rng.usize(..1 << 20);
        pages(first..first + (1 << order) + rng.usize(..1 << order))
    }));
    entries.iter().for_each(|range| drop(get(&cache, range.clone())));
    for (serial, range) in entries.iter().enumerate() {
        let inside = [(); 200].map(|()| rng.usize(range.clone()));
        for start in inside.into_iter().chain([range.start, range.end - 1]) {
            assert_eq!(get(&cache, start..rng.usize(start..range.end) + 1).serial, serial);
        }
        simulator.unmap(range.end - 1..range.end);
        assert!(inside.iter().all(|&start| get(&cache, start..start + 1).serial != serial));
    }
}

#[test]
fn attachments_are_aligned_clamped_and_cached_with_no_device() {
    let (simulator, monitor) = Simulator::new().unwrap();
    let builder = Cache::builder(Picky::default()).attachments(20 * MIB + 1).monitor(monitor);
    let cache = builder.policy(Policy::Required).build().unwrap();
    let window = |start: usize| get(&cache, start..start + 1).registered_range();
    assert_eq!(
        [5, 9 * MIB, 20 * MIB].map(window),
        [0..8 * MIB, 8 * MIB..16 * MIB, 16 * MIB..20 * MIB + PAGE]
    );
    simulator.unmap(0..usize::MAX);
    window(MIB);
    assert!(matches!(cache.mode(), Mode::Cached) && cache.fd().is_none());
    assert_eq!((cache.stats().hits, simulator.watches()), (1, 0));
    assert!(matches!(try_get(&cache, 0..21 * MIB, Access::READ), Err(Error::BadRange(_))));
}

/// It releases only on the thread that made it, and leaves the check for holes to the cache.
struct Picky(ThreadId);

impl Default for Picky {
    fn default() -> Self {
        Self(std::thread::current().id())
    }
}

impl Backend for Picky {
    type Region = ();

    unsafe fn register(&self, _: Range<usize>, _: Access) -> io::Result<()> {
        Ok(())
    }

    fn release(&self, (): ()) -> Option<()> {
        (std::thread::current().id() != self.0).then_some(())
    }
}

#[test]
fn what_another_thread_cannot_release_is_counted_until_the_owners_next_hit() {
    let (_simulator, cache) = cache(Picky::default(), |b| b);
    let buffers = [(); 2].map(|()| vec![1u8; MIB]);
    let range = |index: usize| buffers[index].as_ptr().addr()..buffers[index].as_ptr().addr() + 1;
    let [handle, _] = [0, 1].map(|index| get(&cache, range(index)));
    cache.invalidate(range(0)).unwrap();
    get(&cache, range(1));
    std::thread::spawn(|| drop(handle)).join().unwrap();
    assert_eq!(cache.stats().pinned_bytes, 2 * PAGE);
    get(&cache, range(1));
    assert_eq!((cache.stats().pinned_bytes, cache.stats().hits), (PAGE, 2));
}

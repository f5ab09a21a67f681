//! Whatever succeeds with no cache succeeds with one, at little more cost.

mod common;

use common::*;
use std::{
    io,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};
use ummunotify::{Access, Backend, Error, Policy};

const KIB: usize = 1 << 10;

#[test]
fn a_pass_over_an_array_registers_each_chunk_once_and_the_next_only_hits() {
    for in_flight in [1, 64] {
        let (_simulator, cache) = cache(Mock::new(), |b| b);
        let mut held = std::collections::VecDeque::new();
        for chunk in (0..1024).chain(0..1024) {
            held.truncate(in_flight - 1);
            held.push_front(get(&cache, bytes(chunk * 16 * KIB..(chunk + 1) * 16 * KIB)));
        }
        assert_eq!((cache.backend().log().bytes, cache.stats().hits), (1024 * 5 * PAGE, 1024));
    }
}

#[test]
fn neighbours_that_cannot_be_one_registration_both_stay() {
    let at_most_1_mib =
        Mock::checking(
            |range, _, _| if range.len() > 1 << 20 { errno(libc::EINVAL) } else { Ok(()) },
        );
    let first_is_read_only = Mock::checking(|range, access, _| {
        if range.start == pages(0..1).start && access.contains(Access::WRITE) {
            errno(libc::EFAULT)
        } else {
            Ok(())
        }
    });
    let halves =
        [(bytes(0..600 * KIB), Access::READ), (bytes(600 * KIB..1200 * KIB), Access::READ)];
    for (mock, gets) in [
        (at_most_1_mib, halves),
        (first_is_read_only, [(pages(0..2), Access::READ), (pages(1..3), Access::WRITE)]),
    ] {
        let (_simulator, cache) = cache(mock, |b| b);
        for (range, access) in gets.iter().cycle().take(100) {
            try_get(&cache, range.clone(), *access).unwrap();
        }
        assert_eq!((cache.backend().log().calls, cache.stats().hits), (2, 98));
    }
}

#[test]
fn a_key_has_the_pages_and_rights_of_its_get_and_ends_with_its_handle() {
    let (_simulator, cache) = cache(Mock::new(), |b| b.alignment(2 << 20));
    let wide = try_get(&cache, pages(0..10), Access::REMOTE_WRITE).unwrap();
    let key = try_get(&cache, bytes(PAGE..PAGE + 64), Access::REMOTE_READ).unwrap();
    assert_eq!((&key.range, key.access), (&pages(1..2), Access::REMOTE_READ));
    drop((wide, key));
    assert_eq!(cache.backend().alive(), []);
}

#[test]
fn cached_keys_are_never_merged() {
    let (_simulator, cache) = cache(Mock::new(), |b| b.remote_keys(true));
    let buffers = (0..200).map(|n| bytes(n * 5008..n * 5008 + 5000));
    for range in buffers.chain((0..20).map(|page| pages(page..page + 16))) {
        assert_eq!(
            try_get(&cache, range.clone(), Access::REMOTE_WRITE).unwrap().range,
            whole_pages(&range)
        );
    }
    assert!(cache.stats().entries > 0);
}

#[test]
fn an_entry_in_use_is_not_absorbed_and_merging_can_be_turned_off() {
    for (is_held, is_on, expected) in
        [(false, true, 0..20), (true, true, 4..20), (false, false, 4..20)]
    {
        let (_simulator, cache) = cache(Mock::new(), |b| b.merging(is_on));
        let _first = is_held.then_some(get(&cache, pages(0..16)));
        assert_eq!(get(&cache, pages(4..20)).range, pages(expected));
    }
}

#[test]
fn a_get_that_is_not_cached_keeps_an_alignment_that_the_backend_needs() {
    let units = || {
        Mock::checking(|range, _, _| {
            if (range.start | range.end) % (64 * KIB) == 0 {
                Ok(())
            } else {
                errno(libc::EINVAL)
            }
        })
    };
    let (_simulator, off) = cache(units(), |b| b.alignment(64 * KIB).policy(Policy::Off));
    assert_eq!(get(&off, pages(17..18)).range, pages(16..32));
    let (_simulator, full) = cache(units(), |b| b.alignment(64 * KIB).max_entries(1));
    let _held = get(&full, pages(0..1));
    assert_eq!(get(&full, pages(17..18)).range, pages(16..32));
}

#[test]
fn a_cache_that_is_out_of_memory_evicts_anothers_idle_entries() {
    let mock = Mock::limited(8 << 20, usize::MAX, |_, _| Ok(()));
    let [(_, first), (_, second)] = [(); 2].map(|()| cache(mock.clone(), |b| b));
    for buffer in 0..3 {
        get([&first, &first, &second][buffer], pages(1000 * buffer..1000 * buffer + 768));
    }
    assert_eq!((first.stats().evictions, second.stats().entries), (1, 1));
}

#[test]
fn a_miss_in_a_cache_full_of_held_entries_looks_at_only_a_few() {
    let (_simulator, cache) = cache(Mock::new(), |b| b.max_entries(1000));
    let mut held = Vec::from_iter((0..1000).map(|page| get(&cache, pages(page..page + 1))));
    // Only a long search would find this one at once. Short ones go on from where the last stopped.
    held.swap_remove(500);
    let uncached = (0..1000).take_while(|_| !get(&cache, pages(2000..2001)).is_cached()).count();
    assert!((30..100).contains(&uncached), "{uncached}");
}

struct Stubborn {
    waits: AtomicUsize,
}

impl Backend for Stubborn {
    type Region = ();

    unsafe fn register(&self, _: Range<usize>, _: Access) -> io::Result<()> {
        errno(libc::ENOMEM)
    }

    fn await_releases(&self) -> bool {
        self.waits.fetch_add(1, Relaxed) < 10_000
    }

    fn max_len(&self) -> usize {
        4 * PAGE
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

#[test]
fn a_get_stops_waiting_for_memory_that_never_comes() {
    let (_simulator, cache) = cache(Stubborn { waits: 0.into() }, |b| b);
    assert!(try_get(&cache, pages(0..1), Access::READ).is_err());
    assert_eq!(cache.backend().waits.load(Relaxed), 200);
}

#[test]
fn a_get_beyond_the_backends_longest_is_refused_at_once() {
    let (_simulator, cache) = cache(Stubborn { waits: 0.into() }, |b| b);
    let error = try_get(&cache, pages(0..5), Access::READ).unwrap_err();
    assert!(matches!(error, Error::TooLong { .. }) && error.to_string().contains("at most 16384"));
    assert_eq!(cache.backend().waits.load(Relaxed), 0);
}

#[test]
fn handles_to_parts_of_dead_entries_keep_no_more_than_max_bytes() {
    let (simulator, cache) = cache(Mock::new(), |b| b.max_bytes(2 << 20));
    let mut held = Vec::new();
    for first in (0..1000).map(|round| round * 256) {
        get(&cache, pages(first..first + 256));
        held.push(get(&cache, pages(first..first + 1)));
        simulator.unmap(pages(first + 1..first + 256));
    }
    assert!(cache.stats().pinned_bytes <= (2 << 20) + held.len() * PAGE, "{}", cache.stats());
}

#[test]
fn held_windows_do_not_pile_up_in_the_cache() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let held = Vec::from_iter((0..1000).map(|page| get(&cache, pages(page..page + 1024))));
    assert!(cache.stats().entries < 20 && cache.backend().alive().len() == held.len());
}

#[test]
fn bytes_that_fit_a_limit_register_though_their_pages_do_not() {
    struct Bytes;
    impl Backend for Bytes {
        type Region = ();

        unsafe fn register(&self, range: Range<usize>, _: Access) -> io::Result<()> {
            errno(libc::EFAULT).or_else(|error| (range.len() <= 1 << 30).then_some(()).ok_or(error))
        }

        fn rejects_unmapped(&self) -> bool {
            true
        }

        fn takes_any_bytes(&self) -> bool {
            true
        }
    }
    let (_simulator, cache) = cache(Bytes, |b| b);
    assert_eq!(get(&cache, bytes(0..1 << 30)).registered_range(), bytes(0..1 << 30));
}

//! Whatever succeeds with no cache succeeds with one, at little more cost.

mod common;

use common::*;
use fastrand::Rng;
use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};
use ummunotify::{Access, Backend, Cache, Error, Handle, Policy, Simulator};

const KIB: usize = 1 << 10;

/// Bytes of the imaginary buffer, which starts 16 bytes into a page, as `malloc` would have it.
fn bytes(range: Range<usize>) -> Range<usize> {
    pages(0..0).start + 16 + range.start..pages(0..0).start + 16 + range.end
}

fn whole_pages(range: &Range<usize>) -> Range<usize> {
    range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE)
}

/// A backend that can have `budget` bytes and `slots` regions at once, with its clones.
fn limited(
    budget: usize,
    slots: usize,
    check: impl Fn(&Range<usize>, Access) -> io::Result<()> + Send + Sync + 'static,
) -> Mock {
    Mock::seeing_log(move |range, access, log| {
        check(range, access)?;
        let pinned: usize = log.alive.values().map(Range::len).sum();
        if pinned + range.len() > budget || log.alive.len() >= slots {
            errno(libc::ENOMEM)
        } else {
            Ok(())
        }
    })
}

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
fn a_remote_key_opens_only_its_own_pages() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let buffers = (0..200).map(|n| bytes(n * 5008..n * 5008 + 5000));
    for range in buffers.chain((0..20).map(|page| pages(page..page + 16))) {
        assert_eq!(
            try_get(&cache, range.clone(), Access::REMOTE_WRITE).unwrap().range,
            whole_pages(&range)
        );
    }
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
    let mock = limited(8 << 20, usize::MAX, |_, _| Ok(()));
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

/// Where a workload's gets fall.
#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    /// Whole buffers that lie side by side, as on a heap.
    Buffers,
    Stream,
    SlidingWindow,
    Anywhere,
}

/// Runs one random workload on a few caches, beside a model of the same program with no cache.
fn hold_the_rule(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let pattern = rng
        .choice([Pattern::Buffers, Pattern::Stream, Pattern::SlidingWindow, Pattern::Anywhere])
        .unwrap();
    let (budget, slots, longest) =
        (rng.usize(16..600) * PAGE, rng.usize(2..60), rng.usize(8..200) * PAGE);
    let read_only = pages(rng.usize(..400)..400).start;
    let check = move |range: &Range<usize>, access: Access| match range {
        range if range.len() > longest => errno(libc::EINVAL),
        range if range.contains(&read_only) && access.contains(Access::WRITE) => {
            errno(libc::EFAULT)
        }
        _ => Ok(()),
    };
    let mock = limited(budget, slots, check);
    let new_cache = |_| {
        let limit = if rng.bool() { usize::MAX } else { rng.usize(PAGE..2 * budget) };
        cache(mock.clone(), |b| b.max_bytes(limit).max_entries(rng.usize(1..200)))
    };
    let caches: Vec<(Simulator, Cache<Mock>)> = (0..1 + seed % 3).map(new_cache).collect();

    let (size, most_held) = (rng.usize(1..40 * PAGE), rng.choice([0, 2, 16, 64]).unwrap());
    let mut held: Vec<(usize, Handle<Mock>)> = Vec::new();
    let mut uncached_bytes = 0;
    for step in 0..400 {
        let (start, len) = match pattern {
            Pattern::Buffers => (rng.usize(..30) * (size + PAGE), size + PAGE),
            Pattern::Stream => (step % 150 * size, size),
            Pattern::SlidingWindow => (step % 150 * (size / 8 + 1), size),
            Pattern::Anywhere => (rng.usize(..400 * PAGE), 1 + rng.usize(..2 * size)),
        };
        let (range, access) =
            (bytes(start..start + len), Access::from_bits_truncate(rng.u8(1..12)));
        let needed = whole_pages(&range);
        if rng.u8(..20) == 0 {
            caches.iter().for_each(|(simulator, _)| simulator.unmap(needed.clone()));
        }
        while held.len() > most_held || !held.is_empty() && rng.u8(..3) == 0 {
            held.swap_remove(rng.usize(..held.len()));
        }
        let in_use: usize = held.iter().map(|(len, _)| len).sum();
        if check(&needed, access).is_err() || in_use + needed.len() > budget || held.len() >= slots
        {
            continue;
        }
        uncached_bytes += needed.len();
        match try_get(&caches[rng.usize(..caches.len())].1, range, access) {
            Ok(handle) => held.push((needed.len(), handle)),
            Err(error) => {
                // The one exception: a handle to part of a longer entry keeps all of that pinned.
                let kept = BTreeMap::from_iter(
                    held.iter().map(|(_, handle)| (handle.serial, handle.range.len())),
                );
                let is_excused = pattern != Pattern::Buffers
                    && kept.values().sum::<usize>() + needed.len() > budget;
                assert!(is_excused, "seed {seed}, step {step}: {error}");
            }
        }
        assert!(mock.log().bytes <= 2 * uncached_bytes, "seed {seed}, step {step}");
    }
}

#[test]
fn random_workloads_succeed_and_register_at_most_twice_the_bytes() {
    (0..600).for_each(hold_the_rule);
}

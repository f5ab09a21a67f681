//! The cache's rules, over the simulator. The VM tests cover real pins.

mod common;

use common::*;
use std::{
    panic::{catch_unwind, AssertUnwindSafe},
    sync::{mpsc, Arc, Mutex, OnceLock},
};
use ummunotify::{Access, Cache, Error, Mode, Policy, Simulator};

#[test]
fn any_request_inside_an_entry_hits() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let whole = pages(3..300);
    assert_eq!(get(&cache, whole.start + 1..whole.end - 1).range, whole);
    for range in
        [whole.clone(), whole.start..whole.start + 1, whole.end - 1..whole.end, pages(9..77)]
    {
        assert_eq!(get(&cache, range).serial, 0);
    }
    let stats = cache.stats();
    assert_eq!(
        (stats.hits, stats.misses, stats.entries, stats.pinned_bytes),
        (4, 1, 1, whole.len())
    );
}

#[test]
fn a_sliding_window_leaves_few_entries_and_then_always_hits() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let slide = || {
        (0..4000)
            .for_each(|page| assert!(get(&cache, pages(page..page + 16)).range.len() <= 2 << 20))
    };
    slide();
    let first = cache.stats();
    assert!(first.entries < 400 && first.pinned_bytes < 8000 * PAGE, "{first}");
    assert!(cache.backend().log().bytes <= 2 * 4000 * 16 * PAGE);
    slide();
    assert_eq!(cache.stats().misses, first.misses);
}

#[test]
fn entries_do_not_pile_up_when_every_merge_fails() {
    let narrow = Mock::checking(
        |range, _, _| if range.len() > 16 * PAGE { errno(libc::EFAULT) } else { Ok(()) },
    );
    let (_simulator, cache) = cache(narrow, |b| b);
    (0..100).for_each(|page| {
        assert_eq!(get(&cache, pages(page..page + 16)).range, pages(page..page + 16))
    });
    assert!(
        cache.backend().alive().iter().filter(|range| range.contains(&pages(50..51).start)).count()
            <= 9
    );
}

#[test]
fn merging_never_spreads_remote_access() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    try_get(&cache, pages(0..4), Access::REMOTE_WRITE).unwrap();
    let local = get(&cache, pages(3..8));
    assert_eq!((&local.range, local.access), (&pages(3..8), Access::READ));
}

#[test]
fn alignment_widens_and_falls_back_to_the_exact_pages() {
    let mock =
        Mock::checking(
            |range, _, _| if range.end > pages(0..600).end { errno(libc::EFAULT) } else { Ok(()) },
        );
    let (simulator, cache) = cache(mock, |b| b.alignment(2 << 20));
    assert_eq!(get(&cache, pages(5..6)).range, pages(0..512));
    assert_eq!(get(&cache, pages(520..521)).range, pages(520..521));
    assert_eq!(simulator.watches(), 2);
    for bad in [0, 2048, 3 * PAGE, 64 << 20] {
        let error = Cache::builder(Mock::new()).alignment(bad).build().unwrap_err();
        assert!(matches!(error, Error::BadSetting { name: "alignment", .. }));
    }
}

#[test]
fn eviction_takes_the_least_recently_used_idle_entry() {
    let (_simulator, cache) = cache(Mock::new(), |b| b.max_entries(3));
    let _held = get(&cache, pages(0..1));
    [1, 2, 1, 3].into_iter().for_each(|page| drop(get(&cache, pages(page..page + 1))));
    assert_eq!(cache.backend().alive(), [pages(0..1), pages(1..2), pages(3..4)]);
    assert_eq!(cache.stats().evictions, 1);
}

#[test]
fn what_does_not_fit_is_registered_uncached() {
    let (simulator, cache) = cache(Mock::new(), |b| b.max_bytes(4 * PAGE));
    get(&cache, pages(0..1));
    assert!(!get(&cache, pages(10..15)).is_cached());
    assert_eq!(cache.backend().alive(), [pages(0..1)], "nothing is evicted in vain");
    let held = get(&cache, pages(20..24));
    assert!(held.is_cached() && !get(&cache, pages(30..31)).is_cached());
    assert_eq!((cache.backend().alive(), simulator.watches()), (vec![pages(20..24)], 1));
}

#[test]
fn out_of_memory_evicts_and_retries_until_only_held_entries_are_left() {
    let two = Mock::checking(|_, _, alive| if alive < 2 { Ok(()) } else { errno(libc::ENOMEM) });
    let (simulator, cache) = cache(two, |b| b);
    let _first = get(&cache, pages(0..1));
    (1..9).for_each(|page| drop(get(&cache, pages(page..page + 1))));
    let _second = get(&cache, pages(8..9));
    let mapped = (&raw const simulator).addr();
    let error = try_get(&cache, mapped..mapped + 1, Access::READ).unwrap_err();
    assert_eq!((cache.stats().evictions, simulator.watches()), (7, 2));
    assert!(error.errno() == libc::ENOMEM && error.to_string().contains("ulimit -l"), "{error}");
}

#[test]
fn a_handle_outlives_invalidation_and_the_cache() {
    let mock = Mock::new();
    let (simulator, cache) = cache(mock.clone(), |b| b);
    let handles = [0, 2, 4].map(|page| get(&cache, pages(page..page + 1)));
    simulator.unmap(pages(0..1));
    cache.invalidate(pages(2..3)).unwrap();
    let stats = cache.stats();
    assert_eq!(
        (stats.invalidations.unmapped, stats.invalidations.requested, stats.entries),
        (1, 1, 1)
    );
    let clone = handles[0].clone();
    drop(cache);
    assert_eq!((mock.alive().len(), simulator.watches()), (3, 0));
    std::thread::spawn(|| drop(handles)).join().unwrap();
    assert_eq!(mock.alive(), [clone.range.clone()]);
    drop(clone);
    assert_eq!(mock.alive(), []);
}

#[test]
fn a_pin_that_fires_its_own_watch_is_retried_and_then_left_uncached() {
    for (fires, registrations, cached) in [(1, 2, true), (99, 3, false)] {
        let (device, left) = (Arc::new(OnceLock::<Simulator>::new()), Mutex::new(0..fires));
        let inner = device.clone();
        let mock = Mock::checking(move |range, _, _| {
            left.lock().unwrap().next().inspect(|_| inner.get().unwrap().unmap(range.clone()));
            Ok(())
        });
        let (simulator, cache) = cache(mock, |b| b);
        device.get_or_init(|| simulator.clone());
        assert_eq!(get(&cache, pages(0..1)).is_cached(), cached);
        assert_eq!(
            (cache.stats().registrations, simulator.watches()),
            (registrations, usize::from(cached))
        );
    }
}

#[test]
fn a_refused_watch_is_counted_and_never_cached() {
    let (simulator, cache) = cache(Mock::new(), |b| b);
    simulator.set_limit(0);
    assert_ne!(get(&cache, pages(0..1)).serial, get(&cache, pages(0..1)).serial);
    assert_eq!((cache.stats().refused_watches, cache.stats().pinned_bytes), (2, 0));
    assert!(matches!(cache.last_refusal(), Some(Error::LimitReached)));
}

#[test]
fn off_never_caches() {
    let (simulator, cache) = cache(Mock::new(), |b| b.policy(Policy::Off).alignment(2 << 20));
    assert_eq!(get(&cache, pages(0..1)).range, pages(0..1));
    assert_eq!((cache.backend().alive(), simulator.watches()), (vec![], 0));
    assert!(matches!(cache.mode(), Mode::Uncached(Error::Disabled(_))) && cache.fd().is_none());
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn bad_ranges_fail_even_inside_an_entry() {
    let (simulator, cache) = cache(Mock::new(), |b| b);
    let start = get(&cache, pages(0..4)).range.start;
    for range in [start..start, start + 9..start + 1, start..usize::MAX, usize::MAX - 1..usize::MAX]
    {
        assert!(matches!(try_get(&cache, range, Access::READ), Err(Error::BadRange(_))));
    }
    assert!(matches!(cache.invalidate(9..1), Err(Error::BadRange(_))));
    assert_eq!((simulator.watches(), cache.stats().entries), (1, 1));
}

#[test]
fn a_panicking_backend_leaves_nothing_behind() {
    let mock = Mock::checking(
        |range, _, _| if *range == pages(0..1) { panic!("on purpose") } else { Ok(()) },
    );
    let (simulator, cache) = cache(mock, |b| b.max_entries(1));
    assert!(catch_unwind(AssertUnwindSafe(|| get(&cache, pages(0..1)))).is_err());
    assert_eq!(simulator.watches(), 0);
    assert!(get(&cache, pages(5..6)).is_cached());
}

#[test]
fn no_get_waits_for_another_threads_backend_call() {
    let ((entered, has_entered), (leave, may_leave)) = (mpsc::channel(), mpsc::channel());
    let may_leave = Mutex::new(may_leave);
    let mock = Mock::checking(move |range, _, _| {
        if *range == pages(9..10) && entered.send(()).is_ok() {
            let _ = may_leave.lock().unwrap().recv();
        }
        Ok(())
    });
    let (simulator, cache) = cache(mock, |b| b);
    [0, 2].into_iter().for_each(|page| drop(get(&cache, pages(page..page + 1))));
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| get(&cache, pages(9..10)).serial);
        has_entered.recv().unwrap();
        simulator.unmap(pages(2..3));
        assert_eq!(get(&cache, pages(0..1)).serial, 0);
        // This must reach the entry that is being pinned, too.
        cache.flush().unwrap();
        leave.send(()).unwrap();
        drop(leave);
        assert_eq!(slow.join().unwrap(), 3);
    });
}

#[test]
fn many_entries_stay_findable_through_growth_and_removal() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let mut rng = fastrand::Rng::with_seed(1);
    let ranges: Vec<_> =
        (0..20_000).map(|i| pages(i * 64 + rng.usize(..20)..i * 64 + rng.usize(20..64))).collect();
    ranges.iter().for_each(|range| drop(get(&cache, range.clone())));
    let (gone, kept): (Vec<_>, Vec<_>) = ranges.iter().enumerate().partition(|_| rng.bool());
    gone.iter().for_each(|(_, range)| cache.invalidate((*range).clone()).unwrap());
    for (serial, range) in kept {
        let byte = rng.usize(range.clone());
        assert_eq!(get(&cache, byte..byte + 1).serial, serial);
    }
    assert!(gone.iter().all(|(_, range)| get(&cache, (*range).clone()).serial >= ranges.len()));
}

#[test]
fn an_eviction_and_an_event_take_no_call_of_their_own() {
    let (simulator, cache) = cache(Mock::new(), |builder| builder.max_entries(1));
    (0..3).for_each(|page| drop(get(&cache, pages(2 * page..2 * page + 1))));
    simulator.unmap(pages(4..5));
    assert_eq!(get(&cache, pages(4..5)).serial, 3);
    assert_eq!((simulator.calls(), simulator.watches()), (4, 1));
}

#[test]
fn a_tagged_pointer_hits() {
    let (_simulator, cache) = cache(Mock::new(), |builder| builder);
    let tagged =
        |range: std::ops::Range<usize>| range.start | (0x6b << 56)..range.end | (0x6b << 56);
    let serials = [0..4, 1..2, 1..5, 0..5].map(|span| get(&cache, tagged(pages(span))).serial);
    assert_eq!((serials, cache.stats().entries), ([0, 0, 1, 1], 1));
}

#[test]
fn addresses_that_share_a_column_keep_their_own_entries() {
    let (_simulator, cache) = cache(Mock::new(), |b| b);
    let far = |lap: usize| pages((lap << 24) + 250..(lap << 24) + 300);
    (0..3).for_each(|lap| drop(get(&cache, far(lap))));
    cache.invalidate(far(1)).unwrap();
    assert_eq!([0, 2, 1].map(|lap| get(&cache, far(lap)).serial), [0, 2, 3]);
}

#[test]
fn an_address_beyond_any_machines_is_a_bad_range_without_the_device_too() {
    let (_simulator, cache) =
        cache(Mock::checking(|_, _, _| errno(libc::EFAULT)), |b| b.policy(Policy::Off));
    let start = usize::MAX / 2;
    assert!(matches!(try_get(&cache, start..start + 1, Access::READ), Err(Error::BadRange(_))));
}

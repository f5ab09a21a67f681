//! Holds the cache and its index against plain lists.

mod common;

use common::*;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use std::{collections::BTreeSet, ops::Range};
use ummunotify::{Access, Handle};

#[derive(Clone, Debug)]
enum Step {
    Get { range: Range<usize>, access: Access, hold: bool },
    Unmap(Range<usize>),
    Invalidate(Range<usize>),
    Release(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    // Lengths of every order, from part of a page to several leaves of the page map.
    let range = || {
        (pages(0..3000), 0..23u32, any::<usize>())
            .prop_map(|(start, order, rest)| start..start + 1 + rest % (1 << order))
    };
    let access = (0..8u8).prop_map(Access::from_bits_truncate);
    let step = prop_oneof![
        8 => (range(), access, any::<bool>()).prop_map(|(range, access, hold)| Step::Get { range, access, hold }),
        1 => range().prop_map(Step::Unmap),
        1 => range().prop_map(Step::Invalidate),
        2 => any::<usize>().prop_map(Step::Release),
    ];
    prop::collection::vec(step, 0..200)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn serves(region: &Region, range: &Range<usize>, access: Access) -> bool {
    region.range.start <= range.start
        && range.end <= region.range.end
        && region.access.contains(access)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(2009), failure_persistence: None, ..Config::default() })]

    /// Every handle is kept, so the list of them is the model of the index.
    #[test]
    fn a_get_hits_exactly_when_a_live_entry_serves_it(steps in steps()) {
        let (simulator, cache) = cache(Mock::new(), |b| b.remote_keys(true));
        let mut live: Vec<Handle<Mock>> = Vec::new();
        for step in steps {
            match step {
                Step::Get { range, access, .. } => {
                    let expected = live.iter().any(|entry| serves(entry, &range, access));
                    let handle = try_get(&cache, range.clone(), access).unwrap();
                    prop_assert!(serves(&handle, &range, access) && handle.is_cached());
                    prop_assert_eq!(live.iter().any(|entry| entry.serial == handle.serial), expected);
                    if !expected {
                        // Where many overlap, some make way.
                        let is_crowded = live.iter().filter(|entry| overlap(&entry.range, &handle.range)).count() > 8;
                        live.retain(|entry| !serves(&handle, &entry.range, entry.access) && (!is_crowded || entry.is_cached()));
                        live.push(handle);
                    }
                }
                Step::Unmap(range) => {
                    simulator.unmap(range.clone());
                    live.retain(|entry| !overlap(&entry.range, &range));
                }
                Step::Invalidate(range) => {
                    cache.invalidate(range.clone()).unwrap();
                    live.retain(|entry| !overlap(&entry.range, &range));
                }
                Step::Release(_) => {
                    cache.drain().unwrap();
                    prop_assert_eq!((cache.stats().entries, simulator.watches()), (live.len(), live.len()));
                }
            }
        }
    }

    #[test]
    fn under_limits_nothing_is_stale_or_leaked(steps in steps(), entries in 1..12usize, limit in 1..2000usize, order in 12..22u32) {
        let mock = Mock::new();
        let (simulator, cache) = cache(mock.clone(), |b| b.remote_keys(order % 2 == 0).max_entries(entries).max_bytes(limit * PAGE).alignment(1 << order));
        let (mut held, mut stale, mut gets) = (Vec::new(), BTreeSet::<usize>::new(), 0);
        for step in steps {
            if let Step::Unmap(range) | Step::Invalidate(range) = &step {
                stale.extend(mock.log().alive.iter().filter(|(_, r)| overlap(r, range)).map(|(serial, _)| serial));
            }
            match step {
                Step::Get { range, access, hold } => {
                    let handle = try_get(&cache, range.clone(), access).unwrap();
                    prop_assert!(serves(&handle, &range, access) && !stale.contains(&handle.serial));
                    held.extend(hold.then_some(handle));
                    gets += 1;
                }
                Step::Unmap(range) => simulator.unmap(range),
                Step::Invalidate(range) => cache.invalidate(range).unwrap(),
                Step::Release(_) if held.is_empty() => {}
                Step::Release(which) => drop(held.swap_remove(which % held.len())),
            }
            let (stats, alive) = (cache.stats(), mock.log().alive.clone());
            let outside: BTreeSet<usize> = held.iter().filter(|h| !h.is_cached()).map(|h| h.serial).collect();
            let cached = alive.iter().filter(|(serial, _)| !outside.contains(serial));
            prop_assert!(held.iter().all(|handle| alive.contains_key(&handle.serial)));
            prop_assert!(stats.entries <= entries && cached.map(|(_, r)| r.len()).sum::<usize>() <= limit * PAGE);
            prop_assert_eq!((stats.entries + outside.len(), stats.entries), (alive.len(), simulator.watches()));
            prop_assert_eq!(stats.pinned_bytes, alive.values().map(Range::len).sum::<usize>());
            prop_assert_eq!(stats.hits + stats.misses, gets);
        }
        drop((cache, held));
        prop_assert_eq!((mock.alive().len(), simulator.watches()), (0, 0));
    }
}

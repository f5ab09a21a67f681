// SPDX-License-Identifier: GPL-2.0

//! Many regions, in the shapes that are hardest for a search.

use crate::{
    device::*,
    settings::Limits,
    span::Span,
    sys::{
        backend::{ADDRESS_SPACE_END, IS_BEING_KILLED},
        Error, Kind,
    },
    uapi,
};
use fastrand::Rng;
use std::collections::BTreeMap;

/// Invalidates `span`, and checks the counter and the events against a search of every region.
fn check(device: &Device, regions: &BTreeMap<u64, Span>, span: Span, limits: Limits) {
    let overlapping = regions.iter().filter(|(_, region)| region.overlaps(span));
    let mut expected = Vec::from_iter(overlapping.map(|(&cookie, region)| (region.first, cookie)));
    expected.sort();
    let (before, is_large) = (device.counter(), expected.len() > limits.most_marks);
    invalidate(span, Kind::Unmap);
    let gain = if is_large { limits.regions } else { expected.len() };
    assert_eq!(device.counter() - before, gain as u64);
    assert_eq!(device.info("pending"), expected.len().min(limits.most_marks) as u64);

    let mut events = device.read(expected.len() + 1).unwrap_or_default();
    events.retain(|event| event.kind == uapi::EVENT_TYPE_INVAL);
    assert!(events.iter().all(|event| (event.flags == 0) == is_large));
    let cookies = events.iter().map(|event| event.user_cookie_counter);
    let mut found = Vec::from_iter(cookies.map(|cookie| (regions[&cookie].first, cookie)));
    if is_large {
        found.sort();
    }
    assert_eq!(found, expected);
    assert!(!device.file.is_readable());
}

fn check_all(regions: impl Iterator<Item = Span>, span: Span) {
    let (device, regions) = (Device::open(defaults(), 0), BTreeMap::from_iter((0..).zip(regions)));
    regions.iter().for_each(|(&cookie, &region)| device.register(region, cookie).unwrap());
    check(&device, &regions, span, defaults());
}

#[test]
fn a_most_marks_only_so_many_regions_and_the_reader_the_rest() {
    assert_eq!(defaults().most_marks, 1024);
    for count in [1024, 1025, 3000] {
        check_all((0..count).map(|_| Span::default()), Span::default());
    }
}

#[test]
fn an_invalidation_is_exact_for_1024_long_regions_among_many_short_ones() {
    let end = Span { first: 1 << 20, last: 1 << 20 };
    let region = |first| Span { first, last: if first % 256 == 0 { end.last } else { first } };
    check_all((0..1 << 18).map(region), end);
}

#[test]
fn a_reader_that_is_killed_leaves_the_rest_of_the_scan_to_the_next() {
    let device = Device::open(defaults(), 0);
    (0..3000).for_each(|cookie| device.register(Span::default(), cookie).unwrap());
    invalidate(Span::default(), Kind::Unmap);
    IS_BEING_KILLED.set(true);
    assert_eq!(device.read(4000), Err(Error::EINTR));
    assert!(device.info("pending") < 2000);
    IS_BEING_KILLED.set(false);
    assert_eq!(device.read(4000).unwrap().len(), 3001);
}

/// Starts that differ in one high bit make the tree deep, and equal ones make it deeper.
fn awkward_address(rng: &mut Rng) -> usize {
    match rng.u8(..4) {
        0 => 1 << rng.u32(..ADDRESS_SPACE_END.ilog2()),
        1 => rng.usize(..8),
        2 => rng.usize(..1000),
        _ => rng.usize(..ADDRESS_SPACE_END),
    }
}

fn awkward_span(rng: &mut Rng) -> Span {
    let first = awkward_address(rng);
    let len = [0, rng.usize(..16), awkward_address(rng)][rng.usize(..3)];
    Span { first, last: first + len }
}

#[test]
fn every_overlap_is_found_as_regions_come_and_go() {
    for seed in 0..20 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let limits = marking(rng.usize(1..100));
        let (device, mut regions) = (Device::open(limits, 0), BTreeMap::new());
        // Half of these have paths that differ only at the end.
        let cookies = Vec::from_iter((0..200).flat_map(|n| [n + 1, UNSCRAMBLE.wrapping_mul(!n)]));
        for step in 0..5000 {
            let (cookie, span) = (*rng.choice(&cookies).unwrap(), awkward_span(&mut rng));
            if step % 8 == 0 {
                check(&device, &regions, span, limits);
            } else if regions.remove(&cookie).is_some() {
                device.unregister(cookie).unwrap();
            } else {
                device.register(span, cookie).unwrap();
                regions.insert(cookie, span);
            }
        }
    }
}

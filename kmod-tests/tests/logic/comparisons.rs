// SPDX-License-Identifier: GPL-2.0

//! What a certain region's event says of each kind of invalidation.

use crate::{
    device::*,
    sys::{
        backend,
        helpers::{Page, IS_COPY_ON_WRITE, IS_HUGETLB, PAGES},
        Kind,
    },
    uapi::{EVENT_FLAG_CHANGED as CHANGED, EVENT_FLAG_ENDED as ENDED, EVENT_FLAG_KEPT as KEPT},
};
use std::ops::Range;

/// The outcome for a region of 40 MiB, after `invalidations` and then `change` to its first page.
fn outcome(invalidations: &[Range<usize>], kind: Kind, change: Option<Page>) -> u32 {
    PAGES.take();
    let device = Device::open(defaults(), !0);
    device.request(bytes(700..10_940), 1, CERTAIN_ONCE, None).unwrap();
    invalidations.iter().for_each(|pages| invalidate(bytes(pages.clone()), kind));
    assert!(device.counter() > 0, "the counter must move first");
    change.map(|page| PAGES.with_borrow_mut(|pages| pages.insert(700, page)));
    let flags = device.read(2).unwrap()[0].flags & (KEPT | CHANGED | ENDED);
    assert_eq!(device.info("regions"), u64::from(flags == KEPT));
    flags
}

const BOTH_ENDS: [Range<usize>; 2] = [512..1024, 10_752..11_264];

#[test]
fn the_same_frames_keep_a_region() {
    assert_eq!(outcome(&BOTH_ENDS, Kind::Other, None), KEPT);
    assert_eq!(outcome(&BOTH_ENDS, Kind::Other, Some(Page::Reclaimed(700))), KEPT);
}

#[test]
fn another_frame_or_none_is_a_change() {
    for page in [Page::Mapped(1), Page::Reclaimed(1), Page::Gone] {
        assert_eq!(outcome(&BOTH_ENDS, Kind::Other, Some(page)), CHANGED | ENDED);
    }
    assert_eq!(outcome(&BOTH_ENDS, Kind::Unmap, None), CHANGED | ENDED);
}

#[test]
fn what_was_not_recorded_ends_a_region_with_neither_flag() {
    assert_eq!(outcome(&[700..701, 3000..3001, 6000..6001], Kind::Other, None), ENDED);
    assert_eq!(outcome(&[0..20_000, 700..701], Kind::Other, None), ENDED);
}

#[test]
fn a_change_of_protection_keeps_only_what_it_cannot_harm() {
    let protect = || outcome(&[0..1 << 19, 0..1 << 19], Kind::ProtectionVma, None);
    assert_eq!(protect(), KEPT);
    IS_HUGETLB.set(true);
    assert_eq!(protect(), ENDED);
    IS_HUGETLB.set(false);
    backend::COPIES_PROTECTED_PINS.set(true);
    assert_eq!(protect(), ENDED);
}

#[test]
fn a_deferred_invalidation_voids_earlier_snapshots() {
    let device = Device::open(marking(1), !0);
    let starts = [2048, 4096, 6144];
    for start in starts {
        device.request(bytes(start..start + 1024), start as u64, CERTAIN_ONCE, None).unwrap();
        invalidate(bytes(start..start + 1), Kind::Other);
    }
    invalidate(bytes(0..8192), Kind::Other);
    PAGES.with_borrow_mut(|pages| pages.extend(starts.map(|start| (start + 600, Page::Gone))));
    let events = device.read(3).unwrap();
    assert_eq!(Vec::from_iter(events.iter().map(|it| it.flags & (KEPT | ENDED))), [ENDED; 3]);
}

#[test]
fn a_page_that_may_only_have_lost_its_entry_is_not_called_changed() {
    assert_eq!(outcome(&BOTH_ENDS, Kind::Other, Some(Page::Hidden(700))), ENDED);
}

#[test]
fn a_page_that_the_next_store_would_copy_is_not_kept() {
    IS_COPY_ON_WRITE.set(true);
    assert_eq!(outcome(&BOTH_ENDS, Kind::Other, None), KEPT);
    backend::COPIES_PROTECTED_PINS.set(true);
    assert_eq!(outcome(&BOTH_ENDS, Kind::Other, None), ENDED);
}

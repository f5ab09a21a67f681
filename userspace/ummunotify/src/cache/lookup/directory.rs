//! The page map's memory, and how an address chooses its places there.
//!
//! The *directory* has a few *tiers* of places. One in the first stands for a MiB, and one in each later
//! tier for 16 times as much. An entry is in the largest places that it fills. Where it has only part of
//! a MiB, that place leads to a *leaf*, with a slot for each 4 KiB page. So an entry of any size takes at
//! most two leaves and about a hundred places.
//!
//! Where entries overlap in a leaf, more leaves hang below it. A page's slots then form a *column*,
//! with the entry that reaches furthest on top. If A covers pages 0 to 2, and B pages 2 to 4:
//!
//! ```text
//! page           0  1  2  3  4  5
//! place --> leaf A  A  B  B  B  -
//!           leaf -  -  A  -  -  -
//! ```
//!
//! A request that starts in page 2 is offered B, which serves all that A would. A place has no column:
//! a leaf takes it from an entry, and so does a newer entry. The table still knows the loser.

use super::entry::Entry;
use crate::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Acquire};

pub(super) const PAGE_SHIFT: u32 = 12;
pub(super) const SLOTS: usize = if cfg!(loom) { 2 } else { 256 };

pub(super) struct Tier {
    /// A place stands for this power of two of bytes.
    pub(super) shift: u32,
    /// It has this power of two of places, from that one on.
    pub(super) bits: u32,
    first: usize,
}

pub(super) const TIERS: [Tier; if cfg!(loom) { 1 } else { 5 }] = {
    let bits = if cfg!(loom) { [1; 5] } else { [16, 16, 14, 12, 10] };
    let mut tiers = [const { Tier { shift: PAGE_SHIFT + SLOTS.ilog2(), bits: 0, first: 0 } };
        if cfg!(loom) { 1 } else { 5 }];
    let (mut at, mut first) = (0, 0);
    while at < tiers.len() {
        tiers[at] = Tier { shift: tiers[at].shift + 4 * at as u32, bits: bits[at], first };
        (first, at) = (first + (1 << bits[at]), at + 1);
    }
    tiers
};

const PLACES: usize = TIERS[TIERS.len() - 1].first + (1 << TIERS[TIERS.len() - 1].bits);

/// Marks a place that leads to a leaf.
const LEAF: usize = 1;

#[repr(C)]
pub(super) struct Leaf<P> {
    /// Each leads to an entry, which in an empty slot is the map's `nobody`.
    pub(super) slots: [AtomicPtr<Entry<P>>; SLOTS],
    /// It is null, or leads to another of the map's leaves.
    pub(super) below: Place<P>,
    /// How many slots are not empty. Only the writer uses it.
    pub(super) used: std::sync::atomic::AtomicUsize,
}

/// It is null, or leads to an entry, or is marked and leads to a leaf.
pub(super) type Place<P> = AtomicPtr<Entry<P>>;

#[inline(always)]
pub(super) fn mark<P>(leaf: &Leaf<P>) -> *mut Entry<P> {
    std::ptr::from_ref(leaf).cast_mut().wrapping_byte_add(LEAF).cast()
}

/// The leaf that the value of a place leads to, if it leads to one.
///
/// # Safety
///
/// The map that had that place must live for `'a`.
#[inline(always)]
pub(super) unsafe fn leaf_in<'a, P>(value: *mut Entry<P>) -> Option<&'a Leaf<P>> {
    // SAFETY: A leaf lives as long as its map.
    (value.addr() & LEAF != 0).then(|| unsafe { &*value.byte_sub(LEAF).cast() })
}

/// # Safety
///
/// The map that has `slot` must live for `'a`.
#[inline(always)]
pub(super) unsafe fn entry_in<'a, P>(slot: &AtomicPtr<Entry<P>>) -> &'a Entry<P> {
    let entry = slot.load(Acquire);
    // SAFETY: A slot always leads to an entry, which outlives the map.
    unsafe {
        std::hint::assert_unchecked(!entry.is_null());
        &*entry
    }
}

/// A forked child finds it empty. Only the pages of it that are in use take memory.
#[repr(C)]
pub(super) struct Directory<P> {
    /// A hit may trust the map while the device's counter has this value.
    pub(super) fresh_at: AtomicU64,
    /// Stands in for the counter of a cache that has no device.
    pub(super) still: AtomicU64,
    pub(super) places: [Place<P>; PLACES],
}

impl<P> Directory<P> {
    /// The place for the span of `tier` with this number.
    ///
    /// The number is stretched by the golden ratio, and wraps around. So neighbours stay close, while
    /// addresses that are any power of two apart get different places.
    #[inline(always)]
    pub(super) fn place(&self, tier: &Tier, number: usize) -> &Place<P> {
        const GOLDEN_RATIO: u64 = 0x1_9e37_79b9; // times 2^32
        let step = (GOLDEN_RATIO >> tier.bits) as u32 | 1;
        let stretched = (number as u32).wrapping_mul(step) >> (u32::BITS - tier.bits);
        &self.places[tier.first + stretched as usize]
    }
}

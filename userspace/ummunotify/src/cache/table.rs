//! The hash table that a hit reads, with no lock and no write.
//!
//! A range goes in at the *level* whose granule is the smallest power of two that is at least as
//! long, so it touches one granule or two, and has a slot for each. A lookup hashes its middle
//! at each level in use. A slot also says which eighths of the granule its range touches, so that
//! a lookup seldom reads a neighbour's entry, which another thread may be writing.
//!
//! The table only proposes. A reader that races a writer can miss a range, or be offered a wrong
//! one: the entry has the last word, and a miss looks again under the lock.

use super::{
    latest::Latest,
    slab::Id,
    slots::{self, Slots},
};
use crate::sync::atomic::{AtomicU64, Ordering};
use std::{num::NonZeroU64, ops::Range};

const FIRST_SIZE: usize = if cfg!(loom) { 4 } else { 512 };

/// One less than the logarithm of the granule for this length.
#[inline]
fn level(len: usize) -> u32 {
    ((len - 1) | 0xfff).ilog2()
}

/// Whether `range` can go in. The table drops an address's two highest bits, which may hold part of
/// a pointer's tag, so they must be the same throughout.
pub(super) fn can_hold(range: &Range<usize>) -> bool {
    (range.start ^ (range.end - 1)) <= usize::MAX >> 2
}

/// The number of the eighth of a granule that `address` is in.
#[inline]
fn eighth(address: usize, level: u32) -> usize {
    (address << 2) >> level
}

/// The eighth to look `range` up by. A neighbour may share those at its ends.
#[inline]
fn middle(range: &Range<usize>, level: u32) -> usize {
    (range.start.wrapping_add(range.end).wrapping_sub(1) << 1) >> level
}

/// The set bits of `levels`, lowest first.
#[inline]
fn each_level(mut levels: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let lowest = (levels != 0).then(|| levels.trailing_zeros())?;
        levels &= levels - 1;
        Some(lowest)
    })
}

fn slots_of(range: &Range<usize>, id: Id) -> impl Iterator<Item = u64> {
    let level = level(range.len());
    let (first, last) = (eighth(range.start, level), eighth(range.end - 1, level));
    (first / 8..last / 8 + 1).map(move |granule| {
        let (from, to) = (first.max(granule * 8) % 8, last.min(granule * 8 + 7) % 8);
        slots::slot(granule, id, (0xff >> (7 - to)) & (0xff << from))
    })
}

pub(super) struct Table {
    /// Bit `n` is set while level `n` holds a range.
    levels: AtomicU64,
    slots: Latest<Slots>,
}

/// What only the one writer knows.
pub(super) struct Writer {
    slots: usize,
    ranges: [u32; 64],
}

impl Table {
    pub(super) fn new() -> (Self, Writer) {
        let table = Self { levels: AtomicU64::new(0), slots: Latest::new(Slots::new(FIRST_SIZE)) };
        (table, Writer { slots: 0, ranges: [0; 64] })
    }

    #[inline]
    fn levels(&self) -> u64 {
        self.levels.load(Ordering::Relaxed)
    }

    /// The first of what [`Self::search`] would offer at the likeliest level: nearly always right.
    #[inline(always)]
    pub(super) fn guess(&self, range: &Range<usize>) -> Option<Id> {
        let lowest = level(range.end - range.start);
        let above = NonZeroU64::new(self.levels() >> lowest)?.trailing_zeros();
        self.probe(middle(range, lowest) >> above, Some)
    }

    /// Offers `accept` each range that may contain `range`, until it takes one.
    pub(super) fn search<R>(
        &self,
        range: &Range<usize>,
        accept: impl Fn(Id) -> Option<R>,
    ) -> Option<R> {
        let levels = self.levels() & (!0 << level(range.len()));
        each_level(levels).find_map(|level| self.probe(middle(range, level), &accept))
    }

    #[inline(always)]
    fn probe<R>(&self, eighth: usize, accept: impl Fn(Id) -> Option<R>) -> Option<R> {
        self.slots.get().probe(eighth / 8, 1 << (eighth % 8), accept)
    }

    /// Shows `visit` every range that may overlap `range`, some of them twice. That takes about
    /// a probe for each page at worst: if it would take more than `budget`, it returns false.
    pub(super) fn visit_near(
        &self,
        range: &Range<usize>,
        budget: usize,
        mut visit: impl FnMut(Id),
    ) -> bool {
        let granules =
            |level: u32| eighth(range.start, level) / 8..eighth(range.end - 1, level) / 8 + 1;
        if !can_hold(range)
            || each_level(self.levels()).map(|level| granules(level).len()).sum::<usize>() > budget
        {
            return false;
        }
        for granule in each_level(self.levels()).flat_map(granules) {
            self.slots.get().probe(granule, 0, |id| {
                visit(id);
                None::<()>
            });
        }
        true
    }

    pub(super) fn insert(&self, writer: &mut Writer, range: &Range<usize>, id: Id) {
        for slot in slots_of(range, id) {
            writer.slots += 1;
            if writer.slots * 2 > self.slots.get().len() {
                self.grow();
            }
            self.slots.get().insert(slot);
        }
        let level = level(range.len());
        writer.ranges[level as usize] += 1;
        self.set_levels(self.levels() | (1 << level));
    }

    pub(super) fn remove(&self, writer: &mut Writer, range: &Range<usize>, id: Id) {
        for slot in slots_of(range, id) {
            writer.slots -= 1;
            self.slots.get().remove(slot);
        }
        let level = level(range.len());
        writer.ranges[level as usize] -= 1;
        if writer.ranges[level as usize] == 0 {
            self.set_levels(self.levels() & !(1 << level));
        }
    }

    /// Every hit reads this line, so it is written only for a change.
    fn set_levels(&self, levels: u64) {
        if levels != self.levels() {
            self.levels.store(levels, Ordering::Relaxed);
        }
    }

    #[cold]
    fn grow(&self) {
        let old = self.slots.get();
        self.slots.set(old.doubled());
        old.discard();
    }
}

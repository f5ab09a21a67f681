//! The hash table that a hit reads, with no lock and no write.
//!
//! A range goes in at the *level* whose granule is the smallest power of two that is at least as
//! long, so it touches one granule or two, and has a slot for each. A lookup hashes its address
//! at each level in use. A slot also says which eighths of the granule its range touches, so that
//! a lookup seldom reads a neighbour's entry, which another thread may be writing.
//!
//! The table only proposes. A reader that races a writer can miss a range, or be offered a wrong
//! one: the entry has the last word, and a miss looks again under the lock.

use super::slab::Id;
use crate::{
    memory,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering},
};
use std::{ops::Range, sync::OnceLock};

// A slot is | hash | id | eighths |, or 0 if it is empty.
const ID_SHIFT: u32 = 8;
const HASH: u64 = !0 << (ID_SHIFT + Id::BITS);

const GENERATIONS: usize = 32;
const FIRST_SIZE: usize = if cfg!(loom) { 4 } else { 512 };

/// The logarithm of an eighth of the granule for this length.
#[inline]
pub(super) fn level(len: usize) -> u32 {
    ((len - 1) | 0xfff).ilog2() - 2
}

/// The most that a range at `level` can span, less one.
pub(super) fn reach(level: u32) -> usize {
    usize::MAX >> (usize::BITS - 3 - level)
}

/// The set bits of `levels`, lowest first.
#[inline]
pub(super) fn each_level(mut levels: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let lowest = (levels != 0).then(|| levels.trailing_zeros())?;
        levels &= levels - 1;
        Some(lowest)
    })
}

#[inline]
fn hash(granule: usize) -> u64 {
    (granule as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) & HASH
}

/// Where probing starts for a slot or a hash.
#[inline]
fn home(slot: u64, size: usize) -> usize {
    ((u128::from(slot & HASH) * size as u128) >> 64) as usize
}

fn slots_of(range: &Range<usize>, id: Id) -> impl Iterator<Item = u64> {
    let level = level(range.len());
    let (first, last) = (range.start >> level, (range.end - 1) >> level);
    (first / 8..last / 8 + 1).map(move |granule| {
        let (from, to) = (first.max(granule * 8) % 8, last.min(granule * 8 + 7) % 8);
        hash(granule) | (id.to_bits() << ID_SHIFT) | ((2 << to) - (1 << from))
    })
}

pub(super) struct Table {
    /// Bit `n` is set while level `n` holds a range.
    levels: AtomicU64,
    current: AtomicUsize,
    /// A reader may still be in an old array, so those stay, without their pages.
    generations: [OnceLock<Box<[AtomicU64]>>; GENERATIONS],
}

/// What only the one writer knows.
pub(super) struct Writer {
    slots: usize,
    ranges: [u32; 64],
}

impl Table {
    pub(super) fn new() -> (Self, Writer) {
        let generations = std::array::from_fn(|_| OnceLock::new());
        let table = Self { levels: AtomicU64::new(0), current: AtomicUsize::new(0), generations };
        (table, Writer { slots: 0, ranges: [0; 64] })
    }

    #[inline]
    fn array(&self) -> &[AtomicU64] {
        let current = self.current.load(Ordering::Acquire) % GENERATIONS;
        self.generations[current].get().map_or(&[], |array| array)
    }

    pub(super) fn levels(&self) -> u64 {
        self.levels.load(Ordering::Relaxed)
    }

    /// Offers `accept` each range that may contain `range`, until it takes one.
    #[inline(always)]
    pub(super) fn find<R>(
        &self,
        range: &Range<usize>,
        accept: impl Fn(Id) -> Option<R>,
    ) -> Option<R> {
        let array = self.array();
        for level in each_level(self.levels() & (!0 << level(range.end - range.start))) {
            let eighth = range.start >> level;
            let (hash, bit) = (hash(eighth / 8), 1 << (eighth % 8));
            let mut index = home(hash, array.len());
            loop {
                let slot = array.get(index)?.load(Ordering::Relaxed);
                if slot & (HASH | bit) == hash | bit {
                    if let Some(found) = accept(Id::from_bits(slot >> ID_SHIFT)) {
                        return Some(found);
                    }
                } else if slot == 0 {
                    break;
                }
                index = (index + 1) & (array.len() - 1);
            }
        }
        None
    }

    pub(super) fn insert(&self, writer: &mut Writer, range: &Range<usize>, id: Id) {
        for slot in slots_of(range, id) {
            writer.slots += 1;
            if writer.slots * 2 > self.array().len() {
                self.grow();
            }
            place(self.array(), slot);
        }
        let level = level(range.len());
        writer.ranges[level as usize] += 1;
        self.set_levels(self.levels() | (1 << level));
    }

    pub(super) fn remove(&self, writer: &mut Writer, range: &Range<usize>, id: Id) {
        for slot in slots_of(range, id) {
            writer.slots -= 1;
            displace(self.array(), slot);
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
        let (old, next) = (self.array(), self.current.load(Ordering::Relaxed) + 1);
        let size = (old.len() * 2).max(FIRST_SIZE);
        let new =
            self.generations[next].get_or_init(|| (0..size).map(|_| AtomicU64::new(0)).collect());
        let slots = old.iter().map(|slot| slot.load(Ordering::Relaxed));
        slots.filter(|&slot| slot != 0).for_each(|slot| place(new, slot));
        self.current.store(next, Ordering::Release);
        memory::discard(old);
    }
}

fn place(array: &[AtomicU64], slot: u64) {
    let mut index = home(slot, array.len());
    while array[index].load(Ordering::Relaxed) != 0 {
        index = (index + 1) & (array.len() - 1);
    }
    array[index].store(slot, Ordering::Relaxed);
}

/// Removes `slot`, and pulls later ones back over the gap, so that no tombstone is needed.
fn displace(array: &[AtomicU64], slot: u64) {
    let mask = array.len() - 1;
    let mut gap = home(slot, array.len());
    while array[gap].load(Ordering::Relaxed) != slot {
        gap = (gap + 1) & mask;
    }
    let mut index = gap;
    loop {
        index = (index + 1) & mask;
        let later = array[index].load(Ordering::Relaxed);
        if later == 0 {
            return array[gap].store(0, Ordering::Relaxed);
        }
        let behind = |from: usize| index.wrapping_sub(from) & mask;
        if behind(home(later, array.len())) >= behind(gap) {
            array[gap].store(later, Ordering::Relaxed);
            gap = index;
        }
    }
}

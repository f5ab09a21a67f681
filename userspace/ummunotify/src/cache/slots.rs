//! The table's array: open addressing, with one writer and any number of readers.

use super::slab::Id;
use crate::{
    memory,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

// A slot is | hash | id | eighths |, or 0 if it is empty.
const ID_SHIFT: u32 = 8;
const HASH: u64 = !0 << (ID_SHIFT + Id::BITS);

#[inline]
fn hash(granule: usize) -> u64 {
    (granule as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) & HASH
}

/// The slot which says that `id` touches these eighths of `granule`.
pub(super) fn slot(granule: usize, id: Id, eighths: u8) -> u64 {
    hash(granule) | (id.to_bits() << ID_SHIFT) | u64::from(eighths)
}

/// Its length is a power of two, and the writer keeps it at most half full.
pub(super) struct Slots {
    array: Box<[AtomicU64]>,
    /// Turns a hash into an index.
    shift: u32,
}

impl Slots {
    pub(super) fn new(len: usize) -> Self {
        Self { array: (0..len).map(|_| AtomicU64::new(0)).collect(), shift: 64 - len.ilog2() }
    }

    pub(super) fn len(&self) -> usize {
        self.array.len()
    }

    #[inline]
    fn home(&self, slot: u64) -> usize {
        ((slot & HASH) >> self.shift) as usize
    }

    #[inline]
    fn next(&self, index: usize) -> usize {
        (index + 1) & (self.array.len() - 1)
    }

    /// Offers `accept` each id that may touch all these eighths of `granule`, until it takes one.
    #[inline(always)]
    pub(super) fn probe<R>(
        &self,
        granule: usize,
        eighths: u64,
        mut accept: impl FnMut(Id) -> Option<R>,
    ) -> Option<R> {
        let hash = hash(granule);
        let mut index = self.home(hash);
        loop {
            let slot = self.array.get(index)?.load(Relaxed);
            if slot & (HASH | eighths) == hash | eighths && (eighths != 0 || slot != 0) {
                if let Some(found) = accept(Id::from_bits(slot >> ID_SHIFT)) {
                    return Some(found);
                }
            } else if slot == 0 {
                return None;
            }
            index = self.next(index);
        }
    }

    /// The first index from `slot`'s home that holds `wanted`.
    fn seek(&self, slot: u64, wanted: u64) -> usize {
        let mut index = self.home(slot);
        while self.array[index].load(Relaxed) != wanted {
            index = self.next(index);
        }
        index
    }

    pub(super) fn insert(&self, slot: u64) {
        self.array[self.seek(slot, 0)].store(slot, Relaxed);
    }

    /// Removes `slot`, and pulls later ones back over the gap, so that no tombstone is needed.
    pub(super) fn remove(&self, slot: u64) {
        let mut gap = self.seek(slot, slot);
        let mut index = gap;
        loop {
            index = self.next(index);
            let later = self.array[index].load(Relaxed);
            if later == 0 {
                return self.array[gap].store(0, Relaxed);
            }
            let behind = |from: usize| index.wrapping_sub(from) & (self.array.len() - 1);
            if behind(self.home(later)) >= behind(gap) {
                self.array[gap].store(later, Relaxed);
                gap = index;
            }
        }
    }

    pub(super) fn doubled(&self) -> Self {
        let new = Self::new(2 * self.len());
        let slots = self.array.iter().map(|slot| slot.load(Relaxed));
        slots.filter(|&slot| slot != 0).for_each(|slot| new.insert(slot));
        new
    }

    /// Frees the pages of an array that has been replaced. A late reader finds nothing in it.
    pub(super) fn discard(&self) {
        memory::discard(&self.array);
    }
}

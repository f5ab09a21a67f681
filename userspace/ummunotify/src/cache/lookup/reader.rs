//! The side of the page map that needs no lock.
//!
//! The map only proposes. A reader can miss an entry, or be offered a wrong one: the entry has the last
//! word, and a miss looks again under the lock.

use super::{
    directory::{entry_in, leaf_in, Directory, PAGE_SHIFT, SLOTS, TIERS},
    entry::{Entry, Payload, Reference},
};
use crate::sync::atomic::{AtomicU64, Ordering::*};
use std::{ops::Range, ptr::NonNull};

pub(crate) struct Reader<P> {
    pub(super) directory: NonNull<Directory<P>>,
    pub(super) counter: NonNull<AtomicU64>,
}

// SAFETY: Both pointers are in effect shared references to atomics, which lead to entries.
unsafe impl<P: Payload> Send for Reader<P> {}
// SAFETY: As above.
unsafe impl<P: Payload> Sync for Reader<P> {}

impl<P: Payload> Reader<P> {
    #[inline(always)]
    fn directory(&self) -> &Directory<P> {
        // SAFETY: The map outlives us, as the caller of `PageMap::reader` has promised.
        unsafe { self.directory.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn counter(&self) -> u64 {
        // SAFETY: As above. Only a relaxed load is sure to work on a read-only page. A change that
        // happened before this call has moved the counter before it, so that is enough.
        unsafe { self.counter.as_ref() }.load(Relaxed)
    }

    /// What the place of `address` holds, in the tier with this index.
    #[inline(always)]
    fn read(&self, tier: usize, address: usize) -> *mut Entry<P> {
        self.directory().place(&TIERS[tier], address >> TIERS[tier].shift).load(Acquire)
    }

    /// The likeliest entry for a request that starts at `address`.
    #[inline(always)]
    fn propose(&self, address: usize) -> Option<&Entry<P>> {
        let top = self.read(0, address);
        // SAFETY: The map outlives us, and a place that is not marked is null or leads to an entry.
        unsafe {
            match leaf_in(top) {
                Some(leaf) => Some(entry_in(&leaf.slots[(address >> PAGE_SHIFT) % SLOTS])),
                None => out_of_line(top.as_ref()),
            }
        }
    }

    /// The way to nearly all hits. `range` must not be empty.
    #[inline(always)]
    pub(crate) fn hit(&self, range: &Range<usize>, access: u32) -> Option<Reference<P>> {
        if !self.is_fresh() {
            return None;
        }
        match self.propose(range.start) {
            Some(entry) => entry.acquire(range, access),
            None => self.wide_hit(range.start, range.end, access),
        }
    }

    /// The same, with no atomic update.
    ///
    /// # Safety
    ///
    /// No other thread may use the entries, except as an evictor does.
    #[inline(always)]
    pub(crate) unsafe fn hit_alone(
        &self,
        range: &Range<usize>,
        access: u32,
    ) -> Option<Reference<P>> {
        // SAFETY: Our caller promises that. While the map is fresh, what it has is live or `nobody`.
        unsafe {
            match self.propose(range.start) {
                Some(entry) => entry.acquire_alone(range, access, || self.is_fresh()),
                None => self.wide_hit_alone(range.start, range.end, access),
            }
        }
    }

    /// The entry of the wider tiers that seems to serve a request.
    #[inline(always)]
    fn propose_widely(&self, range: &Range<usize>, access: u32) -> Option<&Entry<P>> {
        for tier in 1..TIERS.len() {
            // SAFETY: As in `propose`. These tiers have no leaves.
            let entry = unsafe { self.read(tier, range.start).as_ref() };
            if entry.is_some_and(|entry| entry.serves(range, access)) {
                return entry;
            }
        }
        None
    }

    #[cold]
    #[inline(never)]
    fn wide_hit(&self, start: usize, end: usize, access: u32) -> Option<Reference<P>> {
        self.propose_widely(&(start..end), access)?.acquire(&(start..end), access)
    }

    /// # Safety
    ///
    /// As for [`Self::hit_alone`].
    #[cold]
    #[inline(never)]
    unsafe fn wide_hit_alone(&self, start: usize, end: usize, access: u32) -> Option<Reference<P>> {
        let entry = self.propose_widely(&(start..end), access)?;
        // SAFETY: As in `hit_alone`.
        unsafe { entry.acquire_alone(&(start..end), access, || self.is_fresh()) }
    }

    /// Tries every entry that the map has for the start of `range`, and that is `fit`. The caller must
    /// have drained the device's events.
    #[inline]
    pub(crate) fn find(
        &self,
        range: &Range<usize>,
        access: u32,
        fit: impl Fn(&Entry<P>) -> bool,
    ) -> Option<Reference<P>> {
        let take = |entry: &Entry<P>| {
            let seems_fit = entry.serves(range, access) && fit(entry);
            seems_fit.then(|| entry.acquire(range, access).filter(|entry| fit(entry))).flatten()
        };
        let mut next = self.read(0, range.start);
        // SAFETY: As in `propose`.
        unsafe {
            while let Some(leaf) = leaf_in(next) {
                match take(entry_in(&leaf.slots[(range.start >> PAGE_SHIFT) % SLOTS])) {
                    None => next = leaf.below.load(Acquire),
                    found => return found,
                }
            }
            let wider = (1..TIERS.len()).map(|tier| self.read(tier, range.start));
            [next].into_iter().chain(wider).find_map(|entry| take(entry.as_ref()?))
        }
    }

    /// Whether the entries of all events so far have left the map.
    #[inline(always)]
    fn is_fresh(&self) -> bool {
        self.counter() == self.directory().fresh_at.load(Acquire)
    }

    /// The entries of all events up to `counter` must have left the map.
    pub(crate) fn set_fresh_at(&self, counter: u64) {
        self.directory().fresh_at.store(counter, Release);
    }
}

/// Makes the compiler put the jump on this branch, which is the shorter one.
#[cold]
#[inline]
fn out_of_line<T>(value: T) -> T {
    value
}

impl<P> Clone for Reader<P> {
    fn clone(&self) -> Self {
        Self { directory: self.directory, counter: self.counter }
    }
}

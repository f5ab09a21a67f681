//! Finds the entries that cover an address, with one writer and any number of readers.
//!
//! It is a page table of two levels. The *directory* has a place for each MiB of addresses, which
//! leads to a *leaf* with a slot for each 4 KiB page. An entry is in the slot of every page that it
//! covers, so a lookup is two loads, whatever the sizes of the entries.
//!
//! Where entries overlap, more leaves hang below the first. A page's slots then form a *column*,
//! with the entry that reaches furthest on top. If A covers pages 0 to 2, and B pages 2 to 4:
//!
//! ```text
//! page               0  1  2  3  4  5
//! directory --> leaf A  A  B  B  B  -
//!               leaf -  -  A  -  -  -
//! ```
//!
//! A request that starts in page 2 is offered B, which serves all that A would. Addresses that are
//! 64 GiB apart share a column in the same way.
//!
//! The map only proposes. A reader that races the writer can miss an entry, or be offered a wrong
//! one: the entry has the last word, and a miss looks again under the lock. Empty leaves are reused,
//! and never freed while the map lives.

use super::entry::{Entry, Id, Payload, Reference};
use crate::{
    memory::WipedOnFork,
    sync::{
        atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
        Unshared,
    },
    Result,
};
use std::{
    ops::Range,
    ptr::{self, NonNull},
    sync::Arc,
};

const PAGE_SHIFT: u32 = 12;
const SLOTS: usize = if cfg!(loom) { 2 } else { 256 };
const PLACES: usize = if cfg!(loom) { 2 } else { 65_536 };

const SLOT_BYTES: usize = size_of::<AtomicPtr<()>>();
const ANY_SLOT: usize = (SLOTS - 1) * SLOT_BYTES;

/// A link is null, or leads to one of the map's leaves.
type Link<P> = AtomicPtr<Leaf<P>>;

#[repr(C)]
struct Leaf<P> {
    /// Each leads to an entry, which in an empty slot is the map's `nobody`.
    slots: [AtomicPtr<Entry<P>>; SLOTS],
    below: Link<P>,
    /// How many slots are not empty. Only the writer uses it.
    used: std::sync::atomic::AtomicUsize,
}

/// A forked child finds it empty. Only the pages of it that are in use take memory.
#[repr(C)]
struct Directory<P> {
    /// A hit may trust the map while the device's counter has this value.
    fresh_at: AtomicU64,
    /// Stands in for the counter of a cache that has no device.
    still: AtomicU64,
    places: [Link<P>; PLACES],
    /// For each place, which bits of a slot's offset a hit uses: [`ANY_SLOT`] or none. It uses none
    /// where there is no leaf, and where one entry has all of it, so long entries take few cache lines.
    masks: [AtomicUsize; PLACES],
}

/// # Safety
///
/// The map that has `link` must live for `'a`.
#[inline(always)]
unsafe fn follow<'a, P>(link: &Link<P>) -> Option<&'a Leaf<P>> {
    // SAFETY: A leaf lives as long as its map.
    unsafe { link.load(Acquire).as_ref() }
}

/// # Safety
///
/// The map that has `slot` must live for `'a`.
#[inline(always)]
unsafe fn entry_in<'a, P>(slot: &AtomicPtr<Entry<P>>) -> &'a Entry<P> {
    let entry = slot.load(Acquire);
    // SAFETY: A slot always leads to an entry, which outlives the map.
    unsafe {
        std::hint::assert_unchecked(!entry.is_null());
        &*entry
    }
}

/// The slot of `leaf` that a hit at `address` looks in, given that place's mask.
#[inline(always)]
fn slot_in<P>(leaf: *const Leaf<P>, address: usize, mask: usize) -> *const AtomicPtr<Entry<P>> {
    leaf.wrapping_byte_add((address >> (PAGE_SHIFT - SLOT_BYTES.ilog2())) & mask).cast()
}

/// The side that needs no lock.
pub(crate) struct Reader<P> {
    directory: NonNull<Directory<P>>,
    counter: NonNull<AtomicU64>,
}

// SAFETY: Both pointers are in effect shared references to atomics, which lead to entries.
unsafe impl<P: Payload> Send for Reader<P> {}
// SAFETY: As above.
unsafe impl<P: Payload> Sync for Reader<P> {}

impl<P: Payload> Reader<P> {
    #[inline(always)]
    fn directory(&self) -> &Directory<P> {
        // SAFETY: The map outlives us, as the caller of `reader` has promised.
        unsafe { self.directory.as_ref() }
    }

    #[inline(always)]
    fn counter(&self) -> u64 {
        // SAFETY: As above. Only a relaxed load is sure to work on a read-only page. A change that
        // happened before this call has moved the counter before it, so that is enough.
        unsafe { self.counter.as_ref() }.load(Relaxed)
    }

    /// Where the top of the column of `address` is: the link to its leaf, and that place's mask.
    #[inline(always)]
    fn place(&self, address: usize) -> (&Link<P>, &AtomicUsize) {
        let place = (address >> PAGE_SHIFT) / SLOTS % PLACES;
        (&self.directory().places[place], &self.directory().masks[place])
    }

    /// All the entries in the column of `address`.
    #[inline(always)]
    fn column(&self, address: usize) -> impl Iterator<Item = &Entry<P>> {
        let (page, (mut link, _)) = (address >> PAGE_SHIFT, self.place(address));
        // SAFETY: The map outlives us.
        std::iter::from_fn(move || unsafe {
            let leaf = follow(link)?;
            link = &leaf.below;
            Some(entry_in(&leaf.slots[page % SLOTS]))
        })
    }

    /// The way to nearly all hits. `range` must not be empty.
    #[inline(always)]
    pub(crate) fn hit(&self, range: &Range<usize>, access: u32) -> Option<Reference<P>> {
        if !self.is_fresh_at(self.counter()) {
            return None;
        }
        let (link, mask) = self.place(range.start);
        // SAFETY: The map outlives us. A leaf starts with its slots, and any mask keeps within those.
        unsafe { entry_in(&*slot_in(follow(link)?, range.start, mask.load(Relaxed))) }
            .acquire(range, access)
    }

    /// The same, with no atomic update.
    ///
    /// # Safety
    ///
    /// No other thread may change the map, or use the counts of its entries.
    #[inline(always)]
    pub(crate) unsafe fn hit_alone(
        &self,
        range: &Range<usize>,
        access: u32,
    ) -> Option<Reference<P>> {
        let (link, mask) = self.place(range.start);
        // SAFETY: Our caller promises that. So the mask goes with the link, and the slot is null
        // where there is no leaf. What is in a slot now is live, or is `nobody`.
        unsafe {
            if self.counter() != self.directory().fresh_at.peek() {
                return None;
            }
            entry_in(slot_in(link.peek(), range.start, mask.peek()).as_ref()?)
                .acquire_alone(range, access)
        }
    }

    /// The way to all hits. The caller must have drained the device's events.
    #[inline]
    pub(crate) fn find(&self, range: &Range<usize>, access: u32) -> Option<Reference<P>> {
        let mut fitting = self.column(range.start).filter(|entry| entry.serves(range, access));
        fitting.find_map(|entry| entry.acquire(range, access))
    }

    /// Whether the entries of all events up to `counter` have left the map.
    #[inline(always)]
    pub(crate) fn is_fresh_at(&self, counter: u64) -> bool {
        counter == self.directory().fresh_at.load(Acquire)
    }

    /// The entries of all events up to `counter` must have left the map.
    pub(crate) fn set_fresh_at(&self, counter: u64) {
        self.directory().fresh_at.store(counter, Release);
    }
}

impl<P> Clone for Reader<P> {
    fn clone(&self) -> Self {
        Self { directory: self.directory, counter: self.counter }
    }
}

/// The side that changes the map, and owns it.
///
/// # Invariants
///
/// Links lead only to `leaves`, and slots only to entries that outlive the map. A column has no
/// empty slot above one that is in use. Between calls, a place with no leaf has the mask 0.
pub(crate) struct PageMap<P> {
    directory: WipedOnFork<Directory<P>>,
    /// It is never live, and serves no request.
    nobody: Arc<Entry<P>>,
    leaves: Vec<Arc<Leaf<P>>>,
    /// The leaves that no link leads to. They are empty.
    spare: std::cell::RefCell<Vec<NonNull<Leaf<P>>>>,
}

// SAFETY: `spare` points only into `leaves`.
unsafe impl<P: Payload> Send for PageMap<P> {}

/// Calls `visit` with each place in the directory that `range` touches, and its slots there.
#[inline(always)]
fn each_run(range: &Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
    let mut page = range.start >> PAGE_SHIFT;
    // A range of 64 GiB is in every column already.
    let mut left = (range.len() >> PAGE_SHIFT).min(SLOTS * PLACES);
    while left > 0 {
        let (first, count) = (page % SLOTS, left.min(SLOTS - page % SLOTS));
        visit(page / SLOTS % PLACES, first..first + count);
        (page, left) = (page + count, left - count);
    }
}

impl<P: Payload> PageMap<P> {
    pub(crate) fn new() -> Result<Self> {
        let empty = || Directory {
            fresh_at: AtomicU64::new(0),
            still: AtomicU64::new(0),
            places: std::array::from_fn(|_| Link::new(ptr::null_mut())),
            masks: std::array::from_fn(|_| AtomicUsize::new(0)),
        };
        // SAFETY: It holds only atomics, which `empty` leaves all zero.
        let directory = unsafe { WipedOnFork::new(empty) }?;
        let (nobody, leaves, spare) =
            (Arc::new(Entry::new(Id::MAX)), Vec::new(), Default::default());
        Ok(Self { directory, nobody, leaves, spare })
    }

    /// # Safety
    ///
    /// The map and `counter` must outlive the reader, and its clones.
    pub(crate) unsafe fn reader(&self, counter: Option<&AtomicU64>) -> Reader<P> {
        let counter = counter.unwrap_or(&self.directory.still).into();
        Reader { directory: NonNull::from(&*self.directory), counter }
    }

    #[inline(always)]
    fn nobody(&self) -> *mut Entry<P> {
        Arc::as_ptr(&self.nobody).cast_mut()
    }

    #[inline(always)]
    fn follow(&self, link: &Link<P>) -> Option<&Leaf<P>> {
        // SAFETY: The link is ours.
        unsafe { follow(link) }
    }

    /// Shows `visit` each entry in the columns of the page-aligned `range`, many of them twice.
    #[inline]
    pub(crate) fn visit(&self, range: &Range<usize>, mut visit: impl FnMut(&Entry<P>)) {
        each_run(range, |place, slots| {
            let mut link = &self.directory.places[place];
            while let Some(leaf) =
                self.follow(link).filter(|leaf| !leaf.holds_only(&slots, self.nobody()))
            {
                let mut last = self.nobody();
                for slot in slots.clone() {
                    let here = leaf.slots[slot].load(Relaxed);
                    if here != last && here != self.nobody() {
                        // SAFETY: The slot is ours.
                        visit(unsafe { entry_in(&leaf.slots[slot]) });
                        last = here;
                    }
                }
                link = &leaf.below;
            }
        });
    }

    /// The leaf that `link` leads to, which may be a new one.
    #[inline]
    fn leaf_at(&mut self, link: &Link<P>) -> NonNull<Leaf<P>> {
        NonNull::new(link.load(Relaxed)).unwrap_or_else(|| {
            let leaf = self.spare.get_mut().pop().unwrap_or_else(|| self.new_leaf());
            link.store(leaf.as_ptr(), Release);
            leaf
        })
    }

    #[cold]
    fn new_leaf(&mut self) -> NonNull<Leaf<P>> {
        let slots = std::array::from_fn(|_| AtomicPtr::new(self.nobody()));
        let leaf = Arc::new(Leaf { slots, below: Link::new(ptr::null_mut()), used: 0.into() });
        self.leaves.push(leaf.clone());
        NonNull::from(&*leaf)
    }

    /// Adds an entry, whose range is page-aligned.
    ///
    /// # Safety
    ///
    /// The entry must outlive the map.
    #[inline]
    pub(crate) unsafe fn insert(&mut self, entry: &Entry<P>) {
        let (directory, nobody) = (NonNull::from(&*self.directory), self.nobody());
        each_run(&entry.range(), |place, slots| {
            // SAFETY: The directory and the leaves stay where they are, and hold only atomics.
            let Directory { places, masks, .. } = unsafe { directory.as_ref() };
            // SAFETY: As above.
            let leaf = unsafe { self.leaf_at(&places[place]).as_ref() };
            let is_whole = slots.len() == SLOTS && leaf.used.load(Relaxed) == 0;
            masks[place].store(if is_whole { 0 } else { ANY_SLOT }, Relaxed);
            if leaf.holds_only(&slots, nobody) {
                leaf.add_used(slots.len() as isize);
                leaf.slots[slots].iter().for_each(|slot| put(slot, entry));
            } else {
                slots.for_each(|slot| self.push(leaf, slot, entry));
            }
        });
    }

    /// Puts `entry` in its place in a column, and moves those that end sooner down.
    #[inline(never)]
    fn push(&mut self, mut leaf: &Leaf<P>, slot: usize, entry: &Entry<P>) {
        let mut carried = ptr::from_ref(entry);
        loop {
            let here = leaf.slots[slot].load(Relaxed);
            // SAFETY: Both are entries that outlive the map.
            if unsafe { (*carried).range().end >= (*here).range().end } {
                put(&leaf.slots[slot], std::mem::replace(&mut carried, here));
            }
            if here == self.nobody() {
                return leaf.add_used(1);
            }
            // SAFETY: A leaf stays where it is, and holds only atomics.
            leaf = unsafe { self.leaf_at(&leaf.below).as_ref() };
        }
    }

    /// Takes out an entry that is in the map.
    #[inline]
    pub(crate) fn remove(&mut self, entry: &Entry<P>) {
        let nobody = self.nobody();
        each_run(&entry.range(), |place, slots| {
            let mut link = &self.directory.places[place];
            let Some(top) = self.follow(link) else { return };
            if self.follow(&top.below).is_none() {
                top.add_used(-(slots.len() as isize));
                top.slots[slots].iter().for_each(|slot| put(slot, nobody));
            } else {
                slots.for_each(|slot| self.pull(top, slot, entry));
            }
            // One entry was in each column, so only the lowest leaf can have become empty.
            while let Some(leaf) = self.follow(link) {
                if leaf.used.load(Relaxed) == 0 {
                    link.store(ptr::null_mut(), Relaxed);
                    self.spare.borrow_mut().push(leaf.into());
                }
                link = &leaf.below;
            }
            if top.used.load(Relaxed) == 0 {
                self.directory.masks[place].store(0, Relaxed);
            }
        });
    }

    /// Takes `entry` out of a column, and moves those below it up.
    #[inline(never)]
    fn pull<'a>(&'a self, mut leaf: &'a Leaf<P>, slot: usize, entry: &Entry<P>) {
        let mut has_passed = false;
        loop {
            has_passed |= ptr::eq(leaf.slots[slot].load(Relaxed), entry);
            let below = self.follow(&leaf.below);
            let next = below.map_or(self.nobody(), |below| below.slots[slot].load(Relaxed));
            if has_passed {
                put(&leaf.slots[slot], next);
            }
            match below.filter(|_| next != self.nobody()) {
                Some(below) => leaf = below,
                None => return leaf.add_used(-1),
            }
        }
    }
}

impl<P> Leaf<P> {
    #[inline(always)]
    fn holds_only(&self, slots: &Range<usize>, entry: *mut Entry<P>) -> bool {
        // SAFETY: Only the writer calls this. Plain loads, with no early exit, can be vectorised.
        let difference = |slot: &AtomicPtr<Entry<P>>| unsafe { slot.peek() }.addr() ^ entry.addr();
        self.slots[slots.clone()].iter().map(difference).fold(0, |all, one| all | one) == 0
    }

    #[inline(always)]
    fn add_used(&self, change: isize) {
        self.used.store(self.used.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

/// A reader that finds the entry must also see that it was made.
#[inline(always)]
fn put<P>(slot: &AtomicPtr<Entry<P>>, entry: *const Entry<P>) {
    slot.store(entry.cast_mut(), Release);
}

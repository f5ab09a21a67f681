//! The side of the page map that changes it. [`directory`](super::directory) has the picture.
//!
//! Empty leaves are reused, and never freed while the map lives.

use super::{
    directory::{entry_in, leaf_in, mark, Directory, Leaf, Place, Tier, PAGE_SHIFT, SLOTS, TIERS},
    entry::{Entry, Id, Payload},
    reader::Reader,
};
use crate::{
    memory::WipedOnFork,
    sync::{
        atomic::{AtomicPtr, AtomicU64, Ordering::*},
        Unshared,
    },
    Result,
};
use std::{
    cell::RefCell,
    ops::Range,
    ptr::{self, NonNull},
    sync::Arc,
};

const LEAF_SHIFT: u32 = TIERS[0].shift;

/// # Invariants
///
/// Marked places lead only to `leaves`, and the others and the slots only to entries that outlive the
/// map. A column has no empty slot above one that is in use.
pub(crate) struct PageMap<P> {
    directory: WipedOnFork<Directory<P>>,
    /// It is never live, and serves no request.
    nobody: Arc<Entry<P>>,
    leaves: RefCell<Vec<Arc<Leaf<P>>>>,
    /// The leaves that no place leads to. They are empty.
    spare: RefCell<Vec<NonNull<Leaf<P>>>>,
}

// SAFETY: `spare` points only into `leaves`.
unsafe impl<P: Payload> Send for PageMap<P> {}

/// The numbers of the spans of this size that lie wholly in `range`.
#[inline(always)]
fn whole(range: &Range<usize>, shift: u32) -> Range<usize> {
    range.start.div_ceil(1 << shift)..range.end >> shift
}

/// Whether an entry with this range has pages that are in no leaf.
#[inline(always)]
pub(crate) fn is_large(range: &Range<usize>) -> bool {
    !whole(range, LEAF_SHIFT).is_empty()
}

/// Calls `visit` with the number of each MiB that `range` has only a part of, and its slots there.
#[inline(always)]
fn each_edge(range: &Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
    let (first, last) = (range.start >> PAGE_SHIFT, (range.end >> PAGE_SHIFT) - 1);
    let (mut number, mut from) = (first / SLOTS, first % SLOTS);
    loop {
        let is_last = number == last / SLOTS;
        let slots = from..if is_last { last % SLOTS + 1 } else { SLOTS };
        if slots.len() < SLOTS {
            visit(number, slots);
        }
        if is_last {
            return;
        }
        (number, from) = (last / SLOTS, 0);
    }
}

impl<P: Payload> PageMap<P> {
    pub(crate) fn new() -> Result<Self> {
        let empty = || Directory {
            fresh_at: AtomicU64::new(0),
            still: AtomicU64::new(0),
            places: std::array::from_fn(|_| Place::new(ptr::null_mut())),
        };
        // SAFETY: It holds only atomics, which `empty` leaves all zero.
        let directory = unsafe { WipedOnFork::new(empty) }?;
        let (leaves, spare) = Default::default();
        Ok(Self { directory, nobody: Arc::new(Entry::new(Id::MAX)), leaves, spare })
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
    fn follow(&self, place: &Place<P>) -> Option<&Leaf<P>> {
        // SAFETY: The place is ours.
        unsafe { leaf_in(place.load(Relaxed)) }
    }

    /// Calls `visit` with each of the largest places that `range` fills.
    #[inline(never)]
    fn each_place(&self, range: &Range<usize>, visit: impl Fn(&Place<P>)) {
        let all = |tier: &Tier, numbers: Range<usize>| {
            numbers
                .take(1 << tier.bits)
                .for_each(|number| visit(self.directory.place(tier, number)));
        };
        for (at, tier) in TIERS.iter().enumerate() {
            let ours = whole(range, tier.shift);
            let next =
                TIERS.get(at + 1).map(|next| (whole(range, next.shift), next.shift - tier.shift));
            let Some((theirs, step)) = next.filter(|(theirs, _)| !theirs.is_empty()) else {
                return all(tier, ours);
            };
            all(tier, ours.start..theirs.start << step);
            all(tier, theirs.end << step..ours.end);
        }
    }

    /// Shows `visit` each entry that the leaves have in the page-aligned `range`, many of them twice.
    #[inline]
    pub(crate) fn visit(&self, range: &Range<usize>, mut visit: impl FnMut(&Entry<P>)) {
        let mut look = |number: usize, slots: Range<usize>| {
            let mut place = self.directory.place(&TIERS[0], number);
            while let Some(leaf) =
                self.follow(place).filter(|leaf| !leaf.holds_only(&slots, self.nobody()))
            {
                let mut last = self.nobody();
                for slot in &leaf.slots[slots.clone()] {
                    let here = slot.load(Relaxed);
                    if here != last && here != self.nobody() {
                        // SAFETY: The slot is ours.
                        visit(unsafe { entry_in(slot) });
                        last = here;
                    }
                }
                place = &leaf.below;
            }
        };
        each_edge(range, &mut look);
        let has_a_leaf =
            |&number: &usize| self.follow(self.directory.place(&TIERS[0], number)).is_some();
        whole(range, LEAF_SHIFT).filter(has_a_leaf).for_each(|number| look(number, 0..SLOTS));
    }

    /// The leaf that `place` leads to, which may be a new one.
    #[inline]
    fn leaf_at(&self, place: &Place<P>) -> &Leaf<P> {
        self.follow(place).unwrap_or_else(|| {
            let spare = self.spare.borrow_mut().pop();
            // SAFETY: A leaf stays where it is for as long as we live, and holds only atomics.
            let leaf = unsafe { spare.unwrap_or_else(|| self.new_leaf()).as_ref() };
            place.store(mark(leaf), Release);
            leaf
        })
    }

    #[cold]
    fn new_leaf(&self) -> NonNull<Leaf<P>> {
        let slots = std::array::from_fn(|_| AtomicPtr::new(self.nobody()));
        let leaf = Arc::new(Leaf { slots, below: Place::new(ptr::null_mut()), used: 0.into() });
        self.leaves.borrow_mut().push(leaf.clone());
        NonNull::from(&*leaf)
    }

    /// Adds an entry, whose range is page-aligned.
    ///
    /// # Safety
    ///
    /// The entry must outlive the map.
    #[inline]
    pub(crate) unsafe fn insert(&mut self, entry: &Entry<P>) {
        let range = entry.range();
        each_edge(&range, |number, slots| {
            let leaf = self.leaf_at(self.directory.place(&TIERS[0], number));
            if leaf.holds_only(&slots, self.nobody()) {
                leaf.add_used(slots.len() as isize);
                leaf.slots[slots].iter().for_each(|slot| put(slot, entry));
            } else {
                slots.for_each(|slot| self.push(leaf, slot, entry));
            }
        });
        if is_large(&range) {
            self.each_place(&range, |place| self.offer(place, entry));
        }
    }

    #[inline(always)]
    fn offer(&self, place: &Place<P>, entry: &Entry<P>) {
        if self.follow(place).is_none() {
            put(place, entry);
        }
    }

    /// Gives an entry its place at `address` again, if it has one there and another has taken it.
    ///
    /// # Safety
    ///
    /// The entry must be in the map.
    pub(crate) unsafe fn restore(&self, entry: &Entry<P>, address: usize) {
        let fills =
            |tier: &&Tier| whole(&entry.range(), tier.shift).contains(&(address >> tier.shift));
        if let Some(tier) = TIERS.iter().take_while(fills).last() {
            self.offer(self.directory.place(tier, address >> tier.shift), entry);
        }
    }

    /// Puts `entry` in its place in a column, and moves those that end sooner down.
    #[inline(never)]
    fn push<'a>(&'a self, mut leaf: &'a Leaf<P>, slot: usize, entry: &Entry<P>) {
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
            leaf = self.leaf_at(&leaf.below);
        }
    }

    /// Takes out an entry that is in the map.
    #[inline]
    pub(crate) fn remove(&mut self, entry: &Entry<P>) {
        let range = entry.range();
        each_edge(&range, |number, slots| {
            let mut place = self.directory.place(&TIERS[0], number);
            let Some(top) = self.follow(place) else { return };
            if self.follow(&top.below).is_none() {
                top.add_used(-(slots.len() as isize));
                top.slots[slots].iter().for_each(|slot| put(slot, self.nobody()));
            } else {
                slots.for_each(|slot| self.pull(top, slot, entry));
            }
            // One entry was in each column, so only the lowest leaf can have become empty.
            while let Some(leaf) = self.follow(place) {
                if leaf.used.load(Relaxed) == 0 {
                    place.store(ptr::null_mut(), Relaxed);
                    self.spare.borrow_mut().push(leaf.into());
                }
                place = &leaf.below;
            }
        });
        if is_large(&range) {
            self.each_place(&range, |place| {
                if ptr::eq(place.load(Relaxed), entry) {
                    place.store(ptr::null_mut(), Relaxed);
                }
            });
        }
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

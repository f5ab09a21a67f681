// SPDX-License-Identifier: GPL-2.0

//! Finds the nodes that overlap a span, in a priority search tree.
//!
//! It is a binary trie of the intervals' starts, and at the same time a heap of their ends: each
//! *place* in the trie holds the interval that ends last among all that belong at or below it.
//! With starts of three bits, 0..3, 1..2, 2..9, 5..6 and 6..7 give:
//!
//! ```text
//!               2..9          This place sends starts below 4 to the left.
//!             /      \
//!          0..3      6..7     These send starts below 1, and below 6, to the left.
//!             \      /
//!            1..2  5..6
//! ```
//!
//! A search leaves a subtree as soon as its top ends too early. So it passes one path from the
//! root, and otherwise only intervals that overlap. The kernel's interval tree can take a whole
//! descent for each overlap, which is too long for 1,024 of them under a spinlock.
//!
//! Nothing is ever rebalanced. A place *forks* at one bit of the start, and those below it at lower
//! bits. Intervals with the same start are told apart by their scrambled keys and then by
//! their groups, a bit for each level.

use super::{keys::path_of, GroupId};
use crate::{
    span::Span,
    sys::{defaults, Result, Slice},
};
use core::{marker::PhantomData, ptr::NonNull};

/// More than any path has levels, since each uses up a bit of a start, a key or a group.
const DEPTH: usize = 1 << u8::BITS;

/// A subtree. If it is empty, it points to [`EMPTY`], which saves a search a test at each level.
type Top = NonNull<Interval>;

/// It ends before every span, as no real interval does. Nothing writes to it or follows its links.
const EMPTY: &Interval = &Interval {
    start: 0,
    end: 0,
    key: 0,
    place: Place {
        split: 0,
        bit: 0,
        children: [NonNull::dangling(); 2],
    },
};

#[derive(Clone, Copy)]
pub(super) struct Interval {
    start: usize,
    end: usize,
    pub(super) key: u64,
    place: Place,
}

/// The part of a node that stays behind when its interval moves up or down.
#[derive(Clone, Copy)]
struct Place {
    /// Starts below this belong to the left. Above `bit`, all starts here agree with it.
    split: usize,
    /// The bit at which it forks, or 0 if every start here is `split`.
    bit: usize,
    children: [Top; 2],
}

/// A position in the order of starts, then of scrambled keys, and then of groups.
#[derive(Clone, Copy)]
pub(crate) struct Rank {
    start: usize,
    key: u64,
    group: GroupId,
}

impl Rank {
    /// The least rank of an interval that starts at `start`.
    pub(crate) fn first_at(start: usize) -> Self {
        let (key, group) = (0, 0);
        Self { start, key, group }
    }

    /// # Safety
    ///
    /// `node` must point to a whole, live node, and so not to [`EMPTY`].
    #[inline]
    pub(super) unsafe fn of(node: Top) -> Self {
        // SAFETY: A node is `repr(C)`, and has its group just after its interval.
        let (interval, group) = unsafe { (read(node), node.add(1).cast::<GroupId>().read()) };
        // Many groups may use one key, and their paths should part early all the same.
        let key = path_of(interval.key ^ (u64::from(group) << 40));
        let start = interval.start;
        Self { start, key, group }
    }

    /// A derived `Ord` would take three times the instructions.
    #[inline]
    fn is_below(self, other: Self) -> bool {
        let wide = |rank: Self| ((rank.start as u128) << 64) | u128::from(rank.key);
        wide(self) < wide(other) || wide(self) == wide(other) && self.group < other.group
    }

    /// The turns that lead to it among equal starts, from the highest bit down.
    #[inline]
    fn path(self) -> u128 {
        (u128::from(self.key) << 64) | (u128::from(self.group) << 48)
    }
}

impl Default for Interval {
    fn default() -> Self {
        *EMPTY
    }
}

impl Interval {
    #[inline]
    pub(super) fn set(&mut self, key: u64, span: Span) {
        (self.start, self.end, self.key) = (span.first, span.end(), key);
    }

    #[inline]
    pub(super) fn span(&self) -> Span {
        Span {
            first: self.start,
            last: self.end.wrapping_sub(1),
        }
    }

    /// A number that rises with the start, and then with the key.
    #[inline]
    pub(super) fn order(&self) -> u128 {
        ((self.start as u128) << 64) | u128::from(self.key)
    }

    /// Whether it, and so anything in the subtree that it tops, ends after `span` starts.
    #[inline]
    fn reaches(&self, span: Span) -> bool {
        self.end > span.first
    }
}

impl Place {
    #[inline]
    fn leaf(start: usize) -> Self {
        Self {
            split: start,
            bit: 0,
            children: [EMPTY.into(); 2],
        }
    }

    /// The place that tells `start` from all that belongs at `other`, where it does not.
    #[inline]
    fn between(start: usize, other: &Self) -> Self {
        let bit = 1 << ((start ^ other.split) | 1).ilog2();
        Self {
            split: (start | bit) & bit.wrapping_neg(),
            bit,
            children: [EMPTY.into(); 2],
        }
    }

    /// The subtree for `start`, if this place forks and `start` belongs here.
    #[inline]
    fn child_for(&mut self, start: usize) -> Option<&mut Top> {
        let [left, right] = &mut self.children;
        match start.overflowing_sub(self.split) {
            (above, false) => (above < self.bit).then_some(right),
            (below, true) => below.overflowing_add(self.bit).1.then_some(left),
        }
    }

    #[inline]
    fn child(&mut self, is_right: bool) -> &mut Top {
        let [left, right] = &mut self.children;
        if is_right {
            right
        } else {
            left
        }
    }
}

/// Takes the next turn among equal starts off the front of `path`.
#[inline]
fn turns_right(path: &mut u128) -> bool {
    let is_right = *path >> 127 != 0;
    *path <<= 1;
    is_right
}

/// # Safety
///
/// `top` must be a link of a [`Tree`], and the interval must not change during `'a`.
#[inline]
unsafe fn read<'a>(top: Top) -> &'a Interval {
    // SAFETY: Such a link leads to a live node, or to a constant.
    unsafe { top.as_ref() }
}

/// # Safety
///
/// `node` must be alive and not [`EMPTY`], and nothing else may use its place during `'a`.
#[inline]
unsafe fn place_of<'a>(node: Top) -> &'a mut Place {
    // SAFETY: The caller promises all of that.
    unsafe { &mut (*node.as_ptr()).place }
}

/// # Invariants
///
/// - Every link is [`EMPTY`], or leads to a live node that is reached only through the owner of
///   `self`, that has no other link to it, and whose end is not 0.
/// - Each interval is on the path that its [`Rank`] spells. No two have the same rank, so no path has
///   [`DEPTH`] turns.
pub(super) struct Tree {
    root: Top,
}

impl Tree {
    pub(super) fn new() -> Self {
        Self { root: EMPTY.into() }
    }

    /// # Safety
    ///
    /// `node` must have been [set](Interval::set), and must meet the invariants until it is removed.
    #[inline(always)]
    pub(super) unsafe fn insert(&mut self, mut node: Top) {
        let mut link = &mut self.root;
        // SAFETY: `node` is always a real one that nothing links to, and `link` is the tree's. An
        // interval that has an end is a real node's.
        unsafe {
            'descent: loop {
                let Interval { start, end, .. } = *read(node);
                while read(*link).end >= end {
                    match place_of(*link).child_for(start) {
                        Some(child) => link = child,
                        None => break 'descent,
                    }
                }
                if read(*link).end == 0 {
                    (*place_of(node), *link) = (Place::leaf(start), node);
                    return;
                }
                if place_of(*link).child_for(start).is_none() {
                    break;
                }
                node = displace(link, node);
                let place = place_of(*link);
                link = place.child(read(node).start >= place.split);
            }
            join(link, node);
        }
    }

    /// # Safety
    ///
    /// `node` must be in this tree.
    #[inline]
    pub(super) unsafe fn remove(&mut self, node: Top) {
        let mut link = &mut self.root;
        // SAFETY: It is on this path, by the type invariant, so we pass only real nodes.
        unsafe {
            let start = read(node).start;
            while *link != node {
                let place = place_of(*link);
                link = if start < place.split {
                    place.child(false)
                } else if place.bit != 0 {
                    place.child(true)
                } else {
                    find_among_equals(link, node)
                };
            }
            take_top(link);
        }
    }

    /// The intervals that overlap `span`, if there are any.
    #[inline(always)]
    pub(super) fn overlaps(&self, span: Span) -> Option<Overlaps<'_>> {
        // SAFETY: These are our links, and `self` is borrowed. `EMPTY` starts at 0, so we stop
        // before we could follow its own.
        let read = |top| unsafe { read(top) };
        let mut top = self.root;
        loop {
            let here = read(top);
            if here.start <= span.last {
                return here
                    .reaches(span)
                    .then_some(Overlaps(top, span, PhantomData));
            }
            let [left, right] = &here.place.children;
            top = if here.place.split > span.last {
                *left
            } else if read(*left).reaches(span) {
                return Some(Overlaps(top, span, PhantomData));
            } else {
                *right
            };
        }
    }

    /// The interval of the greatest rank below `bound` that ends after `first`. This takes at
    /// most two descents.
    pub(super) fn last_below(&self, bound: Rank, first: usize) -> Option<Top> {
        let span = Span { first, last: first };
        // SAFETY: These are our links, and `self` is borrowed. We follow only those of an interval
        // that reaches the span, which `EMPTY` never does.
        let read = |top| unsafe { read(top) };
        // SAFETY: As above, it is not `EMPTY`.
        let rank_of = |top| unsafe { Rank::of(top) };
        let (mut greatest, mut best) = (Rank::first_at(0), None);
        let mut consider = |top| {
            if !rank_of(top).is_below(greatest) {
                (greatest, best) = (rank_of(top), Some(top));
            }
        };
        // Follow the path to `bound`, and keep the last subtree that lies to its left.
        let (mut top, mut earlier, mut path) = (self.root, EMPTY.into(), bound.path());
        while read(top).reaches(span) {
            let place = &read(top).place;
            if place.bit == 0 && place.split < bound.start {
                earlier = top;
                break;
            }
            if rank_of(top).is_below(bound) {
                consider(top);
            }
            let is_right = match place.bit {
                0 if bound.start == place.split => turns_right(&mut path),
                _ => bound.start >= place.split,
            };
            let [left, right] = place.children;
            top = if is_right { right } else { left };
            if is_right && read(left).reaches(span) {
                earlier = left;
            }
        }
        // All of that subtree is below `bound`.
        while read(earlier).reaches(span) {
            consider(earlier);
            let [left, right] = read(earlier).place.children;
            earlier = if read(right).reaches(span) {
                right
            } else {
                left
            };
        }
        best
    }
}

/// Gives `node` the place at `link`, and returns the one that had it.
///
/// # Safety
///
/// `link` must be a tree's and lead to a real node, and `node` must be fit for [`Tree::insert`].
#[inline(always)]
unsafe fn displace(link: &mut Top, node: Top) -> Top {
    // SAFETY: Both nodes are real, as the caller promises, and they are different.
    unsafe { *place_of(node) = read(*link).place };
    core::mem::replace(link, node)
}

/// # Safety
///
/// As for [`displace`]. `link` must lead to the highest place that has only starts like `node`'s.
#[inline(never)]
unsafe fn insert_among_equals(mut link: &mut Top, mut node: Top) {
    // SAFETY: `node` is always a real one that nothing links to, and so is an interval with an end.
    unsafe {
        let (mut path, mut level) = (Rank::of(node).path(), 0);
        while read(*link).end != 0 {
            if read(node).end > read(*link).end {
                node = displace(link, node);
                path = Rank::of(node).path().wrapping_shl(level);
            }
            link = place_of(*link).child(turns_right(&mut path));
            level = level.wrapping_add(1);
        }
        (*place_of(node), *link) = (Place::leaf(read(node).start), node);
    }
}

/// Returns the link to `node`.
///
/// # Safety
///
/// `link` must lead to the highest place that has only starts like `node`'s, which is below it.
#[inline(never)]
unsafe fn find_among_equals(mut link: &mut Top, node: Top) -> &mut Top {
    // SAFETY: It is on this path, by the tree's invariant, so we pass only real nodes.
    unsafe {
        let mut path = Rank::of(node).path();
        while *link != node {
            link = place_of(*link).child(turns_right(&mut path));
        }
    }
    link
}

/// Adds `node` to the subtree at `link`, whose top place does not fork for it. Unless their starts
/// are equal, that takes a new place above.
///
/// # Safety
///
/// As for [`displace`].
#[inline(always)]
unsafe fn join(link: &mut Top, node: Top) {
    // SAFETY: Both nodes are real, as the caller promises, and they are different.
    unsafe {
        let (Interval { start, end, .. }, old) = (*read(node), *link);
        if start == read(old).place.split {
            return insert_among_equals(link, node);
        }
        let mut place = Place::between(start, &read(old).place);
        let is_right = start >= place.split;
        let (top, own_side) = if end >= read(old).end {
            (node, EMPTY.into())
        } else {
            take_top(link);
            *place_of(node) = Place::leaf(start);
            (old, node)
        };
        place.children = if is_right {
            [*link, own_side]
        } else {
            [own_side, *link]
        };
        (*place_of(top), *link) = (place, top);
    }
}

/// Unlinks the top of a subtree, and moves up the intervals that must fill its place.
///
/// # Safety
///
/// `link` must be a tree's, and lead to a real node.
#[inline(always)]
unsafe fn take_top(mut link: &mut Top) {
    // SAFETY: The children of a real node are the tree's links, and an heir with an end is real.
    unsafe {
        let mut vacant = read(*link).place;
        loop {
            let [left, right] = vacant.children;
            // A fork with an empty side can go. Among equal starts, each level must keep its bit.
            let must_stay = |other| read(other).end != 0 || vacant.bit == 0;
            link = if read(right).end > read(left).end {
                *link = right;
                if !must_stay(left) {
                    return;
                }
                core::mem::swap(place_of(right), &mut vacant);
                place_of(right).child(true)
            } else {
                *link = left;
                if read(left).end == 0 || !must_stay(right) {
                    return;
                }
                core::mem::swap(place_of(left), &mut vacant);
                place_of(left).child(false)
            };
        }
    }
}

/// Room for the subtrees that a search has yet to enter, which is too much for a notifier's stack.
///
/// # Invariants
///
/// Its length is [`DEPTH`].
pub(super) struct Scratch(Slice<Option<Top>>);

impl Scratch {
    pub(super) fn new() -> Result<Self> {
        defaults(DEPTH).map(Self)
    }
}

/// A subtree that has all the intervals that overlap a span, and whose top reaches that span.
pub(super) struct Overlaps<'a>(Top, Span, PhantomData<&'a Tree>);

impl Overlaps<'_> {
    /// Calls `visit` for each of them, in no set order, until it refuses one. Returns whether it
    /// took them all. `visit` must leave the intervals alone.
    #[inline(always)]
    #[allow(clippy::indexing_slicing)] // No byte is too large for the stack.
    pub(super) fn all(self, scratch: &mut Scratch, mut visit: impl FnMut(Top) -> bool) -> bool {
        let Self(mut top, span, _) = self;
        // SAFETY: These are the links of a tree that is borrowed. We follow only those of an
        // interval that reaches the span, which `EMPTY` never does.
        let read = |top| unsafe { read(top) };
        // SAFETY: It has that length, by its invariant.
        let later = unsafe { scratch.0.first_chunk_mut::<DEPTH>().unwrap_unchecked() };
        let mut depth = 0u8;
        loop {
            if read(top).start <= span.last && !visit(top) {
                return false;
            }
            let place = &read(top).place;
            let [left, right] = place.children;
            let has_more = place.split <= span.last && read(right).reaches(span);
            top = if read(left).reaches(span) {
                if has_more {
                    later[usize::from(depth)] = Some(right);
                    depth = depth.wrapping_add(1);
                }
                left
            } else if has_more {
                right
            } else if depth > 0 {
                depth -= 1;
                // SAFETY: Every place below the old depth has been written.
                unsafe { later[usize::from(depth)].unwrap_unchecked() }
            } else {
                return true;
            };
        }
    }
}

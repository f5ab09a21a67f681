// SPDX-License-Identifier: GPL-2.0

//! The layout of the kernel's interval tree, and a walk over it.
//!
//! The kernel inserts and removes, and each backend checks these layouts against its own. The walk
//! is ours, since the kernel's iterator climbs back up through every node that it has passed, which
//! doubles the time for which a hit can hold the spinlock.

use crate::span::Span;
use core::{
    mem::MaybeUninit,
    ptr::NonNull,
    sync::atomic::{compiler_fence, Ordering},
};

/// `struct interval_tree_node`
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Interval {
    /// The parent's address, with the colour in the low bits.
    pub(crate) parent: usize,
    pub(crate) right: Option<NonNull<Interval>>,
    pub(crate) left: Option<NonNull<Interval>>,
    pub(crate) start: usize,
    pub(crate) last: usize,
    /// The greatest `last` at or below this node.
    pub(crate) subtree_last: usize,
}

/// `struct rb_root_cached`
#[derive(Default)]
#[repr(C)]
pub(crate) struct Tree {
    pub(crate) root: Option<NonNull<Interval>>,
    pub(crate) leftmost: Option<NonNull<Interval>>,
}

impl Tree {
    /// The smallest subtree that has every interval that overlaps `span`, if there is any. No
    /// interval may end more than `longest` after its start.
    ///
    /// # Safety
    ///
    /// The tree's nodes must be alive.
    #[inline(always)]
    pub(super) unsafe fn narrow(&self, span: Span, longest: usize) -> Option<NonNull<Interval>> {
        // SAFETY: The caller promises that the nodes are alive.
        let read = |node: NonNull<Interval>| unsafe { node.as_ref() };
        let mut node = self.root?;
        if read(node).subtree_last < span.first {
            return None;
        }
        // What starts before this cannot reach the span, and nor can anything to its left.
        let earliest = span.first.saturating_sub(longest);
        loop {
            let here = read(node);
            if here.start > span.last {
                node = here.left?;
                continue;
            }
            // Without this, the compiler keeps `start` in a register, at an instruction a level.
            compiler_fence(Ordering::Acquire);
            let is_near = here.start >= earliest;
            let reaches = |left| read(left).subtree_last >= span.first;
            if is_near && (here.last >= span.first || here.left.is_some_and(reaches)) {
                return Some(node);
            }
            node = here.right?;
        }
    }
}

/// A red-black tree of fewer than 2³² nodes is no deeper than this.
const DEPTH: usize = 64;

/// Goes through the intervals that overlap a span, in the order of their starts.
///
/// # Invariants
///
/// - The tree's nodes are alive, and their links do not change, for as long as the walk is used.
/// - The first `depth` of `later` are the ancestors that are still to come, the nearest one last.
pub(super) struct Walk<'a> {
    span: Span,
    /// A subtree that comes before those, and that reaches `span.first`.
    below: Option<NonNull<Interval>>,
    later: &'a mut Stack,
    depth: usize,
    /// How many nodes it has come down to, which is what its time depends on.
    pub(super) steps: usize,
}

/// Which part of a tree to walk.
pub(super) enum Start {
    /// One subtree.
    Below(NonNull<Interval>),
    /// This node, and all that come after it.
    From(NonNull<Interval>),
}

pub(super) type Stack = [MaybeUninit<NonNull<Interval>>; DEPTH];
pub(super) const EMPTY_STACK: Stack = [MaybeUninit::uninit(); DEPTH];

#[allow(clippy::indexing_slicing)] // Each index is reduced to the stack's length.
impl<'a> Walk<'a> {
    /// # Safety
    ///
    /// The node must be in a tree that meets the type's first invariant.
    #[inline(always)]
    pub(super) unsafe fn new(span: Span, start: Start, later: &'a mut Stack) -> Self {
        let mut walk = Self {
            span,
            below: None,
            later,
            depth: 0,
            steps: 0,
        };
        match start {
            Start::Below(subtree) => walk.below = Some(subtree),
            Start::From(node) => walk.climb_from(node),
        }
        walk
    }

    #[inline(always)]
    fn read(&self, node: NonNull<Interval>) -> &Interval {
        // SAFETY: It came from the tree, whose nodes are alive by the type invariant.
        unsafe { node.as_ref() }
    }

    #[inline(always)]
    fn reaching(&self, subtree: Option<NonNull<Interval>>) -> Option<NonNull<Interval>> {
        subtree.filter(|&root| self.read(root).subtree_last >= self.span.first)
    }

    #[inline(always)]
    fn push(&mut self, node: NonNull<Interval>) {
        self.later[self.depth % DEPTH].write(node);
        self.depth = self.depth.wrapping_add(1);
    }

    /// Finds the first overlap at or below `node`, and notes the ancestors that lead to more.
    #[inline(always)]
    fn descend(&mut self, mut node: NonNull<Interval>) -> Option<NonNull<Interval>> {
        loop {
            self.steps = self.steps.wrapping_add(1);
            let here = self.read(node);
            node = if here.start > self.span.last {
                here.left?
            } else if let Some(left) = self.reaching(here.left) {
                if here.last >= self.span.first || self.reaching(here.right).is_some() {
                    self.push(node);
                }
                left
            } else if here.last >= self.span.first {
                return Some(node);
            } else {
                here.right?
            };
        }
    }

    /// Notes `node`, and each ancestor that it is to the left of.
    #[inline]
    fn climb_from(&mut self, mut node: NonNull<Interval>) {
        self.push(node);
        while let Some(parent) = NonNull::new((self.read(node).parent & !3) as *mut Interval) {
            if self.read(parent).left == Some(node) {
                self.push(parent);
            }
            node = parent;
        }
        if let Some(noted) = self.later.get_mut(..self.depth) {
            noted.reverse();
        }
    }
}

#[allow(clippy::indexing_slicing)] // The index is reduced to the stack's length.
impl Iterator for Walk<'_> {
    type Item = NonNull<Interval>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let node = match self.below.take() {
                Some(subtree) => match self.descend(subtree) {
                    Some(node) => node,
                    None => continue,
                },
                None => {
                    self.depth = self.depth.checked_sub(1)?;
                    // SAFETY: `push` has written every place below the old depth.
                    unsafe { self.later[self.depth % DEPTH].assume_init() }
                }
            };
            let Interval {
                start, last, right, ..
            } = *self.read(node);
            if start > self.span.last {
                return None;
            }
            self.below = self.reaching(right);
            if last >= self.span.first {
                return Some(node);
            }
        }
    }
}

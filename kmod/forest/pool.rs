// SPDX-License-Identifier: GPL-2.0

//! The memory for nodes. It comes in blocks, so that adding and removing a node never calls the
//! allocator. Once most nodes are unused, *trimming* finds the blocks that can go.

use super::{Link, Node};
use crate::sys::{boxed_in_place, reschedule, Box, Result};
use core::{cell::UnsafeCell, ptr::NonNull};

/// How many nodes a block has. They fill 4 KiB.
pub(crate) const BLOCK_NODES: usize = 36;

/// Room for some nodes.
pub(crate) struct Block<T>(Box<Chained<T>>);

struct Chained<T> {
    /// The trees point to some of them, so nothing may borrow them all mutably.
    nodes: [UnsafeCell<Node<T>>; BLOCK_NODES],
    older: Option<Block<T>>,
}

impl<T: Default> Block<T> {
    pub(crate) fn new() -> Result<Self> {
        const { assert!(size_of::<Chained<T>>() <= 4096) };
        // SAFETY: It writes every field. A block is too large to be made on the stack.
        let block = unsafe {
            boxed_in_place(|place: *mut Chained<T>| {
                let nodes = (&raw mut (*place).nodes).cast::<Node<T>>();
                (0..BLOCK_NODES).for_each(|at| nodes.add(at).write(Node::default()));
                (&raw mut (*place).older).write(None);
            })
        };
        block.map(Self)
    }
}

impl<T> Block<T> {
    fn nodes(&self) -> impl Iterator<Item = NonNull<Node<T>>> + '_ {
        self.0.nodes.iter().map(|node| NonNull::from(node).cast())
    }
}

/// A pool keeps this many blocks, so that a few nodes can come and go at no cost.
const KEPT_BLOCKS: usize = 4;

/// How many nodes one step of trimming flags.
const STEP_NODES: usize = 512;

/// What one step of trimming did.
pub(crate) enum Trimmed<T> {
    /// It found an unused block, which the caller drops outside any spinlock.
    Freed(Block<T>),
    More,
    All,
}

/// # Invariants
///
/// - `free`, `unflagged` and the `next` of each node after them lead only to nodes of `blocks` or
///   `unchecked` that are not in use.
/// - A node is *flagged* if its `previous` is dangling. It is then in `unchecked`, is not in use, and
///   nothing leads to it.
pub(super) struct Pool<T> {
    blocks: Option<Block<T>>,
    free: Link<T>,
    /// During trimming, what is left of the two above as they were when it began.
    unchecked: Option<Block<T>>,
    unflagged: Link<T>,
    /// How many blocks it has.
    len: usize,
    /// With fewer nodes in use than this, trimming is due.
    sparse_below: usize,
}

impl<T> Pool<T> {
    pub(super) fn new() -> Self {
        Self {
            blocks: None,
            free: None,
            unchecked: None,
            unflagged: None,
            len: 0,
            sparse_below: 0,
        }
    }

    pub(super) fn add(&mut self, block: Block<T>) {
        self.len = self.len.wrapping_add(1);
        self.plan_trim(BLOCK_NODES.wrapping_mul(self.len));
        self.keep(block, |_| true);
    }

    /// Makes trimming due once three quarters of `used` nodes have gone.
    fn plan_trim(&mut self, used: usize) {
        let can_shrink = self.len > KEPT_BLOCKS && used > 0;
        self.sparse_below = if can_shrink { used / 4 + 1 } else { 0 };
    }

    fn keep(&mut self, mut block: Block<T>, is_free: impl Fn(NonNull<Node<T>>) -> bool) {
        block.0.older = self.blocks.take();
        let block = self.blocks.insert(block);
        for mut node in block.nodes().filter(|&node| is_free(node)) {
            // SAFETY: It is in one of our blocks, and not in use.
            let unused = unsafe { node.as_mut() };
            (unused.previous, unused.next) = (None, self.free.replace(node));
        }
    }

    #[inline]
    pub(super) fn is_sparse(&self, used: usize) -> bool {
        used < self.sparse_below
    }

    /// It flags the free nodes first, and then looks at one block at a time.
    pub(super) fn trim(&mut self, used: usize) -> Trimmed<T> {
        if self.unchecked.is_none() && self.is_sparse(used) {
            (self.unchecked, self.unflagged) = (self.blocks.take(), self.free.take());
            self.plan_trim(used);
        }
        for _ in 0..STEP_NODES {
            let Some(mut node) = self.unflagged else {
                break;
            };
            // SAFETY: It is in one of our blocks, and not in use, by the type invariant.
            let node = unsafe { node.as_mut() };
            (node.previous, self.unflagged) = (Some(NonNull::dangling()), node.next);
        }
        if self.unflagged.is_some() {
            return Trimmed::More;
        }
        let Some(mut block) = self.unchecked.take() else {
            return Trimmed::All;
        };
        self.unchecked = block.0.older.take();
        // SAFETY: It is given only nodes of that block, which nothing is writing.
        let previous = |node: NonNull<Node<T>>| unsafe { node.as_ref() }.previous;
        let is_flagged = |node| previous(node) == Some(NonNull::dangling());
        if self.len > KEPT_BLOCKS && block.nodes().all(is_flagged) {
            self.len -= 1;
            return Trimmed::Freed(block);
        }
        self.keep(block, is_flagged);
        Trimmed::More
    }

    /// The node lives, and stays in place, until it is given back.
    #[inline]
    pub(super) fn take(&mut self) -> Link<T> {
        let node = self.free?;
        // SAFETY: It is in one of our blocks, and not in use, by the type invariant.
        self.free = unsafe { node.as_ref() }.next;
        Some(node)
    }

    /// # Safety
    ///
    /// `node` must come from [`Self::take`], and nothing may link to it any more.
    #[inline]
    pub(super) unsafe fn give_back(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: It is in one of our blocks, and the caller has given it up.
        unsafe { (*node.as_ptr()).next = self.free };
        self.free = Some(node);
    }
}

/// This sleeps, unless there are no blocks.
impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        // One at a time, since recursion would overflow the stack.
        for chain in [&mut self.blocks, &mut self.unchecked] {
            while let Some(mut block) = chain.take() {
                *chain = block.0.older.take();
                reschedule();
            }
        }
    }
}

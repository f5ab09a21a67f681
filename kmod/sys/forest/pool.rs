// SPDX-License-Identifier: GPL-2.0

//! The memory for nodes. It comes in blocks, which are kept until the forest goes, so that adding
//! and removing a node never calls the allocator.

use super::{Link, Node};
use crate::sys::{boxed, filled, reschedule, Box, Result, Slice};
use core::ptr::NonNull;

/// The size of one allocation of nodes.
const BLOCK_BYTES: usize = 4096;

/// Room for some nodes.
pub(crate) struct Block<T>(Box<Chained<T>>);

struct Chained<T> {
    nodes: Slice<Node<T>>,
    older: Option<Block<T>>,
}

impl<T: Copy + Default> Block<T> {
    /// How many nodes it has.
    pub(crate) const LEN: usize = BLOCK_BYTES / size_of::<Node<T>>();

    pub(crate) fn new() -> Result<Self> {
        let nodes = filled(Node::default(), Self::LEN)?;
        boxed(Chained { nodes, older: None }).map(Self)
    }
}

/// # Invariants
///
/// `free` and the `next` of each node after it lead only to nodes of `blocks` that are not in use.
pub(super) struct Pool<T> {
    blocks: Option<Block<T>>,
    free: Link<T>,
}

impl<T> Pool<T> {
    pub(super) fn new() -> Self {
        Self {
            blocks: None,
            free: None,
        }
    }

    pub(super) fn add(&mut self, mut block: Block<T>) {
        block.0.older = self.blocks.take();
        let block = self.blocks.insert(block);
        for node in block.0.nodes.iter_mut() {
            node.next = self.free;
            self.free = Some(NonNull::from(node));
        }
    }

    /// The node lives, and stays in place, for as long as the pool.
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
        while let Some(mut block) = self.blocks.take() {
            self.blocks = block.0.older.take();
            reschedule();
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Nodes that are found by a unique key, and the memory for them.

use super::{keys::Keys, pool::Pool, Block, Link, Node, Refusal, Trimmed};
use crate::span::Span;
use core::ptr::NonNull;

/// # Invariants
///
/// `keys` holds exactly the `len` nodes that have been taken from `pool`.
pub(crate) struct Table<T> {
    keys: Keys<T>,
    pool: Pool<T>,
    len: usize,
}

// SAFETY: Its pointers lead only to the nodes that it owns.
unsafe impl<T: Send> Send for Table<T> {}

impl<T> Table<T> {
    pub(crate) fn new() -> Self {
        Self {
            keys: Keys::new(),
            pool: Pool::new(),
            len: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn grow(&mut self, block: Block<T>) {
        self.pool.add(block);
    }

    pub(crate) fn insert(&mut self, key: u64, value: T) -> Result<(), Refusal> {
        self.link(key, Span::default(), value).map(drop)
    }

    pub(crate) fn get(&mut self, key: u64) -> Option<&mut T> {
        // SAFETY: The node is alive, by the type invariant, and we are borrowed exclusively.
        Some(unsafe { &mut (*self.node(key)?.as_ptr()).value })
    }

    /// The value is dropped later, so take out of it whatever must not linger.
    pub(crate) fn remove(&mut self, key: u64) {
        if let Some(node) = self.unlink(key) {
            // SAFETY: It has just been unlinked. A forest never calls this for its own tables.
            unsafe { self.free(node) };
        }
    }

    #[inline]
    pub(super) fn is_sparse(&self) -> bool {
        self.pool.is_sparse(self.len)
    }

    pub(super) fn trim(&mut self) -> Trimmed<T> {
        self.pool.trim(self.len)
    }

    #[inline]
    pub(super) fn node(&mut self, key: u64) -> Link<T> {
        *self.keys.place(key)
    }

    pub(super) fn any_node(&self) -> Link<T> {
        self.keys.any()
    }

    /// Adds a node, which is in no queue and stays in place until it is freed.
    #[inline(always)]
    pub(super) fn link(
        &mut self,
        key: u64,
        span: Span,
        value: T,
    ) -> Result<NonNull<Node<T>>, Refusal> {
        let place @ None = self.keys.place(key) else {
            return Err(Refusal::KeyInUse);
        };
        let mut node = self.pool.take().ok_or(Refusal::NoRoom)?;
        // SAFETY: The pool has just handed it out, so it is alive and nothing else links to it.
        let fresh = unsafe { node.as_mut() };
        fresh.interval.set(key, span);
        (fresh.children, fresh.previous, fresh.value) = ([None; 2], None, value);
        *place = Some(node);
        self.len = self.len.wrapping_add(1);
        Ok(node)
    }

    /// The caller must pass the node to [`Self::free`].
    #[inline]
    pub(super) fn unlink(&mut self, key: u64) -> Link<T> {
        self.keys.remove(key)
    }

    /// # Safety
    ///
    /// `node` must come from [`Self::unlink`], and nothing may link to it any more.
    #[inline]
    pub(super) unsafe fn free(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: The caller has given it up.
        unsafe { self.pool.give_back(node) };
        self.len = self.len.wrapping_sub(1);
    }
}

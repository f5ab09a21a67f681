// SPDX-License-Identifier: GPL-2.0

//! The queue: a doubly linked list of nodes.

use super::{Link, Node};
use core::ptr::NonNull;

/// # Safety
///
/// `node` must be alive.
#[inline]
pub(super) unsafe fn is_queued<T>(node: NonNull<Node<T>>) -> bool {
    // SAFETY: The caller promises that it is alive.
    unsafe { node.as_ref() }.previous.is_some()
}

/// # Invariants
///
/// Every node in the list is alive, and is reached only through the owner of `self`. The front is
/// its own `previous`, so a node shows by itself whether it is queued.
///
/// Its methods take a node that is in this list, or else has no `previous` and is in no list. That
/// node must meet the invariant for as long as it is in the list.
pub(super) struct List<T> {
    front: Link<T>,
    back: Link<T>,
    len: usize,
}

#[allow(clippy::missing_safety_doc)] // The type states the one condition.
impl<T> List<T> {
    pub(super) fn new() -> Self {
        Self {
            front: None,
            back: None,
            len: 0,
        }
    }

    pub(super) fn front(&self) -> Link<T> {
        self.front
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Does nothing if it is in the list already.
    #[inline]
    pub(super) unsafe fn push_back(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: The caller answers for `node`, and the other is the end of this list.
        unsafe {
            if !is_queued(node) {
                self.insert(self.back, node, None);
            }
        }
    }

    pub(super) unsafe fn move_to_front(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: The caller answers for `node`, and the other is the start of this list.
        unsafe {
            self.remove(node);
            self.insert(None, node, self.front);
        }
    }

    /// Does nothing if it is not in the list.
    #[inline]
    pub(super) unsafe fn remove(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: It is alive, and so are its neighbours if it is in this list.
        unsafe {
            if let Some(previous) = (*node.as_ptr()).previous.take() {
                self.join((previous != node).then_some(previous), node.as_ref().next);
                self.len = self.len.wrapping_sub(1);
            }
        }
    }

    /// Appends the nodes that `next` leads to from `chain`, and returns how many there are. None may
    /// be in the list.
    #[inline]
    pub(super) unsafe fn append(&mut self, chain: Link<T>) -> usize {
        let Some(mut back) = chain else {
            return 0;
        };
        let mut count = 1usize;
        // SAFETY: The caller answers for the chain, and the other node is the end of this list.
        unsafe {
            self.join(self.back, chain);
            while let Some(node) = back.as_ref().next {
                (*node.as_ptr()).previous = Some(back);
                (back, count) = (node, count.wrapping_add(1));
            }
        }
        (self.back, self.len) = (Some(back), self.len.wrapping_add(count));
        count
    }

    /// `node` must not be in the list, and the other two must be adjacent in it.
    #[inline]
    unsafe fn insert(&mut self, previous: Link<T>, node: NonNull<Node<T>>, next: Link<T>) {
        // SAFETY: All three are alive, by the caller's promise and the type invariant.
        unsafe {
            self.join(previous, Some(node));
            self.join(Some(node), next);
        }
        self.len = self.len.wrapping_add(1);
    }

    /// Makes `second` follow `first`, where `None` stands for an end of the list.
    ///
    /// # Safety
    ///
    /// Both must be alive, and not borrowed.
    #[inline]
    unsafe fn join(&mut self, first: Link<T>, second: Link<T>) {
        match first {
            // SAFETY: The caller promises that it is alive.
            Some(first) => unsafe { (*first.as_ptr()).next = second },
            None => self.front = second,
        }
        match second {
            // SAFETY: The caller promises that it is alive.
            Some(second) => unsafe { (*second.as_ptr()).previous = first.or(Some(second)) },
            None => self.back = first,
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The queue: a doubly linked list of nodes, which keeps their `is_queued` true.

use super::{Link, Node};
use core::ptr::NonNull;

/// # Invariants
///
/// Every node in the list is alive, and is reached only through the owner of `self`.
pub(super) struct List<T> {
    front: Link<T>,
    back: Link<T>,
}

impl<T> List<T> {
    pub(super) fn new() -> Self {
        Self {
            front: None,
            back: None,
        }
    }

    pub(super) fn front(&self) -> Link<T> {
        self.front
    }

    /// # Safety
    ///
    /// `node` must be in no list, and must meet the type's invariant until it is removed.
    #[inline]
    pub(super) unsafe fn push_back(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: The caller answers for `node`, and the other is the end of this list.
        unsafe { self.insert(self.back, node, None) }
    }

    /// # Safety
    ///
    /// As for [`Self::push_back`].
    pub(super) unsafe fn push_front(&mut self, node: NonNull<Node<T>>) {
        // SAFETY: The caller answers for `node`, and the other is the start of this list.
        unsafe { self.insert(None, node, self.front) }
    }

    /// # Safety
    ///
    /// `node` must be in this list.
    #[inline]
    pub(super) unsafe fn remove(&mut self, node: NonNull<Node<T>>) {
        let node = node.as_ptr();
        // SAFETY: It and its neighbours are in this list, and so alive.
        unsafe {
            self.join((*node).previous, (*node).next);
            (*node).is_queued = false;
        }
    }

    /// # Safety
    ///
    /// As for [`Self::push_back`], and the other two must be adjacent in this list.
    #[inline]
    unsafe fn insert(&mut self, previous: Link<T>, node: NonNull<Node<T>>, next: Link<T>) {
        // SAFETY: All three are alive, by the caller's promise and the type invariant.
        unsafe {
            self.join(previous, Some(node));
            self.join(Some(node), next);
            (*node.as_ptr()).is_queued = true;
        }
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
            Some(second) => unsafe { (*second.as_ptr()).previous = first },
            None => self.back = first,
        }
    }
}

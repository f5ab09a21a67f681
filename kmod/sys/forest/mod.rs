// SPDX-License-Identifier: GPL-2.0

//! Nodes that each have a unique key, sit in one of a few interval trees, and may be in one queue.
//!
//! One allocation holds all of a node's links. Nothing here allocates or sleeps but
//! [`Detached::new`] and the destructors, so a notifier can use the rest.

mod keys;
mod list;

use super::{boxed, interval, reschedule, Box, Result};
use crate::span::Span;
use core::ptr::NonNull;
use keys::Keys;
use list::List;

/// Tree numbers are taken modulo this.
const TREES: usize = 4;

type Link<T> = Option<NonNull<Node<T>>>;

#[derive(Default)]
#[repr(C)]
struct Node<T> {
    /// It comes first, so a pointer to it is a pointer to the node.
    interval: interval::Node,
    key: u64,
    /// They belong to [`Keys`].
    children: [Link<T>; 2],
    /// These two belong to [`List`].
    previous: Link<T>,
    next: Link<T>,
    value: T,
    tree: u8,
    is_queued: bool,
}

/// The memory for a node that is in no forest.
pub(crate) struct Detached<T>(Box<Node<T>>);

// SAFETY: It owns its node, whose leftover links are never followed.
unsafe impl<T: Send> Send for Detached<T> {}

impl<T: Default> Detached<T> {
    pub(crate) fn new() -> Result<Self> {
        boxed(Node::default()).map(Self)
    }
}

/// # Invariants
///
/// - The forest owns exactly the nodes in `keys`, each of which came from `Box::into_raw`.
/// - Each of them is in the one tree that its `tree` names, and in `queue` if `is_queued`.
/// - The trees and the queue hold no other node.
pub(crate) struct Forest<T> {
    keys: Keys<T>,
    trees: [interval::Tree; TREES],
    queue: List<T>,
    len: usize,
    queued: usize,
}

// SAFETY: Its pointers lead only to the nodes that it owns.
unsafe impl<T: Send> Send for Forest<T> {}

impl<T> Forest<T> {
    pub(crate) fn new() -> Self {
        Self {
            keys: Keys::new(),
            trees: Default::default(),
            queue: List::new(),
            len: 0,
            queued: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued
    }

    #[allow(clippy::indexing_slicing)] // The index is reduced to the array's length.
    fn tree(&mut self, tree: u8) -> &mut interval::Tree {
        &mut self.trees[usize::from(tree) % TREES]
    }

    /// The place for a node with `key`, unless there is one already.
    #[inline]
    pub(crate) fn vacancy(&mut self, key: u64) -> Option<Vacancy<'_, T>> {
        let Self {
            keys,
            trees: [tree, ..],
            len,
            ..
        } = self;
        let place = keys.place(key);
        place.is_none().then_some(Vacancy {
            place,
            tree,
            len,
            key,
        })
    }

    #[inline]
    pub(crate) fn get(&mut self, key: u64) -> Option<Entry<'_, T>> {
        let node = (*self.keys.place(key))?;
        // INVARIANT: It is in `keys`.
        Some(Entry { forest: self, node })
    }

    /// Takes a node out of its tree and the queue.
    #[inline]
    pub(crate) fn remove(&mut self, key: u64) -> Option<Detached<T>> {
        let node = self.keys.remove(key)?;
        // INVARIANT: It is ours until the end of this function.
        let mut entry = Entry { forest: self, node };
        entry.dequeue();
        // SAFETY: The node is alive, and in the tree that it names.
        unsafe { interval::remove(node.as_ptr().cast(), self.tree(node.as_ref().tree)) };
        self.len = self.len.wrapping_sub(1);
        // SAFETY: It came from `Box::into_raw`, and nothing links to it any more.
        Some(Detached(unsafe { Box::from_raw(node.as_ptr()) }))
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<Entry<'_, T>> {
        let node = self.queue.front()?;
        // INVARIANT: It is in our queue, so it is ours.
        let mut entry = Entry { forest: self, node };
        entry.dequeue();
        Some(entry)
    }

    #[inline]
    fn first(&mut self, tree: u8, span: Span) -> Link<T> {
        let tree = self.tree(tree);
        if interval::is_empty(tree) {
            return None;
        }
        // SAFETY: The tree's nodes are alive, by the type invariant.
        NonNull::new(unsafe { interval::first(tree, span.first, span.last) }.cast())
    }

    pub(crate) fn overlaps(&mut self, tree: u8, span: Span) -> bool {
        self.first(tree, span).is_some()
    }

    /// Calls `visitor` once for each node of `tree` that overlaps `span`, in address order.
    #[inline]
    pub(crate) fn visit(&mut self, tree: u8, span: Span, mut visitor: impl FnMut(Entry<'_, T>)) {
        let mut next = self.first(tree, span);
        while let Some(node) = next {
            // SAFETY: It is still in the tree: a visitor can move only the node that it is given.
            let after = unsafe { interval::next(node.as_ptr().cast(), span.first, span.last) };
            next = NonNull::new(after.cast());
            // INVARIANT: It is in our tree, so it is ours.
            visitor(Entry { forest: self, node });
        }
    }
}

impl<T> Drop for Forest<T> {
    fn drop(&mut self) {
        while let Some(node) = self.keys.remove_any() {
            // SAFETY: It came from `Box::into_raw`, and the trees and the queue are not used again.
            drop(unsafe { Box::from_raw(node.as_ptr()) });
            reschedule();
        }
    }
}

/// A key that no node has.
///
/// # Invariants
///
/// `place` is the empty place for `key` in a forest, whose first tree and length the others are.
pub(crate) struct Vacancy<'a, T> {
    place: &'a mut Link<T>,
    tree: &'a mut interval::Tree,
    len: &'a mut usize,
    key: u64,
}

impl<T: Default> Vacancy<'_, T> {
    /// Adds a node with the default value to tree 0.
    #[inline]
    pub(crate) fn fill(self, Detached(mut node): Detached<T>, span: Span) {
        (node.interval.start, node.interval.last) = (span.first, span.last);
        (node.key, node.children) = (self.key, [None; 2]);
        (node.value, node.tree, node.is_queued) = (T::default(), 0, false);
        let node = Box::into_raw(node);
        // SAFETY: The node is in no tree, and stays where it is while the forest owns it.
        unsafe { interval::insert(node.cast(), self.tree) };
        *self.place = NonNull::new(node);
        *self.len = self.len.wrapping_add(1);
    }
}

/// Exclusive access to one node.
///
/// # Invariants
///
/// `forest` owns `node`.
pub(crate) struct Entry<'a, T> {
    forest: &'a mut Forest<T>,
    node: NonNull<Node<T>>,
}

impl<T> Entry<'_, T> {
    fn node(&self) -> &Node<T> {
        // SAFETY: The node belongs to the forest, which we have borrowed exclusively.
        unsafe { self.node.as_ref() }
    }

    pub(crate) fn value(&mut self) -> &mut T {
        // SAFETY: The node belongs to the forest, which we have borrowed exclusively.
        unsafe { &mut (*self.node.as_ptr()).value }
    }

    pub(crate) fn key(&self) -> u64 {
        self.node().key
    }

    pub(crate) fn span(&self) -> Span {
        let interval = &self.node().interval;
        Span {
            first: interval.start,
            last: interval.last,
        }
    }

    #[inline]
    pub(crate) fn move_to(&mut self, tree: u8) {
        let (node, old, tree) = (self.node.as_ptr(), self.node().tree, tree % TREES as u8);
        if old != tree {
            // SAFETY: The node is ours, so it is alive, and in the tree that it names.
            unsafe {
                interval::remove(node.cast(), self.forest.tree(old));
                interval::insert(node.cast(), self.forest.tree(tree));
                (*node).tree = tree;
            }
        }
    }

    /// Appends the node to the queue. Returns false if it was there already.
    #[inline]
    pub(crate) fn push_back(&mut self) -> bool {
        let is_new = !self.node().is_queued;
        if is_new {
            // SAFETY: The node is in no list, and `remove` dequeues it before letting it go.
            unsafe { self.forest.queue.push_back(self.node) };
            self.forest.queued = self.forest.queued.wrapping_add(1);
        }
        is_new
    }

    /// Puts the node at the head of the queue, whether or not it was queued.
    pub(crate) fn move_to_front(&mut self) {
        self.dequeue();
        // SAFETY: The node is in no list, and `remove` dequeues it before letting it go.
        unsafe { self.forest.queue.push_front(self.node) };
        self.forest.queued = self.forest.queued.wrapping_add(1);
    }

    #[inline]
    fn dequeue(&mut self) {
        if self.node().is_queued {
            // SAFETY: A queued node of this forest is in this forest's queue.
            unsafe { self.forest.queue.remove(self.node) };
            self.forest.queued = self.forest.queued.wrapping_sub(1);
        }
    }
}

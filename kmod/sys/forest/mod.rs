// SPDX-License-Identifier: GPL-2.0

//! Nodes that are each found by a unique key and by a span, and that may be in one queue.
//!
//! Nothing here allocates or sleeps but [`Block::new`] and the destructors, so a notifier can use
//! the rest.

mod keys;
mod list;
mod pool;
pub(super) mod tree;

use super::{tree_insert, tree_remove};
use crate::span::Span;
use core::ptr::NonNull;
use keys::Keys;
use list::List;
pub(crate) use pool::Block;
use pool::Pool;
use tree::{Interval, Start, Tree, Walk, EMPTY_STACK};

type Link<T> = Option<NonNull<Node<T>>>;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Node<T> {
    /// It comes first, so a pointer to it is a pointer to the node.
    interval: Interval,
    key: u64,
    /// They belong to [`Keys`].
    children: [Link<T>; 2],
    /// These two belong to [`List`], or to [`Pool`].
    previous: Link<T>,
    next: Link<T>,
    value: T,
}

/// The most that one call of [`Forest::visit`] does.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub(crate) visits: usize,
    /// Steps down the tree. It may take two descents more, so it always visits one node.
    pub(crate) steps: usize,
}

/// Why a node was not added.
#[derive(PartialEq, Eq)]
pub(crate) enum Refusal {
    KeyInUse,
    /// The forest needs another [`Block`].
    NoRoom,
}

/// # Invariants
///
/// `keys` and `tree` hold exactly the nodes that have been taken from `pool`, and `queue` holds
/// only some of those.
pub(crate) struct Forest<T> {
    keys: Keys<T>,
    tree: Tree,
    queue: List<T>,
    pool: Pool<T>,
    len: usize,
    /// The greatest distance from first to last of any span that it has held.
    longest: usize,
}

// SAFETY: Its pointers lead only to the nodes that it owns.
unsafe impl<T: Send> Send for Forest<T> {}

impl<T> Forest<T> {
    pub(crate) fn new() -> Self {
        Self {
            keys: Keys::new(),
            tree: Tree::default(),
            queue: List::new(),
            pool: Pool::new(),
            len: 0,
            longest: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn queued(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn grow(&mut self, block: Block<T>) {
        self.pool.add(block);
    }

    #[inline]
    pub(crate) fn insert(&mut self, key: u64, span: Span, value: T) -> Result<(), Refusal> {
        let place @ None = self.keys.place(key) else {
            return Err(Refusal::KeyInUse);
        };
        let mut node = self.pool.take().ok_or(Refusal::NoRoom)?;
        // SAFETY: The pool has just handed it out, so it is alive and nothing else links to it.
        let fresh = unsafe { node.as_mut() };
        (fresh.interval.start, fresh.interval.last) = (span.first, span.last);
        (fresh.key, fresh.children, fresh.previous, fresh.value) = (key, [None; 2], None, value);
        *place = Some(node);
        self.longest = self.longest.max(span.last.wrapping_sub(span.first));
        // SAFETY: The node is in no tree, and stays in place for as long as the pool.
        unsafe { tree_insert(node.as_ptr().cast(), &mut self.tree) };
        self.len = self.len.wrapping_add(1);
        Ok(())
    }

    #[inline]
    pub(crate) fn get(&mut self, key: u64) -> Option<Entry<'_, T>> {
        let node = (*self.keys.place(key))?;
        // INVARIANT: It is in `keys`.
        Some(Entry {
            queue: &mut self.queue,
            node,
        })
    }

    /// Returns whether there was such a node.
    #[inline]
    pub(crate) fn remove(&mut self, key: u64) -> bool {
        let Some(node) = self.keys.remove(key) else {
            return false;
        };
        // SAFETY: It was in `keys`, so it is in the tree, and in our queue or in none. After that
        // nothing links to it.
        unsafe {
            self.queue.remove(node);
            tree_remove(node.as_ptr().cast(), &mut self.tree);
            self.pool.give_back(node);
        }
        self.len = self.len.wrapping_sub(1);
        true
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<Entry<'_, T>> {
        let node = self.queue.front()?;
        // SAFETY: It is in our queue.
        unsafe { self.queue.remove(node) };
        // INVARIANT: It was in our queue, so it is ours.
        Some(Entry {
            queue: &mut self.queue,
            node,
        })
    }

    #[inline(always)]
    fn narrow(&self, span: Span) -> Option<NonNull<Interval>> {
        // SAFETY: The tree's nodes are the pool's, by the type invariant.
        unsafe { self.tree.narrow(span, self.longest) }
    }

    pub(crate) fn overlaps(&self, span: Span) -> bool {
        self.narrow(span).is_some()
    }

    /// Calls `visitor` for the nodes that overlap `span`, in address order. If `effort` runs out
    /// first, it returns the key of the next one, to pass as `from` to go on.
    #[inline(always)]
    pub(crate) fn visit(
        &mut self,
        span: Span,
        from: Option<u64>,
        effort: &Effort,
        mut visitor: impl FnMut(Entry<'_, T>),
    ) -> Option<u64> {
        let start = match from.and_then(|key| *self.keys.place(key)) {
            Some(node) => Start::From(node.cast()),
            None => Start::Below(self.narrow(span)?),
        };
        let (mut stack, mut visits) = (EMPTY_STACK, effort.visits);
        // SAFETY: The node is in our tree, and an entry gives no way to change the tree's links.
        let mut walk = unsafe { Walk::new(span, start, &mut stack) };
        while let Some(node) = walk.next() {
            // INVARIANT: It is in our tree, so it is ours.
            let entry = Entry {
                queue: &mut self.queue,
                node: node.cast(),
            };
            if visits == 0 {
                return Some(entry.key());
            }
            visits = if walk.steps > effort.steps {
                0
            } else {
                visits - 1
            };
            visitor(entry);
        }
        None
    }
}

/// Exclusive access to one node.
///
/// # Invariants
///
/// `node` is in use in the forest that has `queue`, and that forest is borrowed exclusively.
pub(crate) struct Entry<'a, T> {
    queue: &'a mut List<T>,
    node: NonNull<Node<T>>,
}

impl<T> Entry<'_, T> {
    fn node(&self) -> &Node<T> {
        // SAFETY: The node is alive, and only we can reach it, by the type invariant.
        unsafe { self.node.as_ref() }
    }

    pub(crate) fn value(&mut self) -> &mut T {
        // SAFETY: The node is alive, and only we can reach it, by the type invariant.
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

    /// Appends the node to the queue. Returns false if it was there already.
    #[inline]
    pub(crate) fn push_back(&mut self) -> bool {
        // SAFETY: The node is this queue's forest's, which dequeues it before letting it go.
        unsafe { self.queue.push_back(self.node) }
    }

    /// Puts the node at the head of the queue, whether or not it was queued.
    pub(crate) fn move_to_front(&mut self) {
        // SAFETY: The node is this queue's forest's, which dequeues it before letting it go.
        unsafe { self.queue.move_to_front(self.node) }
    }
}

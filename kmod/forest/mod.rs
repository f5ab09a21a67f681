// SPDX-License-Identifier: GPL-2.0

//! Nodes that are each found by a unique key and by a span, and that may be in one queue.
//!
//! Nothing here allocates or sleeps but [`Block::new`] and the destructors, so a notifier can use
//! the rest.

mod keys;
mod list;
mod pool;
mod sort;
mod tree;

use crate::span::Span;
use core::ptr::NonNull;
use keys::Keys;
use list::List;
use pool::Pool;
pub(crate) use pool::{Block, Swept};
use tree::{Interval, Tree};
pub(crate) use tree::{Rank, Scratch};

type Link<T> = Option<NonNull<Node<T>>>;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Node<T> {
    /// It comes first, so a pointer to it is a pointer to the node.
    interval: Interval,
    /// They belong to [`Keys`].
    children: [Link<T>; 2],
    /// These two belong to [`List`], or to [`Pool`].
    previous: Link<T>,
    next: Link<T>,
    value: T,
}

/// What [`Forest::queue_overlaps`] found.
pub(crate) enum Found {
    None,
    /// `queued` is how many of them were new to the queue.
    All {
        queued: usize,
    },
    TooMany {
        queued: usize,
    },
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
}

// SAFETY: Its pointers lead only to the nodes that it owns.
unsafe impl<T: Send> Send for Forest<T> {}

impl<T> Forest<T> {
    pub(crate) fn new() -> Self {
        Self {
            keys: Keys::new(),
            tree: Tree::new(),
            queue: List::new(),
            pool: Pool::new(),
            len: 0,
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

    /// Whether most of its blocks may be unused.
    #[inline]
    pub(crate) fn is_sparse(&self) -> bool {
        self.pool.is_sparse(self.len)
    }

    /// Takes one short step of a search for unused blocks, if it is sparse. Until the search is
    /// over, there may be no room for new nodes.
    pub(crate) fn sweep(&mut self) -> Swept<T> {
        self.pool.sweep(self.len)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, key: u64, span: Span, value: T) -> Result<(), Refusal> {
        let place @ None = self.keys.place(key) else {
            return Err(Refusal::KeyInUse);
        };
        let mut node = self.pool.take().ok_or(Refusal::NoRoom)?;
        // SAFETY: The pool has just handed it out, so it is alive and nothing else links to it.
        let fresh = unsafe { node.as_mut() };
        fresh.interval.set(key, span);
        (fresh.children, fresh.previous, fresh.value) = ([None; 2], None, value);
        *place = Some(node);
        // SAFETY: Its key is new, it is in no tree, and it stays in place until it is given back.
        unsafe { self.tree.insert(node.cast()) };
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
            self.tree.remove(node.cast());
            self.pool.give_back(node);
        }
        self.len = self.len.wrapping_sub(1);
        true
    }

    #[inline]
    pub(crate) fn front(&mut self) -> Option<Entry<'_, T>> {
        // INVARIANT: It is in our queue, so it is ours.
        Some(Entry {
            node: self.queue.front()?,
            queue: &mut self.queue,
        })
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

    /// Queues the nodes that overlap `span`, by start and then by key, and shows each to
    /// `visitor`. Those that were queued already keep their places. It stops after `most`.
    #[inline(always)]
    pub(crate) fn queue_overlaps(
        &mut self,
        span: Span,
        mut most: usize,
        scratch: &mut Scratch,
        mut visitor: impl FnMut(Span, &mut T),
    ) -> Found {
        let Some(overlaps) = self.tree.overlaps(span) else {
            return Found::None;
        };
        let (queue, mut chain, mut queued) = (&mut self.queue, None, 0usize);
        let is_complete = overlaps.all(scratch, |node| {
            let Some(fewer) = most.checked_sub(1) else {
                return false;
            };
            most = fewer;
            let node = node.cast::<Node<T>>();
            // SAFETY: It is in our tree, so it is ours. Outside the queue, its `next` is unused.
            unsafe {
                if !queue.contains(node) {
                    (*node.as_ptr()).next = chain.replace(node);
                    queued = queued.wrapping_add(1);
                }
                visitor(node.as_ref().interval.span(), &mut (*node.as_ptr()).value);
            }
            true
        });
        // SAFETY: The chain has that many of our nodes, each once, and none from the queue.
        unsafe {
            if is_complete && queued > 1 {
                chain = sort::sort(chain);
            }
            queue.append(chain, queued);
        }
        if is_complete {
            Found::All { queued }
        } else {
            Found::TooMany { queued }
        }
    }

    /// The first node that overlaps `span` and whose rank is not below `from`.
    pub(crate) fn first_from(&mut self, span: Span, from: Rank) -> Option<Entry<'_, T>> {
        // INVARIANT: It is in our tree, so it is ours.
        Some(Entry {
            node: self.tree.first_from(span, from)?.cast(),
            queue: &mut self.queue,
        })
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
        self.node().interval.key
    }

    pub(crate) fn span(&self) -> Span {
        self.node().interval.span()
    }

    pub(crate) fn rank(&self) -> Rank {
        self.node().interval.rank()
    }

    /// Appends the node to the queue, unless it is there already.
    #[inline]
    pub(crate) fn push_back(&mut self) {
        // SAFETY: The node is this queue's forest's, which dequeues it before letting it go.
        unsafe { self.queue.push_back(self.node) }
    }

    /// Puts the node at the head of the queue, whether or not it was queued.
    pub(crate) fn move_to_front(&mut self) {
        // SAFETY: The node is this queue's forest's, which dequeues it before letting it go.
        unsafe { self.queue.move_to_front(self.node) }
    }
}

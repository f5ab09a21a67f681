// SPDX-License-Identifier: GPL-2.0

//! Nodes that each sit in one of a few interval trees, and optionally in one queue.
//!
//! Nothing here but [`Detached::new`] allocates or sleeps, so a notifier can use it.
//!
//! C header: `include/linux/interval_tree.h`

use super::GFP_CHARGED;
use crate::span::Span;
use core::{cell::UnsafeCell, mem::ManuallyDrop, ptr::NonNull};
use kernel::{
    bindings, container_of,
    list::{
        impl_list_arc_safe, impl_list_item, AtomicTracker, List, ListArc, ListLinks, TryNewListArc,
    },
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, ArcBorrow,
    },
    types::Opaque,
};

/// Tree numbers are taken modulo this.
const TREES: usize = 4;

/// # Invariants
///
/// `interval` and `contents` belong to the node's [`Detached`], or else to the [`Forest`] that
/// it is in.
#[pin_data]
struct Node<T> {
    #[pin]
    interval: Opaque<bindings::interval_tree_node>,
    #[pin]
    links: ListLinks,
    #[pin]
    tracker: AtomicTracker,
    /// The number of the tree that it is in, and the user's value.
    contents: UnsafeCell<(u8, T)>,
}

// SAFETY: The raw pointers in `interval` are tied to no thread.
unsafe impl<T: Send> Send for Node<T> {}
// SAFETY: The cells have one owner at a time, by the type invariant.
unsafe impl<T: Send> Sync for Node<T> {}

impl_list_arc_safe! {
    impl{T} ListArcSafe<0> for Node<T> { tracked_by tracker: AtomicTracker; }
}
impl_list_item! {
    impl{T} ListItem<0> for Node<T> { using ListLinks { self.links }; }
}

/// A node that is in no forest.
///
/// # Invariants
///
/// It is the only reference to the node.
pub(crate) struct Detached<T>(Arc<Node<T>>);

impl<T: Default> Detached<T> {
    pub(crate) fn new() -> Result<Self> {
        let node = pin_init!(Node {
            interval: Opaque::zeroed(),
            links <- ListLinks::new(),
            tracker <- AtomicTracker::new(),
            contents: UnsafeCell::new((0, T::default())),
        });
        Arc::pin_init(node, GFP_CHARGED).map(Self)
    }
}

/// Names a node in a forest. Dropping it, rather than removing the node, leaks the node.
///
/// # Invariants
///
/// A node that it holds is in the forest whose id is `forest`, and has no other key.
pub(crate) struct Key<T> {
    node: Option<ManuallyDrop<Arc<Node<T>>>>,
    forest: u64,
}

impl<T> Key<T> {
    /// Moves the key out, and leaves one that names nothing.
    pub(crate) fn take(&mut self) -> Self {
        Self {
            node: self.node.take(),
            forest: self.forest,
        }
    }
}

/// # Invariants
///
/// - No other forest has ever had this `id`.
/// - Each node is in exactly the tree that its contents name, and its [`Key`] keeps it alive.
/// - A node is either in `queue` or in no list.
pub(crate) struct Forest<T> {
    id: u64,
    roots: [bindings::rb_root_cached; TREES],
    queue: List<Node<T>>,
    len: usize,
    queued: usize,
}

// SAFETY: The roots point only to nodes, which are `Send` and `Sync`.
unsafe impl<T: Send> Send for Forest<T> {}

impl<T> Forest<T> {
    pub(crate) fn new() -> Self {
        static NEXT_ID: Atomic<u64> = Atomic::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            roots: Default::default(),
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
    fn root(&mut self, tree: u8) -> &mut bindings::rb_root_cached {
        &mut self.roots[usize::from(tree) % TREES]
    }

    /// Adds a node to tree 0.
    #[inline]
    pub(crate) fn insert(&mut self, node: Detached<T>, span: Span, value: T) -> Key<T> {
        let node = node.0;
        // SAFETY: A `Detached` is the only reference to its node.
        let interval = unsafe { &mut *node.interval.get() };
        (interval.start, interval.last) = (span.first, span.last);
        // SAFETY: As above.
        unsafe { *node.contents.get() = (0, value) };
        // SAFETY: The node is pinned and in no tree, and the key keeps it alive.
        unsafe { bindings::interval_tree_insert(node.interval.get(), self.root(0)) };
        self.len += 1;
        Key {
            node: Some(ManuallyDrop::new(node)),
            forest: self.id,
        }
    }

    /// Takes a node out of its tree and the queue. Returns `None` for another forest's key.
    #[inline]
    pub(crate) fn remove(&mut self, key: Key<T>) -> Option<Detached<T>> {
        let mut entry = self.get(&key)?;
        entry.dequeue();
        let tree = entry.contents().0;
        let node = ManuallyDrop::into_inner(key.node?);
        // SAFETY: The node is ours, so it is in the tree that its contents name.
        unsafe { bindings::interval_tree_remove(node.interval.get(), self.root(tree)) };
        self.len -= 1;
        // INVARIANT: The key and the queue held the only references.
        Some(Detached(node))
    }

    /// Returns `None` for another forest's key.
    #[inline]
    pub(crate) fn get(&mut self, key: &Key<T>) -> Option<Entry<'_, T>> {
        let node = key.node.as_ref().filter(|_| key.forest == self.id)?;
        // INVARIANT: The ids match, so the node is ours.
        Some(Entry {
            node: Arc::as_ptr(node),
            forest: self,
        })
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<Entry<'_, T>> {
        let node = self.queue.pop_front()?.into_arc();
        self.queued -= 1;
        // INVARIANT: It was in our queue, so it is ours.
        Some(Entry {
            node: Arc::as_ptr(&node),
            forest: self,
        })
    }

    #[inline]
    fn first(&mut self, tree: u8, span: Span) -> Option<NonNull<bindings::interval_tree_node>> {
        let root = self.root(tree);
        if root.rb_root.rb_node.is_null() {
            return None;
        }
        // SAFETY: The tree's nodes are alive, by the type invariant.
        NonNull::new(unsafe { bindings::interval_tree_iter_first(root, span.first, span.last) })
    }

    pub(crate) fn overlaps(&mut self, tree: u8, span: Span) -> bool {
        self.first(tree, span).is_some()
    }

    /// Calls `visitor` once for each node of `tree` that overlaps `span`, in address order.
    #[inline]
    pub(crate) fn visit(&mut self, tree: u8, span: Span, mut visitor: impl FnMut(Entry<'_, T>)) {
        let mut next = self.first(tree, span);
        while let Some(interval) = next {
            let interval = interval.as_ptr();
            // SAFETY: It is still in the tree: a visitor can move only the node that it is given.
            let after =
                unsafe { bindings::interval_tree_iter_next(interval, span.first, span.last) };
            next = NonNull::new(after);
            // SAFETY: Everything in our trees is that field of a `Node<T>`.
            let node = unsafe { container_of!(Opaque::cast_from(interval), Node<T>, interval) };
            // INVARIANT: It is in our tree, so it is ours.
            visitor(Entry { forest: self, node });
        }
    }
}

/// Exclusive access to one node.
///
/// # Invariants
///
/// `node` points into an `Arc`, and is in `forest`.
pub(crate) struct Entry<'a, T> {
    forest: &'a mut Forest<T>,
    node: *const Node<T>,
}

impl<'a, T> Entry<'a, T> {
    fn node(&self) -> ArcBorrow<'a, Node<T>> {
        // SAFETY: By the type invariant it is in an `Arc`, which its key keeps alive for as long
        // as the forest is borrowed.
        unsafe { ArcBorrow::from_raw(self.node) }
    }

    fn contents(&mut self) -> &mut (u8, T) {
        // SAFETY: The contents belong to the forest, which we have borrowed exclusively.
        unsafe { &mut *self.node().contents.get() }
    }

    pub(crate) fn value(&mut self) -> &mut T {
        &mut self.contents().1
    }

    pub(crate) fn span(&self) -> Span {
        // SAFETY: The interval belongs to the forest, which we have borrowed exclusively.
        let interval = unsafe { &*self.node().interval.get() };
        Span {
            first: interval.start,
            last: interval.last,
        }
    }

    #[inline]
    pub(crate) fn move_to(&mut self, tree: u8) {
        let tree = tree % TREES as u8;
        let old = core::mem::replace(&mut self.contents().0, tree);
        if old != tree {
            let interval = self.node().interval.get();
            // SAFETY: The node is in the tree that its contents named.
            unsafe { bindings::interval_tree_remove(interval, self.forest.root(old)) };
            // SAFETY: The node is pinned, alive, and now in no tree.
            unsafe { bindings::interval_tree_insert(interval, self.forest.root(tree)) };
        }
    }

    /// Appends the node to the queue. Returns false if it was there already.
    #[inline]
    pub(crate) fn push_back(&mut self) -> bool {
        let Some(item) = ListArc::try_from_arc_borrow(self.node()) else {
            return false;
        };
        self.forest.queue.push_back(item);
        self.forest.queued += 1;
        true
    }

    /// Puts the node at the head of the queue, whether or not it was queued.
    pub(crate) fn move_to_front(&mut self) {
        self.dequeue();
        if let Some(item) = ListArc::try_from_arc_borrow(self.node()) {
            self.forest.queue.push_front(item);
            self.forest.queued += 1;
        }
    }

    #[inline]
    fn dequeue(&mut self) {
        let node = self.node();
        // SAFETY: A node of this forest is in its queue or in no list.
        if unsafe { self.forest.queue.remove(&node) }.is_some() {
            self.forest.queued -= 1;
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The trees that hold an address space's regions.
//!
//! Each node belongs to a *group*, which stands for an open file. A group finds its nodes by a unique
//! key, and has a queue that some of them are in. One tree finds the nodes of all groups by their
//! spans, so a search costs the same for any number of groups.
//!
//! Only constructors and destructors allocate or sleep, so a notifier can use the rest.

mod keys;
mod list;
mod overlaps;
mod pool;
mod sort;
mod table;
mod tree;

use crate::{
    span::Span,
    sys::{self, Box, Slice},
};
use core::ptr::NonNull;
use list::List;
use overlaps::Batch;
pub(crate) use pool::{Block, Trimmed, BLOCK_NODES};
pub(crate) use table::Table;
pub(crate) use tree::Rank;
use tree::{Interval, Scratch, Tree};

type Link<T> = Option<NonNull<Node<T>>>;

/// The position of a group in its forest.
pub(crate) type GroupId = u16;

#[derive(Default)]
#[repr(C)]
struct Node<T> {
    /// It comes first, so a pointer to it is a pointer to the node.
    interval: Interval,
    /// The tree reads it here, just after the interval.
    group: GroupId,
    value: T,
    /// They belong to the keys.
    children: [Link<T>; 2],
    /// These two belong to the queue, or to the pool.
    previous: Link<T>,
    next: Link<T>,
}

/// Why a node was not added.
#[derive(PartialEq, Eq)]
pub(crate) enum Refusal {
    KeyInUse,
    /// The group needs another [`Block`].
    NoRoom,
}

/// # Invariants
///
/// `queue` holds only nodes of `table`. Outside a search, `batch` is empty.
pub(crate) struct Group<T, G> {
    table: Table<T>,
    queue: List<T>,
    batch: Batch<T>,
    pub(crate) data: G,
}

// SAFETY: Its pointers lead only to the nodes that it owns.
unsafe impl<T: Send, G: Send> Send for Group<T, G> {}

impl<T, G> Group<T, G> {
    pub(crate) fn new(data: G) -> sys::Result<Box<Self>> {
        sys::boxed(Self {
            table: Table::new(),
            queue: List::new(),
            batch: Batch::new(),
            data,
        })
    }
}

/// Room for a forest's groups.
pub(crate) type Groups<T, G> = Slice<Option<Box<Group<T, G>>>>;

/// # Invariants
///
/// `tree` holds exactly the nodes of the groups' tables. Each has the position of its group.
pub(crate) struct Forest<T, G> {
    tree: Tree,
    groups: Groups<T, G>,
    scratch: Scratch,
}

// SAFETY: Its pointers lead only to the nodes that it owns.
unsafe impl<T: Send, G: Send> Send for Forest<T, G> {}

impl<T, G> Forest<T, G> {
    pub(crate) fn new() -> sys::Result<Self> {
        Ok(Self {
            tree: Tree::new(),
            groups: sys::defaults(1)?,
            scratch: Scratch::new()?,
        })
    }

    /// Takes the group out of `group`, unless there is no room for it or it has nodes.
    pub(crate) fn add_group(&mut self, group: &mut Option<Box<Group<T, G>>>) -> Option<GroupId> {
        let mut places = (0..=GroupId::MAX).zip(self.groups.iter_mut());
        let (id, place) = places.find(|(_, place)| place.is_none())?;
        *place = group.take_if(|group| group.table.len() == 0);
        place.is_some().then_some(id)
    }

    pub(crate) fn room_for_groups(&self) -> usize {
        self.groups.len()
    }

    /// Moves the groups to `room`, which must be empty, if that is larger.
    pub(crate) fn move_groups(&mut self, mut room: Groups<T, G>) {
        if room.len() > self.groups.len() {
            let pairs = room.iter_mut().zip(self.groups.iter_mut());
            pairs.for_each(|(new, old)| *new = old.take());
            self.groups = room;
        }
    }

    /// Takes a group out, if it has no nodes or all of them. The caller drops the result where it
    /// may sleep.
    pub(crate) fn take_group(&mut self, id: GroupId) -> Option<Box<Group<T, G>>> {
        if self.group(id)?.len() > 0 {
            let mut with_nodes = self.groups.iter().flatten().filter(|it| it.table.len() > 0);
            if with_nodes.nth(1).is_some() {
                return None;
            }
            self.tree = Tree::new();
        }
        self.groups.get_mut(usize::from(id))?.take()
    }

    #[inline]
    pub(crate) fn group(&mut self, id: GroupId) -> Option<GroupMut<'_, T, G>> {
        // INVARIANT: Both are ours.
        Some(GroupMut {
            group: self.groups.get_mut(usize::from(id))?.as_mut()?,
            tree: &mut self.tree,
            id,
        })
    }

    pub(crate) fn for_each_group(&mut self, mut visit: impl FnMut(&mut G)) {
        let groups = self.groups.iter_mut().flatten();
        groups.for_each(|group| visit(&mut group.data));
    }

    /// Of the nodes that hold `address` or a higher one, the last whose rank is below `bound`.
    pub(crate) fn last_below(&mut self, bound: Rank, address: usize) -> Option<Entry<'_, T>> {
        let node = self.tree.last_below(bound, address)?.cast::<Node<T>>();
        // SAFETY: It is in our tree, so it is alive.
        let id = unsafe { node.as_ref() }.group;
        let queue = &mut self.groups.get_mut(usize::from(id))?.as_mut()?.queue;
        // INVARIANT: The node is that group's.
        Some(Entry { queue, node })
    }
}

/// Exclusive access to one group.
///
/// # Invariants
///
/// `group` has the position `id` in the forest that has `tree`.
pub(crate) struct GroupMut<'a, T, G> {
    tree: &'a mut Tree,
    group: &'a mut Group<T, G>,
    id: GroupId,
}

impl<T, G> GroupMut<'_, T, G> {
    #[inline]
    pub(crate) fn data(&mut self) -> &mut G {
        &mut self.group.data
    }

    pub(crate) fn len(&self) -> usize {
        self.group.table.len()
    }

    pub(crate) fn queued(&self) -> usize {
        self.group.queue.len()
    }

    pub(crate) fn grow(&mut self, block: Block<T>) {
        self.group.table.grow(block);
    }

    /// Whether most of its blocks may be unused.
    #[inline]
    pub(crate) fn is_sparse(&self) -> bool {
        self.group.table.is_sparse()
    }

    /// Takes one short step of a search for unused blocks, if it is sparse. Until the search is
    /// over, there may be no room for new nodes.
    pub(crate) fn trim(&mut self) -> Trimmed<T> {
        self.group.table.trim()
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, key: u64, span: Span, value: T) -> Result<(), Refusal> {
        let node = self.group.table.link(key, span, value)?;
        // SAFETY: It is alive and in no tree, its key is new in its group, and it stays in place
        // until it is freed.
        unsafe {
            (*node.as_ptr()).group = self.id;
            self.tree.insert(node.cast());
        }
        Ok(())
    }

    /// Returns whether there was such a node.
    #[inline(always)]
    pub(crate) fn remove(&mut self, key: u64) -> bool {
        let Some(node) = self.group.table.unlink(key) else {
            return false;
        };
        // SAFETY: It was in the table, so it is in the tree, and in our queue or in none. After that
        // nothing links to it.
        unsafe {
            self.group.queue.remove(node);
            self.tree.remove(node.cast());
            self.group.table.free(node);
        }
        true
    }

    #[inline]
    pub(crate) fn get(&mut self, key: u64) -> Option<Entry<'_, T>> {
        self.group.table.node(key).map(|node| self.entry(node))
    }

    pub(crate) fn any(&mut self) -> Option<Entry<'_, T>> {
        let node = (self.len() > 0).then(|| self.group.table.any_node())??;
        Some(self.entry(node))
    }

    #[inline]
    pub(crate) fn front(&mut self) -> Option<Entry<'_, T>> {
        self.group.queue.front().map(|node| self.entry(node))
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<Entry<'_, T>> {
        let node = self.group.queue.front()?;
        // SAFETY: It is in our queue.
        unsafe { self.group.queue.remove(node) };
        Some(self.entry(node))
    }

    /// Every caller passes a node of this group.
    #[inline]
    fn entry(&mut self, node: NonNull<Node<T>>) -> Entry<'_, T> {
        let queue = &mut self.group.queue;
        Entry { queue, node }
    }
}

/// Exclusive access to one node.
///
/// # Invariants
///
/// `node` is in use in the group that has `queue`, and its forest is borrowed exclusively.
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
        // SAFETY: The node is alive, by the type invariant.
        unsafe { Rank::of(self.node.cast()) }
    }

    /// Appends the node to the queue, unless it is there already.
    #[inline]
    pub(crate) fn push_back(&mut self) {
        // SAFETY: The node is this queue's group's, which dequeues it before letting it go.
        unsafe { self.queue.push_back(self.node) }
    }

    /// Puts the node at the head of the queue, whether or not it was queued.
    pub(crate) fn move_to_front(&mut self) {
        // SAFETY: The node is this queue's group's, which dequeues it before letting it go.
        unsafe { self.queue.move_to_front(self.node) }
    }
}

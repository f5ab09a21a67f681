// SPDX-License-Identifier: GPL-2.0

//! A sorted list with the interface of the kernel's interval tree.
//!
//! Every function needs the nodes that it is given, and those in the list, to be alive.

#![allow(clippy::missing_safety_doc)] // They share the one condition above.

use core::ptr::{self, NonNull};

#[derive(Default)]
pub(crate) struct Node {
    next: Tree,
    pub(crate) start: usize,
    pub(crate) last: usize,
}

pub(crate) type Tree = Option<NonNull<Node>>;

pub(crate) fn is_empty(tree: &Tree) -> bool {
    tree.is_none()
}

/// The first link that leads to nothing, or to a node that `is_it` accepts.
unsafe fn find(mut link: *mut Tree, is_it: impl Fn(*mut Node) -> bool) -> *mut Tree {
    // SAFETY: The list's nodes are alive.
    while let Some(node) = unsafe { *link }.filter(|node| !is_it(node.as_ptr())) {
        // SAFETY: As above.
        link = unsafe { &raw mut (*node.as_ptr()).next };
    }
    link
}

pub(crate) unsafe fn insert(node: *mut Node, tree: *mut Tree) {
    // SAFETY: The node and the list's nodes are alive.
    unsafe {
        let link = find(tree, |other| (*other).start > (*node).start);
        (*node).next = link.replace(NonNull::new(node));
    }
}

pub(crate) unsafe fn remove(node: *mut Node, tree: *mut Tree) {
    // SAFETY: The node and the list's nodes are alive.
    let found = unsafe { find(tree, |other| other == node).replace((*node).next) };
    assert!(found.is_some(), "the node was not in that tree");
}

pub(crate) unsafe fn first(tree: *mut Tree, first: usize, last: usize) -> *mut Node {
    // SAFETY: The list's nodes are alive.
    let found = unsafe { *find(tree, |node| (*node).start <= last && first <= (*node).last) };
    found.map_or(ptr::null_mut(), NonNull::as_ptr)
}

pub(crate) unsafe fn next(node: *mut Node, from: usize, last: usize) -> *mut Node {
    // SAFETY: The node and the list's nodes are alive.
    unsafe { first(&raw mut (*node).next, from, last) }
}

// SPDX-License-Identifier: GPL-2.0

//! Stands in for the kernel's interval tree, by building a balanced one anew for each change.

use crate::sys::forest::tree::{Interval, Tree};
use core::ptr::NonNull;

type Link = Option<NonNull<Interval>>;

/// # Safety
///
/// `node` and the tree's nodes must be alive, and not borrowed.
pub(crate) unsafe fn tree_insert(node: *mut Interval, tree: &mut Tree) {
    // SAFETY: The caller promises both.
    unsafe {
        rebuild(tree, |all| {
            let place = all.partition_point(|&other| (*other).start <= (*node).start);
            all.insert(place, node);
        })
    }
}

/// # Safety
///
/// The tree's nodes must be alive, and not borrowed.
pub(crate) unsafe fn tree_remove(node: *mut Interval, tree: &mut Tree) {
    let remove = |all: &mut Vec<_>| {
        assert!(all.contains(&node), "the node is not in that tree");
        all.retain(|&other| other != node);
    };
    // SAFETY: The caller promises it.
    unsafe { rebuild(tree, remove) }
}

/// # Safety
///
/// The nodes, before and after `change`, must be alive and not borrowed.
unsafe fn rebuild(tree: &mut Tree, change: impl FnOnce(&mut Vec<*mut Interval>)) {
    let mut all = Vec::with_capacity(64);
    // SAFETY: The caller promises it.
    unsafe { flatten(tree.root, &mut all) };
    change(&mut all);
    // SAFETY: The caller promises it.
    tree.root = unsafe { balance(&all, 0) };
    tree.leftmost = all.first().copied().and_then(NonNull::new);
}

/// # Safety
///
/// As for [`rebuild`].
unsafe fn flatten(root: Link, all: &mut Vec<*mut Interval>) {
    if let Some(node) = root.map(NonNull::as_ptr) {
        // SAFETY: The caller promises it.
        unsafe {
            flatten((*node).left, all);
            all.push(node);
            flatten((*node).right, all);
        }
    }
}

/// # Safety
///
/// As for [`rebuild`].
unsafe fn balance(all: &[*mut Interval], parent: usize) -> Link {
    let (before, rest) = all.split_at(all.len() / 2);
    let (&node, after) = rest.split_first()?;
    // SAFETY: The caller promises it.
    unsafe {
        let [left, right] = [before, after].map(|half| balance(half, node as usize));
        let below = [left, right]
            .into_iter()
            .flatten()
            .map(|child| child.as_ref().subtree_last);
        let subtree_last = below.fold((*node).last, usize::max);
        // The low bit stands for the colour, which the walk must ignore.
        *node = Interval {
            parent: parent | 1,
            left,
            right,
            subtree_last,
            ..*node
        };
    }
    NonNull::new(node)
}

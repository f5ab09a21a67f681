// SPDX-License-Identifier: GPL-2.0

//! The kernel's interval tree. `shim.c` checks these layouts and prototypes against the kernel's.

/// `struct interval_tree_node`
#[derive(Default)]
#[repr(C)]
pub(crate) struct Node {
    rb: [usize; 3],
    pub(crate) start: usize,
    pub(crate) last: usize,
    subtree_last: usize,
}

/// `struct rb_root_cached`
#[derive(Default)]
#[repr(C)]
pub(crate) struct Tree {
    root: usize,
    leftmost: usize,
}

pub(crate) fn is_empty(tree: &Tree) -> bool {
    tree.root == 0
}

/// cbindgen:ignore
mod exported {
    use super::{Node, Tree};

    extern "C" {
        #[link_name = "interval_tree_insert"]
        pub(crate) fn insert(node: *mut Node, tree: *mut Tree);
        #[link_name = "interval_tree_remove"]
        pub(crate) fn remove(node: *mut Node, tree: *mut Tree);
        #[link_name = "interval_tree_iter_first"]
        pub(crate) fn first(tree: *mut Tree, first: usize, last: usize) -> *mut Node;
        #[link_name = "interval_tree_iter_next"]
        pub(crate) fn next(node: *mut Node, first: usize, last: usize) -> *mut Node;
    }
}
pub(crate) use exported::{first, insert, next, remove};

// SPDX-License-Identifier: GPL-2.0

//! Finds a node by its key, in a digital search tree.
//!
//! The bits of the scrambled key spell a path from the root, left for 0 and right for 1, and a
//! node sits at the first place on its path that was free. Inserting 101, 100, 011 and 110 gives:
//!
//! ```text
//!       101
//!      /   \
//!    011   100
//!            \
//!            110
//! ```
//!
//! Any node below a place may take that place, since their paths agree that far. So the tree is
//! never rebalanced or resized, and even keys that were chosen to collide are at most 64 deep.
//!
//! The first bits of the path choose among several such trees, which saves as many steps.

use super::{Link, Node};
use core::ptr::NonNull;

const ROOT_BITS: u32 = 7;

/// Scrambles a key. The multiplier is odd, so different keys have different paths.
#[inline]
pub(super) fn path_of(key: u64) -> u64 {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// # Invariants
///
/// Every node that `roots` lead to is alive, and is reached only through the owner of `self`.
pub(super) struct Keys<T> {
    roots: [Link<T>; 1 << ROOT_BITS],
}

impl<T> Keys<T> {
    pub(super) fn new() -> Self {
        Self {
            roots: [None; 1 << ROOT_BITS],
        }
    }

    /// Where the node with `key` is, or belongs. The caller may fill an empty place with a live
    /// node that has that key and no children.
    #[inline]
    #[allow(clippy::indexing_slicing)] // The index has only so many bits.
    pub(super) fn place(&mut self, key: u64) -> &mut Link<T> {
        let mut place = &mut self.roots[(path_of(key) >> (u64::BITS - ROOT_BITS)) as usize];
        let mut path = path_of(key) << ROOT_BITS;
        // SAFETY: The nodes are alive, by the type invariant.
        while let Some(node) = place.filter(|node| unsafe { node.as_ref() }.interval.key != key) {
            // SAFETY: As above, and nothing else borrows them while `self` is borrowed.
            let [left, right] = unsafe { children(node) };
            place = if path >> 63 == 0 { left } else { right };
            path <<= 1;
        }
        place
    }

    pub(super) fn any(&self) -> Link<T> {
        self.roots.iter().flatten().copied().next()
    }

    #[inline]
    pub(super) fn remove(&mut self, key: u64) -> Link<T> {
        let place = self.place(key);
        let node = (*place)?;
        // SAFETY: The place is in our tree, which we have borrowed exclusively.
        let heir = unsafe { take_leaf(place) }?;
        if heir != node {
            // SAFETY: Both are alive, by the type invariant, and they are different nodes.
            unsafe { *children(heir) = *children(node) };
            *place = Some(heir);
        }
        Some(node)
    }
}

/// # Safety
///
/// `node` must be alive, and nothing else may use its children during `'a`.
#[inline]
unsafe fn children<'a, T>(node: NonNull<Node<T>>) -> &'a mut [Link<T>; 2] {
    // SAFETY: The caller promises both.
    unsafe { &mut (*node.as_ptr()).children }
}

/// Unlinks a childless node at or below `place`.
///
/// # Safety
///
/// The nodes there must be alive, and not borrowed.
#[inline]
unsafe fn take_leaf<T>(mut place: &mut Link<T>) -> Link<T> {
    loop {
        // SAFETY: The caller promises both.
        match unsafe { children((*place)?) } {
            [child @ Some(_), _] | [_, child @ Some(_)] => place = child,
            [None, None] => return place.take(),
        }
    }
}

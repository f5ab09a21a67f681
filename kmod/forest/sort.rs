// SPDX-License-Identifier: GPL-2.0

//! A merge sort for a chain of nodes, which needs no memory but a few words of stack.

use super::{Link, Node};
use core::ptr::NonNull;

/// Sorts the chain that `next` makes from `rest`, by start and then by key, and returns its head.
///
/// # Safety
///
/// The nodes must be alive, and not borrowed.
#[inline(never)]
pub(super) unsafe fn sort<T>(mut rest: Link<T>) -> Link<T> {
    // The nth holds a sorted run of 2ⁿ nodes, or none, like the digits of a binary counter.
    // The last takes whatever would carry beyond it, since more would take the notifier past 512
    // bytes of stack.
    let mut runs: [Link<T>; 9] = [None; 9];
    // SAFETY: The caller answers for the nodes, and each is in only one run at a time.
    unsafe {
        while let Some(mut run) = rest {
            rest = (*run.as_ptr()).next.take();
            let [lower @ .., last] = &mut runs;
            let mut lower = lower.iter_mut();
            loop {
                let Some(digit) = lower.next() else {
                    *last = Some(last.map_or(run, |other| merge(other, run)));
                    break;
                };
                let Some(other) = digit.take() else {
                    *digit = Some(run);
                    break;
                };
                run = merge(other, run);
            }
        }
        runs.iter().flatten().copied().reduce(|a, b| merge(a, b))
    }
}

/// # Safety
///
/// The two sorted chains must have no node in common. Their nodes must be alive, and not borrowed.
#[inline(always)]
unsafe fn merge<T>(mut one: NonNull<Node<T>>, mut other: NonNull<Node<T>>) -> NonNull<Node<T>> {
    let mut head = None;
    let mut tail = &raw mut head;
    // SAFETY: The caller answers for the nodes, and `tail` points to `head` or into one of them.
    unsafe {
        let order = |node: NonNull<Node<T>>| node.as_ref().interval.order();
        let mut take = |node: NonNull<Node<T>>| {
            *tail = Some(node);
            tail = &raw mut (*node.as_ptr()).next;
            *tail
        };
        let rest = loop {
            if order(one) < order(other) {
                let Some(next) = take(one) else { break other };
                one = next;
            } else {
                let Some(next) = take(other) else { break one };
                other = next;
            }
        };
        take(rest);
        head.unwrap_or(rest)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The search that an invalidation makes: it queues each node that overlaps a span, in its own group.

use super::{list, sort::sort, Forest, Group, GroupId, Link, Node};
use crate::{span::Span, sys::Box};
use core::mem::replace;

/// The id of no group.
const NONE: usize = usize::MAX;

/// The nodes of one group that a search has found outside the queue, chained through their `next`.
///
/// A search keeps the batch of the group that it is in, and sets it aside in that group when it
/// meets a node of another.
pub(super) struct Batch<T> {
    chain: Link<T>,
    /// For one that has been set aside: the group whose batch was set aside before it, or [`NONE`].
    earlier: Option<usize>,
}

impl<T> Batch<T> {
    pub(super) fn new() -> Self {
        Self {
            chain: None,
            earlier: None,
        }
    }
}

/// Adds `chain` to the batch of the group `id`. `latest` is the group whose batch was set aside
/// last, and this returns its new value.
///
/// # Safety
///
/// The chain must hold live nodes of that group, which are in no queue and no other batch.
#[cold]
#[inline(never)]
unsafe fn set_aside<T, G>(
    groups: &mut [Option<Box<Group<T, G>>>],
    id: usize,
    mut chain: Link<T>,
    latest: usize,
) -> usize {
    let Some(Some(group)) = groups.get_mut(id) else {
        return latest;
    };
    let batch = &mut group.batch;
    while let Some(node) = chain {
        // SAFETY: The caller answers for the chain.
        chain = unsafe { replace(&mut (*node.as_ptr()).next, batch.chain.replace(node)) };
    }
    if batch.earlier.is_some() {
        return latest;
    }
    batch.earlier = Some(latest);
    id
}

impl<T, G> Forest<T, G> {
    /// Queues the nodes that overlap `span`, by start and then by key, and shows each to `visit`.
    /// Those that were queued already keep their places. Returns whether it has visited them all.
    ///
    /// After `allowed` nodes it asks `allow_more`, and stops if that gives 0. At the end it calls
    /// `finish` for each group that had any, with how many were new to the queue, and the result.
    ///
    /// `ONE_GROUP` makes it quicker, but it then gives up and returns `None` if there may be more groups.
    #[inline(always)]
    pub(crate) fn queue_overlaps<const ONE_GROUP: bool>(
        &mut self,
        span: Span,
        allowed: usize,
        mut allow_more: impl FnMut() -> usize,
        mut visit: impl FnMut(Span, &mut T),
        mut finish: impl FnMut(&mut G, usize, bool),
    ) -> Option<bool> {
        let Some(overlaps) = self.tree.overlaps(span) else {
            return Some(true);
        };
        if ONE_GROUP && self.groups.len() != 1 {
            return None;
        }
        let groups = &mut *self.groups;
        let (mut id, mut chain, mut latest) = (if ONE_GROUP { 0 } else { NONE }, None, NONE);
        let mut countdown = allowed.wrapping_add(1);
        let is_complete = overlaps.all(&mut self.scratch, |node| {
            countdown = countdown.wrapping_sub(1);
            if countdown == 0 {
                countdown = allow_more();
                if countdown == 0 {
                    return false;
                }
            }
            let node = node.cast::<Node<T>>();
            // SAFETY: It is in our tree, so it is ours, and the search meets it once. Outside a
            // queue, its `next` is unused.
            unsafe {
                let group: GroupId = node.as_ref().group;
                if !ONE_GROUP && usize::from(group) != id {
                    if id != NONE {
                        latest = set_aside(groups, id, chain.take(), latest);
                    }
                    id = group.into();
                }
                if !list::is_queued(node) {
                    (*node.as_ptr()).next = chain.replace(node);
                }
                visit(node.as_ref().interval.span(), &mut (*node.as_ptr()).value);
            }
            true
        });
        let are_set_aside = latest != NONE;
        if are_set_aside {
            // SAFETY: As above.
            id = unsafe { set_aside(groups, id, chain, latest) };
        }
        while let Some(Some(group)) = groups.get_mut(replace(&mut id, NONE)) {
            if are_set_aside {
                let batch = replace(&mut group.batch, Batch::new());
                (chain, id) = (batch.chain, batch.earlier.unwrap_or(NONE));
            }
            // SAFETY: The chain has nodes of this group, each once, and none from the queue.
            let queued = unsafe {
                if is_complete && chain.is_some_and(|first| first.as_ref().next.is_some()) {
                    chain = sort(chain);
                }
                group.queue.append(chain)
            };
            finish(&mut group.data, queued, is_complete);
        }
        Some(is_complete)
    }

    /// Whether more than `count` nodes overlap `span`.
    pub(crate) fn has_more_overlaps_than(&mut self, span: Span, mut count: usize) -> bool {
        let is_within = |_| count.checked_sub(1).map(|rest| count = rest).is_some();
        let overlaps = self.tree.overlaps(span);
        overlaps.is_some_and(|overlaps| !overlaps.all(&mut self.scratch, is_within))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Invalidations that overlap more regions than their callers can afford to mark.
//!
//! The notifier cannot allocate, and a log of a fixed size would have to merge ranges once it was full,
//! which would give events to the regions between them. So such an invalidation is stored in a
//! region instead: the one that starts last among all that it overlaps.
//!
//! ```text
//! regions:        [--A--]   [--B--]   [----C----]   [--D--]
//! invalidation:                [==========]                     C stores where this starts.
//! ```
//!
//! The others that it overlaps are then exactly those that start no later than C, and that end after
//! the stored address. If C has to store a second invalidation, the lower address covers both. So any
//! number of invalidations fit, and none reaches a region that it does not overlap.
//!
//! The owner's `read` later scans the regions from the last to the first, and carries the lowest
//! address along. A region that is removed before that passes its address on.

use crate::{
    file_state::FileState,
    filter::Reason,
    forest::{Forest, Rank},
    region::Region,
    span::Span,
};

/// The lowest address at which any of some invalidations starts, for each [`Reason`].
#[derive(Clone, Copy)]
pub(crate) struct Starts {
    pub(crate) unmapped: usize,
    pub(crate) replaced: usize,
}

impl Starts {
    /// No region holds this address.
    pub(crate) const NONE: Self = Self {
        unmapped: usize::MAX,
        replaced: usize::MAX,
    };

    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            unmapped: self.unmapped.min(other.unmapped),
            replaced: self.replaced.min(other.replaced),
        }
    }

    fn lowest(self) -> usize {
        self.unmapped.min(self.replaced)
    }

    /// The [`Reason`] bits of those that overlap `region`, given that they all end after it starts.
    fn reasons_for(self, region: Span) -> u32 {
        let bit = |start, reason| u32::from(start <= region.last) * reason as u32;
        bit(self.unmapped, Reason::Unmapped) | bit(self.replaced, Reason::Replaced)
    }

    /// Stores them in the last region below `bound` that they reach, if there is one.
    #[cold]
    pub(crate) fn store_below(self, bound: Rank, forest: &mut Forest<Region, FileState>) {
        if let Some(mut entry) = forest.last_below(bound, self.lowest()) {
            entry.value().defer(self);
        }
    }
}

/// A pass over the regions that some deferred invalidations may overlap.
struct Scan {
    /// It has visited the regions of this rank and above.
    bound: Rank,
    /// It ends with the regions that hold this address.
    lowest: usize,
    /// What those regions had stored.
    carried: Starts,
}

/// Scans are numbered from 1.
pub(crate) type ScanNumber = u64;

#[derive(Default)]
pub(crate) struct Deferred {
    current: Option<Scan>,
    /// Covers the invalidations that were deferred after that one began, which the next is for.
    waiting: Option<Span>,
    finished: ScanNumber,
    /// The scan after which nothing is left to do.
    needed: ScanNumber,
}

impl Deferred {
    /// Takes an invalidation that overlaps at least one region.
    pub(crate) fn add(&mut self, forest: &mut Forest<Region, FileState>, span: Span, why: Reason) {
        let mut starts = Starts::NONE;
        match why {
            Reason::Unmapped => starts.unmapped = span.first,
            Reason::Replaced => starts.replaced = span.first,
        }
        starts.store_below(Rank::first_at(span.end()), forest);
        self.needed = self.needed.wrapping_add(self.waiting.is_none().into());
        self.waiting = Some(self.waiting.map_or(span, |waiting| waiting.hull(span)));
    }

    #[inline]
    pub(crate) fn needed(&self) -> ScanNumber {
        self.needed
    }

    #[inline]
    pub(crate) fn has_finished(&self, scan: ScanNumber) -> bool {
        self.finished >= scan
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.has_finished(self.needed)
    }

    /// Visits at most `count` regions, and queues those that were invalidated.
    #[cold]
    pub(crate) fn scan(&mut self, forest: &mut Forest<Region, FileState>, count: usize) {
        if self.current.is_none() {
            self.current = self.waiting.take().map(|span| Scan {
                bound: Rank::first_at(span.end()),
                lowest: span.first,
                carried: Starts::NONE,
            });
        }
        let Some(scan) = &mut self.current else {
            return;
        };
        for _ in 0..count {
            let Some(mut entry) = forest.last_below(scan.bound, scan.lowest) else {
                (self.current, self.finished) = (None, self.finished.wrapping_add(1));
                return;
            };
            scan.bound = entry.rank();
            scan.carried = scan.carried.min(entry.value().take_deferred());
            // That may have come from an invalidation that was deferred after the scan began.
            scan.lowest = scan.lowest.min(scan.carried.lowest());
            let reasons = scan.carried.reasons_for(entry.span());
            if reasons != 0 {
                entry.value().mark_without_detail(reasons);
                entry.push_back();
            }
        }
    }
}

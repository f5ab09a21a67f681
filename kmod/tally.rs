// SPDX-License-Identifier: GPL-2.0

//! The counts that fdinfo shows, for one file and for the whole node.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What is counted. The first two are invalidations that overlapped any region.
#[derive(Clone, Copy)]
pub(crate) enum Tally {
    Unmapped,
    Replaced,
    /// An invalidation that was filtered out, wherever it was.
    Filtered,
    /// A REGISTER or REPLACE that failed.
    Refused,
}

#[derive(Default)]
pub(crate) struct Tallies([AtomicU64; 4]);

impl Tallies {
    #[inline]
    pub(crate) fn add(&self, tally: Tally) {
        if let Some(count) = self.0.get(tally as usize) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn get(&self, tally: Tally) -> u64 {
        self.0
            .get(tally as usize)
            .map_or(0, |count| count.load(Relaxed))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The counts that fdinfo shows, for one file and for the whole node.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What is counted. The first two are invalidations that overlapped any region.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    Unmapped,
    Replaced,
    /// An invalidation that was filtered out, wherever it was.
    Filtered,
    /// A REGISTER or REPLACE that failed.
    Refused,
}

impl Count {
    pub(crate) const ALL: [Self; 4] = [
        Self::Unmapped,
        Self::Replaced,
        Self::Filtered,
        Self::Refused,
    ];
}

#[derive(Default)]
pub(crate) struct Counts([AtomicU64; 4]);

impl Counts {
    #[inline]
    pub(crate) fn add(&self, kind: Count) {
        if let Some(count) = self.0.get(kind as usize) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn get(&self, kind: Count) -> u64 {
        self.0
            .get(kind as usize)
            .map_or(0, |count| count.load(Relaxed))
    }
}

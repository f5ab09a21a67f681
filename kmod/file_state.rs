// SPDX-License-Identifier: GPL-2.0

//! What the spinlock guards of one open file, besides its regions: its counter and its features.

use crate::{
    counts::Counts,
    sys::{Arc, CounterPage},
    uapi,
};

pub(crate) struct FileState {
    page: Arc<CounterPage>,
    counter: u64,
    /// Whether the counter has moved since the last LAST that was handed out.
    pub(crate) owes_last: bool,
    /// Whether its counter need not move for a deferred invalidation. It has moved for one, and no
    /// `read` has come since. That is also so before its first REGISTER.
    pub(crate) expects_deferred: bool,
    pub(crate) features: u32,
    /// Set by an exchange, a REGISTER or a `read`, which hold the file's mutex for that.
    pub(crate) are_features_fixed: bool,
    /// How many of the file's descriptors have been closed, with [`uapi::FEATURE_CLOSES`].
    closes: u64,
    /// How many comparisons have begun. Only the latest counts.
    pub(crate) comparisons: u64,
    /// Those of filtered invalidations are the address space's.
    pub(crate) counts: Counts,
}

impl FileState {
    pub(crate) fn new(page: Arc<CounterPage>) -> Self {
        Self {
            page,
            counter: 0,
            owes_last: false,
            expects_deferred: true,
            features: 0,
            are_features_fixed: false,
            closes: 0,
            comparisons: 0,
            counts: Counts::default(),
        }
    }

    pub(crate) fn counter(&self) -> u64 {
        self.counter
    }

    /// Moves the counter, and tells those who wait.
    #[inline]
    pub(crate) fn announce(&mut self, events: usize) {
        self.counter = self.counter.wrapping_add(events as u64);
        self.page.publish(self.counter);
        self.owe_last();
        self.page.signal();
    }

    /// Makes the file readable.
    #[inline]
    pub(crate) fn owe_last(&mut self) {
        if !core::mem::replace(&mut self.owes_last, true) {
            self.page.wake_waiters();
        }
    }

    /// The ABI promises a gain of at least one for each event, so that a client can bound its drain by
    /// the counter. A deferred invalidation can reach every region of the file.
    #[cold]
    pub(crate) fn announce_deferred(&mut self, max_regions: usize) {
        self.expects_deferred = true;
        self.announce(max_regions);
    }

    pub(crate) fn note_close(&mut self) {
        if self.features & uapi::FEATURE_CLOSES != 0 {
            self.closes = self.closes.wrapping_add(1);
            self.page.publish_closes(self.closes);
        }
    }
}

//! What happened to one cache's registrations.

use crate::Cache;
use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use ummunotify_stacks::State;

/// The counts of one cache, under their names in the report.
#[derive(Default)]
pub struct Counts {
    watched: AtomicU64,
    /// Registrations that the device would not watch, and that were therefore not kept.
    refused: AtomicU64,
    changed: AtomicU64,
    /// The changes that the transport's own hooks did not see, or `None` if we cannot tell.
    missed: Option<AtomicU64>,
    /// Those of them that removed a mapping, which leaves no doubt that the pages had gone.
    missed_unmaps: Option<AtomicU64>,
    /// The requests that needed no pin, or `None` if the cache is not ours.
    reused: Option<AtomicU64>,
    /// Registrations of a GPU's or another device's memory, which we cannot watch.
    device: AtomicU64,
    /// Registrations that peers could still use once their memory had been freed and had new pages.
    outlived: AtomicU64,
}

impl Counts {
    /// For a cache whose own hooks stay on.
    pub fn beside_hooks() -> Self {
        Self { missed: Some(0.into()), missed_unmaps: Some(0.into()), ..Self::default() }
    }

    /// For a cache of ours.
    pub fn of_our_cache() -> Self {
        Self { reused: Some(0.into()), ..Self::default() }
    }

    /// A process's counts are never freed.
    pub fn leak(self) -> &'static Self {
        Box::leak(Box::new(self))
    }

    /// Counts a registration. The record of a process that is killed has the latest power of four.
    #[inline]
    pub fn note_watch(&self, is_watched: bool) {
        let count =
            if is_watched { &self.watched } else { &self.refused }.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() && count.trailing_zeros() % 2 == 0 {
            super::save();
        }
    }

    pub(super) fn describe(&self, name: &str, state: State, reason: Option<&str>) -> Cache {
        let read = |count: &AtomicU64| count.load(Relaxed);
        Cache {
            name: name.into(),
            state,
            reason: reason.map(Into::into),
            watched: read(&self.watched),
            refused: read(&self.refused),
            changed: read(&self.changed),
            missed: self.missed.as_ref().map(read),
            missed_unmaps: self.missed_unmaps.as_ref().map(read),
            reused: self.reused.as_ref().map(read),
            device: read(&self.device),
            outlived: read(&self.outlived),
        }
    }

    /// Counts a registration of a device's memory.
    pub fn note_device_memory(&self) {
        self.device.fetch_add(1, Relaxed);
    }

    /// Counts a registration that has outlived its memory.
    pub fn note_outlived(&self) {
        self.outlived.fetch_add(1, Relaxed);
    }

    /// Counts a change to a registration's pages.
    pub fn note_change(&self, is_missed: bool, is_unmap: bool) {
        self.changed.fetch_add(1, Relaxed);
        if let (true, Some(missed), Some(unmaps)) = (is_missed, &self.missed, &self.missed_unmaps) {
            missed.fetch_add(1, Relaxed);
            unmaps.fetch_add(is_unmap.into(), Relaxed);
        }
    }

    /// Counts the hits of a cache of ours.
    pub fn note_hits(&self, hits: u64) {
        self.reused.iter().for_each(|reused| _ = reused.fetch_add(hits, Relaxed));
    }

    /// Whether any registration has been watched, or left to its owner as a device's.
    pub fn has_watched(&self) -> bool {
        self.watched.load(Relaxed) > 0 || self.device.load(Relaxed) > 0
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} registered, {:?} changed", self.watched, self.changed)?;
        if let Some(missed) = &self.missed {
            write!(f, ", {missed:?} missed by its own hooks")?;
        }
        if let Some(reused) = &self.reused {
            write!(f, ", {reused:?} reused")?;
        }
        let rare = [
            (&self.refused, "not kept, since the device would not watch them"),
            (&self.device, "of GPU or other device memory, which is its own job to keep fresh"),
            (&self.outlived, "outlived the memory while peers could still reach its old pages"),
        ];
        let mut rare =
            rare.iter().map(|(count, what)| (count.load(Relaxed), what)).filter(|it| it.0 != 0);
        rare.try_for_each(|(count, what)| write!(f, ", {count} {what}"))
    }
}

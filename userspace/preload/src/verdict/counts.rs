//! What happened to one cache's registrations.

use serde::Serialize;
use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

#[derive(Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) watched: AtomicU64,
    /// Registrations that the device would not watch, and that were therefore not kept.
    pub(crate) refused: AtomicU64,
    pub(crate) changed: AtomicU64,
    /// The changes that the transport's own hooks did not see, or `None` if we cannot tell.
    missed: Option<AtomicU64>,
    /// Those of them that removed a mapping, which leaves no doubt that the pages had gone.
    missed_unmaps: Option<AtomicU64>,
}

impl Counts {
    /// For a cache whose own hooks stay on.
    pub(super) fn beside_hooks() -> Self {
        Self { missed: Some(0.into()), missed_unmaps: Some(0.into()), ..Self::default() }
    }

    pub(crate) fn note_watch(&self, is_watched: bool) {
        if is_watched { &self.watched } else { &self.refused }.fetch_add(1, Relaxed);
    }

    pub(crate) fn note_change(&self, is_missed: bool, is_unmap: bool) {
        self.changed.fetch_add(1, Relaxed);
        if let (true, Some(missed), Some(unmaps)) = (is_missed, &self.missed, &self.missed_unmaps) {
            missed.fetch_add(1, Relaxed);
            unmaps.fetch_add(is_unmap.into(), Relaxed);
        }
    }

    pub(super) fn is_used(&self) -> bool {
        self.watched.load(Relaxed) + self.refused.load(Relaxed) > 0
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} watched, {:?} changed", self.watched, self.changed)?;
        if let Some(missed) = &self.missed {
            write!(f, ", {missed:?} missed by its own hooks")?;
        }
        match self.refused.load(Relaxed) {
            0 => Ok(()),
            refused => write!(f, ", {refused} left uncached"),
        }
    }
}

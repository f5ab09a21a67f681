//! What a cache has done.

use std::fmt;

/// A cache's counts since it was built, and its present size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Gets that an entry served.
    pub hits: u64,
    /// Gets that went to the backend. Without caching, that is all of them.
    pub misses: u64,
    /// Registrations that the backend made. A miss can need more than one.
    pub registrations: u64,
    /// Idle entries dropped to make room.
    pub evictions: u64,
    /// Entries dropped in favour of a newer, overlapping one.
    pub superseded: u64,
    /// Entries dropped because they could no longer be trusted.
    pub invalidations: Invalidations,
    /// Misses that stayed uncached because the device refused the watch: at a limit, or because
    /// the memory is not ordinary.
    pub refused_watches: u64,
    /// Entries that a get can find now.
    pub entries: usize,
    /// The size of all registrations now, with those that only handles keep.
    pub pinned_bytes: usize,
}

/// Invalidated entries, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invalidations {
    /// The mapping was removed.
    pub unmapped: u64,
    /// The pages changed in another way, such as `MADV_DONTNEED` or a hole punch.
    pub replaced: u64,
    /// By `invalidate` or `flush`.
    pub requested: u64,
}

impl Invalidations {
    /// Those of all reasons.
    pub fn total(&self) -> u64 {
        self.unmapped + self.replaced + self.requested
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hits, misses, registrations, evictions, superseded, .. } = self;
        let Self { refused_watches, entries, pinned_bytes, .. } = self;
        let Invalidations { unmapped, replaced, requested } = self.invalidations;
        write!(
            f,
            "hits={hits} misses={misses} registrations={registrations} evictions={evictions} \
             superseded={superseded} unmapped={unmapped} replaced={replaced} \
             requested={requested} refused_watches={refused_watches} entries={entries} \
             pinned_bytes={pinned_bytes}"
        )
    }
}

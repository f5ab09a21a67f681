//! Everything under the cache's lock: which entries are live or pending, and what they cost.
//!
//! Nothing here calls the backend or the device. An entry that leaves the index goes into a
//! [`Retired`] list, which the caller disposes of after it has dropped the lock.

use super::{
    entry::{Entry, Handle},
    index::Index,
    records::{Phase, Records},
    slab::Id,
    stats::Stats,
    table::Writer,
};
use crate::{Access, Backend};
use std::ops::Range;

/// Each entry that has left the index: its cookie, while its watch is still to be removed, and the
/// index's reference to it.
pub(super) type Retired<B> = smallvec::SmallVec<[(Option<u64>, Handle<B>); 2]>;

/// Takes over the duty to remove the watch of the entry that was retired last.
pub(super) fn take_last_watch<B: Backend>(retired: &mut Retired<B>) -> Option<u64> {
    retired.last_mut()?.0.take()
}

/// What the cache may hold, pending entries included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

pub(super) struct Ledger {
    pub(super) records: Records,
    writer: Writer,
    /// How many entries have gone live.
    pub(super) published: u64,
    pending: Vec<Id>,
    /// The bytes of the live and the pending entries.
    bytes: usize,
    /// Its `hits` leaves out those of live entries.
    pub(super) stats: Stats,
    pub(super) last_refusal: Option<crate::Error>,
}

fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Ledger {
    pub(super) fn new(writer: Writer) -> Self {
        Self {
            records: Records::default(),
            writer,
            published: 0,
            pending: Vec::new(),
            bytes: 0,
            stats: Stats::default(),
            last_refusal: None,
        }
    }

    pub(super) fn stats<B: Backend>(&self, index: &Index<B>) -> Stats {
        let live: u64 = self.records.live().map(|id| index.entry(id).hits()).sum();
        Stats { hits: self.stats.hits + live, entries: self.records.live_count(), ..self.stats }
    }

    /// The live entries that overlap `range`.
    pub(super) fn overlapping<B: Backend>(
        &self,
        index: &Index<B>,
        range: &Range<usize>,
    ) -> Vec<Id> {
        let mut found = Vec::new();
        let mut consider = |id: Id| {
            if overlaps(&index.entry(id).range(), range) {
                found.push(id);
            }
        };
        if !index.table.visit_near(range, self.records.live_count(), &mut consider) {
            self.records.live().for_each(consider);
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// Takes a vacant entry for a registration that is about to be made.
    pub(super) fn claim<B: Backend>(
        &mut self,
        index: &Index<B>,
        range: &Range<usize>,
        access: Access,
    ) -> Option<Id> {
        let id = self.records.take_vacant().or_else(|| {
            self.records.add_chunk(index.entries.grow(Entry::new)?);
            self.records.take_vacant()
        })?;
        index.entry(id).describe(range, access);
        Some(id)
    }

    /// Evicts until `len` more bytes and one more entry fit. Returns whether they do.
    pub(super) fn make_room<B: Backend>(
        &mut self,
        index: &Index<B>,
        limits: Limits,
        len: usize,
        retired: &mut Retired<B>,
    ) -> bool {
        let Some(allowance) = limits.bytes.checked_sub(len) else { return false };
        while self.records.live_count() + self.pending.len() >= limits.entries
            || self.bytes > allowance
        {
            if self.evict(index, retired).is_none() {
                return false;
            }
        }
        true
    }

    /// Retires the oldest idle entry that has had no hit since its last turn. Returns its length.
    pub(super) fn evict<B: Backend>(
        &mut self,
        index: &Index<B>,
        retired: &mut Retired<B>,
    ) -> Option<usize> {
        let live = self.records.live_count();
        // On the second lap, being idle is enough.
        for step in 0..2 * live {
            let id = self.records.oldest()?;
            let entry = index.entry(id);
            let hits = entry.hits() as u32;
            let unused = std::mem::replace(&mut self.records[id].hits_seen, hits) == hits;
            if (unused || step >= live) && self.retire(index, id, true, retired) {
                self.stats.evictions += 1;
                return Some(entry.range().len());
            }
            self.records.rotate();
        }
        None
    }

    /// From now on, a change to the claimed entry's memory dooms it.
    pub(super) fn begin<B: Backend>(&mut self, index: &Index<B>, id: Id) {
        self.records[id].phase = Phase::Pending;
        self.pending.push(id);
        self.bytes += index.entry(id).range().len();
    }

    /// Undoes [`Self::begin`], if that was called. Returns whether the entry may go live.
    pub(super) fn end<B: Backend>(&mut self, index: &Index<B>, id: Id) -> bool {
        let Some(at) = self.pending.iter().position(|&other| other == id) else { return false };
        self.pending.swap_remove(at);
        self.bytes -= index.entry(id).range().len();
        std::mem::take(&mut self.records[id].phase) == Phase::Pending
    }

    /// Indexes an entry that has just been filled, and retires those that it makes redundant.
    ///
    /// `alone_at` is a value of [`Self::published`] at which nothing overlapped it.
    pub(super) fn publish<B: Backend>(
        &mut self,
        index: &Index<B>,
        id: Id,
        alone_at: Option<u64>,
        retired: &mut Retired<B>,
    ) {
        let (range, access) = (index.entry(id).range(), index.entry(id).access());
        let is_alone = alone_at == Some(self.published);
        let others = if is_alone { Vec::new() } else { self.overlapping(index, &range) };
        index.table.insert(&mut self.writer, &range, id);
        self.published += 1;
        self.records[id].phase = Phase::Live;
        self.records.push_newest(id);
        self.bytes += range.len();
        for other in others {
            let entry = index.entry(other);
            if contains(&range, &entry.range()) && access.contains(entry.access()) {
                self.supersede(index, other, retired);
            }
        }
    }

    pub(super) fn supersede<B: Backend>(
        &mut self,
        index: &Index<B>,
        id: Id,
        retired: &mut Retired<B>,
    ) {
        self.stats.superseded += u64::from(self.retire(index, id, false, retired));
    }

    /// Retires a live entry, or dooms a pending one. Returns whether it was live.
    pub(super) fn kill<B: Backend>(
        &mut self,
        index: &Index<B>,
        id: Id,
        retired: &mut Retired<B>,
    ) -> bool {
        if self.records[id].phase == Phase::Pending {
            self.records[id].phase = Phase::Doomed;
        }
        self.retire(index, id, false, retired)
    }

    /// Kills every entry that overlaps `range`, at the user's request.
    pub(super) fn invalidate<B: Backend>(
        &mut self,
        index: &Index<B>,
        range: &Range<usize>,
        retired: &mut Retired<B>,
    ) {
        let mut ids = self.overlapping(index, range);
        ids.extend(self.pending.iter().filter(|&&id| overlaps(&index.entry(id).range(), range)));
        for id in ids {
            self.stats.invalidations.requested += u64::from(self.kill(index, id, retired));
        }
    }

    fn retire<B: Backend>(
        &mut self,
        index: &Index<B>,
        id: Id,
        only_if_idle: bool,
        retired: &mut Retired<B>,
    ) -> bool {
        let entry = index.entry(id);
        let Some((handle, hits)) = entry.retire(only_if_idle) else { return false };
        let range = entry.range();
        index.table.remove(&mut self.writer, &range, id);
        self.records[id].phase = Phase::Outside;
        self.records.unlink(id);
        self.bytes -= range.len();
        self.stats.hits += hits;
        retired.push((Some(self.records.cookie(id)), handle));
        true
    }
}

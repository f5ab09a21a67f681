//! Which entries are live or pending, and what they cost. [`Phase`] has an entry's life.
//!
//! Nothing here calls the backend or the device. An entry that leaves the map goes into a
//! [`Retired`] list, which the caller disposes of after it has dropped the lock.

use super::records::{Phase, Records};
use crate::{
    cache::{
        limits::Limits,
        lookup::{
            entry::{Entry, Id, Payload, Reference},
            page_map::PageMap,
        },
        stats::Stats,
    },
    memory::{contains, overlaps},
    Access,
};
use smallvec::SmallVec;
use std::{ops::Range, sync::atomic::Ordering::Relaxed};

/// How many entries a miss looks at for each one that it needs to evict. So a cache that is full of
/// entries in use makes a miss no slower, and that get is served uncached.
const SHORT_SEARCH: usize = 8;

/// How many entries may partly overlap a new one, before idle ones among them are dropped.
const MOST_NEIGHBOURS: usize = 8;

/// Each entry that has left the map: its cookie, while its watch is still to be removed, and the
/// map's reference to it.
pub(crate) type Retired<P> = SmallVec<[(Option<u64>, Reference<P>); 2]>;

pub(crate) struct Ledger<P> {
    map: PageMap<P>,
    records: Records<P>,
    limits: Limits,
    /// How many entries have gone live.
    published: u64,
    pending: Vec<Id>,
    /// The bytes of the live and the pending entries.
    bytes: usize,
    /// How many entries are in [`Phase::Evicted`].
    evicted: usize,
    /// How many bytes merging may still register, beyond those that misses have asked for.
    pub(crate) credit: usize,
    /// Its `hits` leaves out those of live entries.
    pub(crate) stats: Stats,
    pub(crate) last_refusal: Option<crate::Error>,
}

impl<P: Payload> Ledger<P> {
    pub(crate) fn new(map: PageMap<P>, limits: Limits) -> Self {
        Self {
            map,
            records: Records::new(),
            limits,
            published: 0,
            pending: Vec::new(),
            bytes: 0,
            evicted: 0,
            credit: 0,
            stats: Stats::default(),
            last_refusal: None,
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let live: u64 = self.records.live().map(Entry::hits).sum();
        Stats { hits: self.stats.hits + live, entries: self.records.live_count(), ..self.stats }
    }

    pub(crate) fn entry(&self, id: Id) -> &Entry<P> {
        self.records.entry(id)
    }

    pub(crate) fn cookie(&self, id: Id) -> u64 {
        self.records.cookie(id)
    }

    pub(crate) fn by_cookie(&self, cookie: u64) -> Option<Id> {
        self.records.by_cookie(cookie)
    }

    pub(crate) fn published(&self) -> u64 {
        self.published
    }

    pub(crate) fn cached_bytes(&self) -> usize {
        self.bytes
    }

    /// Whether some thread has evicted an entry, and has yet to deregister it.
    pub(crate) fn is_evicting(&self) -> bool {
        self.evicted > 0
    }

    /// The live entries that overlap the page-aligned `range`.
    #[inline]
    pub(crate) fn overlapping(&self, range: &Range<usize>) -> Vec<Id> {
        let mut found = Vec::new();
        let consider = |entry: &Entry<P>| {
            if overlaps(&entry.range(), range) {
                found.push(entry.id());
            }
        };
        // Looking at an entry costs about as much as looking at four pages.
        if range.len() >> 14 <= self.records.live_count() {
            self.map.visit(range, consider);
        } else {
            self.records.live().for_each(consider);
        }
        if found.len() > 1 {
            found.sort_unstable();
            found.dedup();
        }
        found
    }

    /// Takes a vacant entry for a registration that is about to be made.
    #[inline]
    pub(crate) fn claim(&mut self, range: &Range<usize>, access: Access) -> Option<Id> {
        let id = self.records.take_vacant()?;
        self.records[id].phase = Phase::Apart;
        self.entry(id).describe(range, access);
        Some(id)
    }

    /// The bytes that other caches have taken of the limit that they share with this one.
    #[inline]
    pub(crate) fn siblings_bytes(&self) -> usize {
        self.limits.pool.map_or(0, |pool| pool.load(Relaxed).saturating_sub(self.bytes))
    }

    #[inline]
    fn change_bytes(&mut self, change: isize) {
        self.bytes = self.bytes.wrapping_add_signed(change);
        if let Some(pool) = self.limits.pool {
            pool.fetch_add(change as usize, Relaxed);
        }
    }

    /// Evicts until the claimed entry of `len` bytes fits the limits, and returns whether it does.
    /// From then on, a change to its memory dooms it.
    #[inline]
    pub(crate) fn admit(&mut self, id: Id, len: usize, retired: &mut Retired<P>) -> bool {
        let Some(room) = self.limits.bytes.checked_sub(len + self.siblings_bytes()) else {
            return false;
        };
        while self.records.live_count() + self.pending.len() >= self.limits.entries
            || self.bytes > room
        {
            if self.evict(SHORT_SEARCH, retired).is_none() {
                return false;
            }
        }
        self.records[id].phase = Phase::Pending;
        self.pending.push(id);
        self.change_bytes(len as isize);
        true
    }

    /// Retires the oldest idle entry that has had no hit since its last turn, or else the oldest
    /// idle one. It looks at no more than `most`, and returns the length of the one that it found.
    #[inline]
    pub(crate) fn evict(&mut self, most: usize, retired: &mut Retired<P>) -> Option<usize> {
        let mut choice = None;
        for step in 0..self.records.live_count().min(most) {
            let id = self.records.oldest()?;
            let (is_idle, hits) = (self.entry(id).is_idle(), self.entry(id).hits() as u32);
            if std::mem::replace(&mut self.records[id].hits_seen, hits) == hits && is_idle {
                choice = Some(id);
                break;
            }
            choice = choice.or(is_idle.then_some(id));
            self.records.rotate();
            if choice.is_some() && step >= SHORT_SEARCH {
                break;
            }
        }
        let len = self.retire(choice?, Phase::Evicted, retired)?;
        self.evicted += 1;
        self.stats.evictions += 1;
        Some(len)
    }

    /// Takes an entry off the pending list, if it is there. Returns whether it is still admitted.
    #[inline]
    fn end_pending(&mut self, id: Id, may_stay: bool) -> bool {
        let Some(at) = self.pending.iter().position(|&other| other == id) else { return false };
        self.pending.swap_remove(at);
        let stays = may_stay && self.records[id].phase == Phase::Pending;
        if !stays {
            self.records[id].phase = Phase::Apart;
            self.change_bytes(-(self.entry(id).range().len() as isize));
        }
        stays
    }

    /// Gives a claimed entry its registration. It goes live if `may_go_live`, and it is pending.
    ///
    /// `alone_at` is a value of [`Self::published`] at which nothing overlapped it.
    ///
    /// # Safety
    ///
    /// The entry must be claimed and not yet filled, and `payload` must keep this ledger alive.
    #[inline]
    pub(crate) unsafe fn fill(
        &mut self,
        id: Id,
        payload: P,
        may_go_live: bool,
        alone_at: Option<u64>,
        retired: &mut Retired<P>,
    ) -> Reference<P> {
        let is_live = self.end_pending(id, may_go_live);
        // SAFETY: A claimed entry is new or released, and our records own it.
        let entry = unsafe { self.entry(id).fill(payload, is_live) };
        self.stats.registrations += 1;
        self.stats.pinned_bytes += entry.range().len();
        if is_live {
            let is_alone = alone_at == Some(self.published);
            let others = if is_alone { None } else { Some(self.overlapping(&entry.range())) };
            // SAFETY: The entries go only together with the map.
            unsafe { self.map.insert(&entry) };
            self.published += 1;
            self.records[id].phase = Phase::Live;
            self.records.push_newest(id);
            if let Some(others) = others {
                self.supersede(&entry, others, retired);
            }
        }
        entry
    }

    /// Retires the `others` that `new` makes redundant, and those that would pile up around it.
    #[inline(never)]
    fn supersede(&mut self, new: &Entry<P>, others: Vec<Id>, retired: &mut Retired<P>) {
        let (inside, neighbours): (Vec<Id>, Vec<Id>) =
            others.into_iter().partition(|&id| contains(&new.range(), &self.entry(id).range()));
        let redundant =
            inside.into_iter().filter(|&id| new.access().contains(self.entry(id).access()));
        let excess = neighbours.len().saturating_sub(MOST_NEIGHBOURS);
        let piled = neighbours.into_iter().filter(|&id| self.entry(id).is_idle()).take(excess);
        for id in Vec::from_iter(redundant.chain(piled)) {
            self.stats.superseded += u64::from(self.kill(id, retired));
        }
    }

    /// Retires a live entry, or dooms a pending one. Returns whether it was live.
    pub(crate) fn kill(&mut self, id: Id, retired: &mut Retired<P>) -> bool {
        if self.records[id].phase == Phase::Pending {
            self.records[id].phase = Phase::Doomed;
        }
        self.retire(id, Phase::Apart, retired).is_some()
    }

    /// Kills every entry that overlaps `range`, at the user's request.
    pub(crate) fn invalidate(&mut self, range: &Range<usize>, retired: &mut Retired<P>) {
        let pages = range.start & !0xfff..range.end.saturating_add(0xfff);
        let mut ids = self.overlapping(&pages);
        ids.extend(&self.pending);
        ids.retain(|&id| overlaps(&self.entry(id).range(), range));
        for id in ids {
            self.stats.invalidations.requested += u64::from(self.kill(id, retired));
        }
    }

    /// Takes an entry out of the map, if it is live, and returns its length.
    #[inline]
    fn retire(&mut self, id: Id, phase: Phase, retired: &mut Retired<P>) -> Option<usize> {
        let (entry, hits) = self.entry(id).retire()?;
        let len = entry.range().len();
        self.map.remove(&entry);
        self.records[id].phase = phase;
        self.records.unlink(id);
        self.change_bytes(-(len as isize));
        self.stats.hits += hits;
        retired.push((Some(self.cookie(id)), entry));
        Some(len)
    }

    /// Frees an entry whose registration has gone, or that `was_filled` says never had one.
    #[inline]
    pub(crate) fn vacate(&mut self, id: Id, was_filled: bool) {
        if was_filled {
            self.stats.pinned_bytes -= self.entry(id).range().len();
            self.evicted -= usize::from(self.records[id].phase == Phase::Evicted);
        } else {
            self.end_pending(id, false);
        }
        self.records.vacate(id);
    }
}

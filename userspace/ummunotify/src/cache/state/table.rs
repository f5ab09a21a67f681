//! Which entries are live or pending, and what they cost. [`Phase`] has an entry's life.
//!
//! Nothing here calls the backend or the device. An entry that leaves the map goes into a
//! [`Retired`] list, which the caller disposes of after it has dropped the lock.

use super::{
    large::Large,
    records::{Phase, Records},
};
use crate::{
    cache::{
        lookup::{
            entry::{Entry, Id, Payload, Reference},
            page_map::{is_large, PageMap},
        },
        setup::limits::{Limits, WITHOUT_A_REAPER},
        stats::Stats,
    },
    memory::{contains, overlaps},
    Access, Event,
};
use smallvec::SmallVec;
use std::ops::Range;

/// How many entries a miss looks at for each one that it needs to evict. So a cache that is full of
/// entries in use makes a miss no slower, and that get is served uncached.
const SHORT_SEARCH: usize = 8;

/// How many entries may partly overlap a new one, before some are dropped, idle ones first.
const MOST_NEIGHBOURS: usize = 8;

/// Each entry that has left the map: its cookie, while its watch is still to be removed, and the
/// map's reference to it.
pub(crate) type Retired<P> = SmallVec<[(Option<u64>, Reference<P>); 2]>;

pub(crate) struct Table<P> {
    map: PageMap<P>,
    large: Large,
    records: Records<P>,
    limits: Limits,
    /// How many entries have gone live.
    published: u64,
    pending: Vec<Id>,
    /// The bytes of the live, the pending and the held entries.
    bytes: usize,
    /// How many entries are in [`Phase::Leaving`].
    leaving: usize,
    /// The events of a cache for one thread, until a thread that may has applied them.
    deferred: Vec<Event>,
    /// Whether the lock's holder is an evictor of a cache for one thread, and has closed its fast path.
    has_an_evictor: bool,
    /// How many bytes merging may still register, beyond those that misses have asked for.
    pub(crate) credit: usize,
    /// Its `hits` leaves out those of live entries.
    pub(crate) stats: Stats,
    pub(crate) last_refusal: Option<crate::Error>,
}

impl<P: Payload> Table<P> {
    pub(crate) fn new(map: PageMap<P>, limits: Limits) -> Self {
        Self {
            map,
            records: Records::new(),
            limits,
            published: 0,
            pending: Vec::new(),
            bytes: 0,
            leaving: 0,
            large: Large::default(),
            deferred: Vec::new(),
            has_an_evictor: false,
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

    pub(crate) fn published(&self) -> u64 {
        self.published
    }

    pub(crate) fn charged_bytes(&self) -> usize {
        self.bytes
    }

    /// Whether some thread has retired an idle entry, and has yet to deregister it.
    pub(crate) fn is_releasing(&self) -> bool {
        self.leaving > 0
    }

    /// Lowers a default limit, since freed memory will stay pinned until the next call.
    pub(crate) fn do_without_a_reaper(&mut self) {
        if self.limits.pool.is_some() {
            self.limits.most_bytes /= WITHOUT_A_REAPER;
        }
    }

    /// Runs `change` for an evictor that has closed the fast path, and has passed a barrier since.
    pub(crate) fn as_an_evictor<R>(&mut self, change: impl FnOnce(&mut Self) -> R) -> R {
        self.has_an_evictor = true;
        let result = change(self);
        self.has_an_evictor = false;
        result
    }

    /// Takes a reference to a live entry, if that serves a request for these `pages`.
    pub(crate) fn serve(
        &self,
        id: Id,
        pages: &Range<usize>,
        access: Access,
    ) -> Option<Reference<P>> {
        let (entry, access) = (self.entry(id), access.bits().into());
        if !entry.serves(pages, access)
            || !self.limits.allows_partial_hits && entry.range() != *pages
        {
            return None;
        }
        // SAFETY: It is live, so it is in the map.
        unsafe { self.map.restore(entry, pages.start) };
        entry.acquire(pages, access)
    }

    /// The live entries that overlap the page-aligned `range`.
    #[inline]
    pub(crate) fn overlapping(&self, range: &Range<usize>) -> Vec<Id> {
        let mut found = Vec::new();
        let mut consider = |entry: &Entry<P>| {
            if overlaps(&entry.range(), range) {
                found.push(entry.id());
            }
        };
        // Looking at an entry costs about as much as looking at the places of two MiB.
        if range.len() >> 21 <= self.records.live_count() {
            self.map.visit(range, &mut consider);
            self.large.visit(range, |id| consider(self.entry(id)));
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
    pub(crate) fn reserve(&mut self, range: &Range<usize>, access: Access) -> Option<Id> {
        let id = self.records.take_vacant()?;
        self.records[id].phase = Phase::Apart;
        self.entry(id).describe(range, access);
        Some(id)
    }

    /// The bytes that other caches have taken of the limit that they share with this one.
    #[inline]
    fn siblings_bytes(&self) -> usize {
        self.limits.pool.map_or(0, |pool| pool.bytes().saturating_sub(self.bytes))
    }

    #[inline]
    fn change_bytes(&mut self, change: isize) {
        self.bytes = self.bytes.wrapping_add_signed(change);
        if let Some(pool) = self.limits.pool {
            pool.change(change);
        }
    }

    pub(crate) fn spare_bytes(&self) -> usize {
        self.limits.bytes().saturating_sub(self.bytes + self.siblings_bytes())
    }

    /// Evicts until the reserved entry of `len` bytes fits the limits, and returns whether it does.
    /// From then on, a change to its memory invalidates it.
    #[inline]
    pub(crate) fn admit(&mut self, id: Id, len: usize, retired: &mut Retired<P>) -> bool {
        let Some(room) = self.limits.bytes().checked_sub(len + self.siblings_bytes()) else {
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
    fn evict(&mut self, most: usize, retired: &mut Retired<P>) -> Option<usize> {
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
        let len = self.retire(choice?, retired)?;
        self.stats.evictions += 1;
        Some(len)
    }

    /// Evicts up to `wanted` bytes. Returns whether there was anything to evict.
    pub(crate) fn evict_bytes(&mut self, wanted: usize, retired: &mut Retired<P>) -> bool {
        let mut freed = 0;
        while freed < wanted {
            let Some(len) = self.evict(usize::MAX, retired) else { break };
            freed += len;
        }
        freed > 0
    }

    /// Takes an entry off the pending list, if it is there. Returns whether it may go live.
    #[inline]
    fn end_pending(&mut self, id: Id, may_stay: bool) -> bool {
        let Some(at) = self.pending.iter().position(|&other| other == id) else { return false };
        self.pending.swap_remove(at);
        std::mem::replace(&mut self.records[id].phase, Phase::Held) == Phase::Pending && may_stay
    }

    /// Gives a reserved entry its registration. It goes live if `may_go_live`, and it is pending.
    ///
    /// `alone_at` is a value of [`Self::published`] at which nothing overlapped it.
    ///
    /// # Safety
    ///
    /// The entry must be reserved and not yet filled, and `payload` must keep this table alive.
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
        // SAFETY: A reserved entry is new or released, and our records own it.
        let entry = unsafe { self.entry(id).fill(payload, is_live) };
        self.stats.registrations += 1;
        self.stats.pinned_bytes += entry.range().len();
        if is_live {
            let is_alone = alone_at == Some(self.published);
            let others = if is_alone { None } else { Some(self.overlapping(&entry.range())) };
            // SAFETY: The entries go only together with the map.
            unsafe { self.map.insert(&entry) };
            if is_large(&entry.range()) {
                self.large.insert(id, &entry.range());
            }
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
        let (range, is_partial) = (new.range(), self.limits.allows_partial_hits);
        let is_inside =
            |other: Range<usize>| other == range || is_partial && contains(&range, &other);
        let (inside, mut neighbours): (Vec<Id>, Vec<Id>) =
            others.into_iter().partition(|&id| is_inside(self.entry(id).range()));
        let redundant =
            inside.into_iter().filter(|&id| new.access().contains(self.entry(id).access()));
        neighbours.sort_by_cached_key(|&id| {
            (self.entry(id).is_idle(), self.entry(id).range().start.abs_diff(range.start))
        });
        for id in Vec::from_iter(redundant.chain(neighbours.into_iter().skip(MOST_NEIGHBOURS))) {
            self.stats.superseded += u64::from(self.kill(id, retired));
        }
    }

    /// Retires a live entry, or invalidates a pending one. Returns whether it has retired it.
    fn kill(&mut self, id: Id, retired: &mut Retired<P>) -> bool {
        if self.records[id].phase == Phase::Pending {
            self.records[id].phase = Phase::Invalidated;
        }
        self.retire(id, retired).is_some()
    }

    /// Kills the entry that `event` is about. Returns false if an evictor has had to leave it live.
    pub(crate) fn apply(&mut self, event: &Event, retired: &mut Retired<P>) -> bool {
        let Some(id) = self.records.by_cookie(event.cookie) else { return true };
        // Only a live entry's pin is sure to have held the pages that were compared.
        if event.kept && self.records[id].phase == Phase::Live {
            return true;
        } else if self.kill(id, retired) {
            let counts = &mut self.stats.invalidations;
            *(if event.unmapped { &mut counts.unmapped } else { &mut counts.replaced }) += 1;
            // The event has ended the watch.
            retired.last_mut().into_iter().for_each(|(watch, _)| *watch = None);
        }
        self.records[id].phase != Phase::Live
    }

    pub(crate) fn defer(&mut self, event: Event) {
        self.deferred.push(event);
    }

    pub(crate) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub(crate) fn apply_deferred(&mut self, retired: &mut Retired<P>) {
        let mut events = std::mem::take(&mut self.deferred);
        events.retain(|event| !self.apply(event, retired));
        self.deferred = events;
    }

    /// Kills every entry that overlaps `range`, at the user's request.
    pub(crate) fn invalidate(&mut self, range: &Range<usize>, retired: &mut Retired<P>) {
        let pages = range.start & !0xfff..range.end.saturating_add(0xfff) & !0xfff;
        let mut ids = if pages.is_empty() { Vec::new() } else { self.overlapping(&pages) };
        ids.extend(&self.pending);
        ids.retain(|&id| overlaps(&self.entry(id).range(), range));
        for id in ids {
            self.stats.invalidations.requested += u64::from(self.kill(id, retired));
        }
    }

    /// Takes an entry out of the map, if it is live, and returns its length.
    #[inline]
    fn retire(&mut self, id: Id, retired: &mut Retired<P>) -> Option<usize> {
        let (entry, hits, is_held) = match self.records[id].phase {
            // SAFETY: It is live, and an evictor has closed the fast path.
            Phase::Live if self.has_an_evictor => unsafe { self.entry(id).retire_if_idle() }?,
            Phase::Live => self.entry(id).retire()?,
            _ => return None,
        };
        let range = entry.range();
        self.map.remove(&entry);
        if is_large(&range) {
            self.large.remove(id, &range);
        }
        self.records.unlink(id);
        self.records[id].phase = if is_held { Phase::Held } else { Phase::Leaving };
        if !is_held {
            self.leaving += 1;
            self.change_bytes(-(range.len() as isize));
        }
        self.stats.hits += hits;
        retired.push((Some(self.cookie(id)), entry));
        Some(range.len())
    }

    /// Frees an entry whose registration has gone, or that `was_filled` says never had one.
    #[inline]
    pub(crate) fn vacate(&mut self, id: Id, was_filled: bool) {
        let len = self.entry(id).range().len();
        if was_filled {
            self.stats.pinned_bytes -= len;
        } else {
            self.end_pending(id, false);
        }
        match self.records[id].phase {
            Phase::Held => self.change_bytes(-(len as isize)),
            Phase::Leaving => self.leaving -= 1,
            _ => {}
        }
        self.records.vacate(id);
    }
}

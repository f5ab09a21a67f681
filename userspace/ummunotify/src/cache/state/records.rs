//! The entries, what the table knows of each, and the order in which live ones are evicted.

use crate::cache::lookup::entry::{Entry, Id, Payload};
use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

const CHUNK: usize = if cfg!(loom) { 2 } else { 64 };

/// Where an entry is in its life. Each arrow is a method of the table.
///
/// ```text
///        reserve         admit            fill      evict, kill          vacate
/// Vacant ------> Apart -------> Pending -------> Live ---------> Leaving -------> Vacant
///                                  | kill         | with handles
///                                  v     fill     v
///                             Invalidated ----> Held
/// ```
///
/// An entry that is apart or held is vacated with its last handle, and one that was never filled is
/// vacated by its miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Vacant,
    /// No lookup finds it, and only handles keep it.
    Apart,
    /// It is watched, and being pinned.
    Pending,
    /// It was pending when its memory changed, so it must not go live.
    Invalidated,
    Live,
    /// Like one that is apart. But its handles may be for only a part of it, so it still counts
    /// against the limit on bytes.
    Held,
    /// It had no handles, so its memory is about to come back.
    Leaving,
}

#[derive(Clone, Default)]
pub(super) struct Record {
    pub(super) phase: Phase,
    /// How often the entry has been reused. With the id, it makes a cookie that never repeats.
    generation: u32,
    /// The low bits of its hit count when eviction last passed it over.
    pub(super) hits_seen: u32,
    /// Its neighbours in the ring of live entries.
    older: Id,
    newer: Id,
}

pub(super) struct Records<P> {
    /// They never move or go away, since readers reach them without the lock.
    entries: Vec<Arc<[Entry<P>; CHUNK]>>,
    records: Vec<Record>,
    vacant: Vec<Id>,
    oldest: Option<Id>,
    /// The length of the ring.
    live: usize,
}

impl<P: Payload> Records<P> {
    pub(super) fn new() -> Self {
        Self { entries: Vec::new(), records: Vec::new(), vacant: Vec::new(), oldest: None, live: 0 }
    }

    #[inline]
    pub(super) fn entry(&self, id: Id) -> &Entry<P> {
        &self.entries[id as usize / CHUNK][id as usize % CHUNK]
    }

    /// It fails only when the ids have run out.
    #[inline]
    pub(super) fn take_vacant(&mut self) -> Option<Id> {
        self.vacant.pop().or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> Option<Id> {
        let (first, end) =
            (self.records.len() as Id, Id::try_from(self.records.len() + CHUNK).ok()?);
        self.entries.push(Arc::new(std::array::from_fn(|at| Entry::new(first + at as Id))));
        self.records.resize(end as usize, Record::default());
        self.vacant.extend((first..end).rev());
        self.vacant.pop()
    }

    /// An entry that has run out of generations is never used again.
    #[inline]
    pub(super) fn vacate(&mut self, id: Id) {
        let generation = self[id].generation + 1;
        self[id] = Record { generation, ..Record::default() };
        if generation != u32::MAX {
            self.vacant.push(id);
        }
    }

    #[inline]
    pub(super) fn cookie(&self, id: Id) -> u64 {
        (u64::from(self[id].generation) << 32) | u64::from(id)
    }

    /// The entry that `cookie` names, unless it has been reused since.
    pub(super) fn by_cookie(&self, cookie: u64) -> Option<Id> {
        let id = cookie as Id;
        ((id as usize) < self.records.len() && self.cookie(id) == cookie).then_some(id)
    }

    pub(super) fn oldest(&self) -> Option<Id> {
        self.oldest
    }

    /// The live entries, oldest first.
    pub(super) fn live(&self) -> impl Iterator<Item = &Entry<P>> {
        let ids = std::iter::successors(self.oldest, |&id| Some(self[id].newer));
        ids.take(self.live).map(|id| self.entry(id))
    }

    pub(super) fn live_count(&self) -> usize {
        self.live
    }

    /// Makes the oldest the newest.
    pub(super) fn rotate(&mut self) {
        self.oldest = self.oldest.map(|id| self[id].newer);
    }

    #[inline]
    pub(super) fn push_newest(&mut self, id: Id) {
        self.live += 1;
        self[id].older = id;
        let oldest = *self.oldest.get_or_insert(id);
        self.join(self[oldest].older, id);
        self.join(id, oldest);
    }

    #[inline]
    pub(super) fn unlink(&mut self, id: Id) {
        let Record { older, newer, .. } = self[id];
        self.join(older, newer);
        self.live -= 1;
        if self.oldest == Some(id) {
            self.oldest = (newer != id).then_some(newer);
        }
    }

    #[inline]
    fn join(&mut self, older: Id, newer: Id) {
        self[older].newer = newer;
        self[newer].older = older;
    }
}

impl<P> Index<Id> for Records<P> {
    type Output = Record;

    #[inline]
    fn index(&self, id: Id) -> &Record {
        &self.records[id as usize]
    }
}

impl<P> IndexMut<Id> for Records<P> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Record {
        &mut self.records[id as usize]
    }
}

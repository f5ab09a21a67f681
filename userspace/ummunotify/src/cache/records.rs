//! What the ledger knows of each entry, and the order in which live ones are evicted.

use super::slab::Id;
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// Vacant, uncached, or retired and waiting for its handles.
    #[default]
    Outside,
    /// Watched, and being pinned.
    Pending,
    /// It was pending when its memory changed, so it must not go live.
    Doomed,
    Live,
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

#[derive(Default)]
pub(super) struct Records {
    /// Laid out like the slab.
    chunks: Vec<Box<[Record]>>,
    vacant: Vec<Id>,
    oldest: Option<Id>,
    /// The length of the ring.
    live: usize,
}

impl Records {
    pub(super) fn add_chunk(&mut self, ids: Vec<Id>) {
        self.chunks.push(vec![Record::default(); ids.len()].into());
        self.vacant.extend(ids.into_iter().rev());
    }

    pub(super) fn take_vacant(&mut self) -> Option<Id> {
        self.vacant.pop()
    }

    /// An entry that has run out of generations is never used again.
    pub(super) fn vacate(&mut self, id: Id) {
        if let Some(generation) = self[id].generation.checked_add(1) {
            self[id] = Record { generation, ..Record::default() };
            self.vacant.push(id);
        }
    }

    pub(super) fn cookie(&self, id: Id) -> u64 {
        (u64::from(self[id].generation) << 32) | id.to_bits()
    }

    /// The entry that `cookie` names, unless it has been reused since.
    pub(super) fn by_cookie(&self, cookie: u64) -> Option<Id> {
        let id = Id::from_bits(cookie);
        self.chunks.get(id.chunk())?.get(id.offset())?;
        (self.cookie(id) == cookie).then_some(id)
    }

    pub(super) fn oldest(&self) -> Option<Id> {
        self.oldest
    }

    /// The live entries, oldest first.
    pub(super) fn live(&self) -> impl Iterator<Item = Id> + '_ {
        std::iter::successors(self.oldest, |&id| Some(self[id].newer)).take(self.live)
    }

    pub(super) fn live_count(&self) -> usize {
        self.live
    }

    /// Makes the oldest the newest.
    pub(super) fn rotate(&mut self) {
        self.oldest = self.oldest.map(|id| self[id].newer);
    }

    pub(super) fn push_newest(&mut self, id: Id) {
        self.live += 1;
        self[id].older = id;
        let oldest = *self.oldest.get_or_insert(id);
        self.join(self[oldest].older, id);
        self.join(id, oldest);
    }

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

impl Index<Id> for Records {
    type Output = Record;

    #[inline]
    fn index(&self, id: Id) -> &Record {
        &self.chunks[id.chunk()][id.offset()]
    }
}

impl IndexMut<Id> for Records {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Record {
        &mut self.chunks[id.chunk()][id.offset()]
    }
}

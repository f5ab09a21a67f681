//! The entries and their table: all that a hit touches.

use super::{
    entry::{Entry, Handle},
    slab::{Id, Slab},
    table::Table,
};
use crate::{Access, Backend};
use std::ops::Range;

pub(super) struct Index<B: Backend> {
    pub(super) table: Table,
    pub(super) entries: Slab<Entry<B>>,
}

impl<B: Backend> Index<B> {
    /// The short way to most hits. `range` must not be empty.
    #[inline(always)]
    pub(super) fn guess(&self, range: &Range<usize>, access: Access) -> Option<Handle<B>> {
        self.entries.get(self.table.guess(range)?)?.acquire(range, access)
    }

    /// The way to all of them. `range` must not be empty.
    pub(super) fn find(&self, range: &Range<usize>, access: Access) -> Option<Handle<B>> {
        self.table.search(range, |id| {
            self.entries.get(id).filter(|entry| entry.serves(range, access))?.acquire(range, access)
        })
    }

    pub(super) fn entry(&self, id: Id) -> &Entry<B> {
        self.entries.get(id).expect("ids come from the slab")
    }
}

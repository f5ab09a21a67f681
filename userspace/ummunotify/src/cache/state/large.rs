//! Finds the live entries that the page map has only as guesses: those that cover a whole leaf.

use crate::cache::lookup::entry::Id;
use std::{collections::BTreeSet, ops::Range};

/// Entries are ordered by the power of two of their length, and then by their start. So one that
/// overlaps a range starts at a known distance from it.
#[derive(Default)]
pub(super) struct Large {
    all: BTreeSet<(u32, usize, Id)>,
    /// A bit for each power that any has.
    powers: u64,
}

impl Large {
    pub(super) fn insert(&mut self, id: Id, range: &Range<usize>) {
        self.all.insert((range.len().ilog2(), range.start, id));
        self.powers |= 1 << range.len().ilog2();
    }

    pub(super) fn remove(&mut self, id: Id, range: &Range<usize>) {
        let power = range.len().ilog2();
        self.all.remove(&(power, range.start, id));
        if self.all.range((power, 0, 0)..(power + 1, 0, 0)).next().is_none() {
            self.powers &= !(1 << power);
        }
    }

    /// Shows `visit` each that overlaps `range`, and a few that end just before it.
    #[inline]
    pub(super) fn visit(&self, range: &Range<usize>, mut visit: impl FnMut(Id)) {
        let mut powers = self.powers;
        while powers != 0 {
            let power = powers.trailing_zeros();
            let near = (power, range.start.saturating_sub(2 << power), 0)..(power, range.end, 0);
            self.all.range(near).for_each(|&(_, _, id)| visit(id));
            powers &= powers - 1;
        }
    }
}

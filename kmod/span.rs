// SPDX-License-Identifier: GPL-2.0

//! Address ranges that are never empty and cannot overflow.

/// The addresses from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) first: usize,
    pub(crate) last: usize,
}

impl Span {
    /// The span of `start..end`, unless that is empty.
    pub(crate) fn new(start: usize, end: usize) -> Option<Self> {
        (start < end).then(|| Self {
            first: start,
            last: end - 1,
        })
    }

    /// The first address after the span.
    pub(crate) fn end(self) -> usize {
        self.last.saturating_add(1)
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    /// The part that lies inside `other`, which must overlap it.
    pub(crate) fn clip(self, other: Self) -> Self {
        Self {
            first: self.first.max(other.first),
            last: self.last.min(other.last),
        }
    }

    /// The smallest span that covers both.
    pub(crate) fn hull(self, other: Self) -> Self {
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Tells whether an invalidation has really changed a region's pages.
//!
//! The kernel announces far more than it changes. So for a region that asks, a strike first takes
//! [`Notes`] of the frames that it threatens, and the owner's `read` compares them once the
//! invalidation is over. A pin keeps its frames from being reused, so the same frames are the same
//! pages. Whatever cannot be noted or compared counts as changed.
//!
//! Notes are taken in *chunks*: the region's part of an aligned run of 512 pages.

use crate::{
    span::Span,
    sys::{self, Caller, Error, Result, Tables},
};
use core::ops::Range;

const CHUNK_PAGES: usize = 512;

/// What finding a chunk's table costs, in pages.
const WALK_PAGES: usize = 16;

/// What a comparison has shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Same,
    Changed,
    Unknown,
}

/// Consecutive chunks, numbered from the region's first.
#[derive(Clone, Copy, Default)]
struct Run {
    first: u16,
    len: u16,
}

impl Run {
    fn chunks(self) -> Range<usize> {
        usize::from(self.first)..usize::from(self.first) + usize::from(self.len)
    }

    /// This run with one more chunk, if that would still be a run.
    fn with(self, chunk: u16) -> Option<Self> {
        let len = self.len.checked_add(1)?;
        if self.len == 0 || chunk.checked_add(1) == Some(self.first) {
            return Some(Self { first: chunk, len });
        }
        (usize::from(chunk) == self.chunks().end).then_some(Self { len, ..self })
    }
}

/// The frames that some of a region's chunks had before they were first struck. There are two runs,
/// since a buffer has a neighbour at each end.
#[derive(Clone, Copy, Default)]
pub(crate) struct Notes {
    /// The sum of those chunks' digests.
    digest: u64,
    runs: [Run; 2],
}

/// A region keeps them in the two words that otherwise hold its hint.
impl Notes {
    pub(crate) fn packed(self) -> Span {
        let [a, b] = self
            .runs
            .map(|run| (usize::from(run.first) << 16) | usize::from(run.len));
        Span {
            first: self.digest as usize,
            last: (a << 32) | b,
        }
    }

    pub(crate) fn unpacked(words: Span) -> Self {
        let run = |bits: usize| Run {
            first: (bits >> 16) as u16,
            len: bits as u16,
        };
        Self {
            digest: words.first as u64,
            runs: [run(words.last >> 32), run(words.last)],
        }
    }
}

/// How a region's addresses fall into chunks.
#[derive(Clone, Copy)]
struct Chunks {
    /// The numbers of its first and last pages.
    pages: Span,
    page_shift: u32,
}

impl Chunks {
    fn of(whole: Span) -> Self {
        let page_shift = sys::page_size().trailing_zeros();
        let page = |address: usize| address.wrapping_shr(page_shift);
        let pages = Span {
            first: page(whole.first),
            last: page(whole.last),
        };
        Self { pages, page_shift }
    }

    /// The number of the chunk that holds `address`, which must be in the region.
    fn holding(self, address: usize) -> usize {
        let chunk = address.wrapping_shr(self.page_shift) / CHUNK_PAGES;
        chunk.wrapping_sub(self.pages.first / CHUNK_PAGES)
    }

    /// The address of a chunk, and how many pages it has.
    fn get(self, chunk: usize) -> (usize, usize) {
        let first = (self.pages.first / CHUNK_PAGES).wrapping_add(chunk);
        let first = first.wrapping_mul(CHUNK_PAGES);
        let last = first | (CHUNK_PAGES - 1);
        let Span { first, last } = Span { first, last }.clip(self.pages);
        let pages = last.wrapping_sub(first).wrapping_add(1);
        (first.wrapping_shl(self.page_shift), pages)
    }
}

/// Takes the notes of one invalidation, for all of a file's regions.
pub(crate) struct Witness<'a> {
    pub(crate) tables: Tables<'a>,
    /// How many more pages it may look at.
    pub(crate) pages_left: usize,
}

impl Witness<'_> {
    /// Adds `part` of the region `whole` to `notes`. Returns whether they now cover all of it. Of a
    /// part that is too long it notes one chunk, which is enough to prove most changes.
    pub(crate) fn note(&mut self, notes: &mut Notes, whole: Span, part: Span) -> bool {
        let chunks = Chunks::of(whole);
        let (first, last) = (chunks.holding(part.first), chunks.holding(part.last));
        let is_short = last.wrapping_sub(first) <= self.pages_left / CHUNK_PAGES;
        let last = if is_short { last } else { first };
        for chunk in first..last.saturating_add(1) {
            if self.note_chunk(notes, chunks, chunk).is_none() {
                return false;
            }
        }
        is_short
    }

    fn note_chunk(&mut self, notes: &mut Notes, chunks: Chunks, chunk: usize) -> Option<()> {
        if notes.runs.iter().any(|run| run.chunks().contains(&chunk)) {
            return Some(());
        }
        let number = u16::try_from(chunk).ok()?;
        let mut runs = notes.runs.iter_mut();
        let (longer, run) = runs.find_map(|run| Some((run.with(number)?, run)))?;
        let (start, pages) = chunks.get(chunk);
        self.pages_left = self
            .pages_left
            .checked_sub(pages.wrapping_add(WALK_PAGES))?;
        let digest = self.tables.digest(start, pages)?;
        (*run, notes.digest) = (longer, notes.digest.wrapping_add(digest.get()));
        Some(())
    }
}

/// A comparison that a `read` must make, with no lock held, before it hands out an event.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub(crate) whole: Span,
    pub(crate) notes: Notes,
    /// Whether a change of protection may have dropped shared hugetlb page tables.
    pub(crate) was_protected: bool,
}

impl Check {
    /// The invalidations that it is about must be over. Only a fatal signal makes it fail.
    pub(crate) fn run(&self, caller: &Caller<'_>) -> Result<Verdict> {
        if self.was_protected && caller.has_hugetlb(self.whole.first, self.whole.last) {
            return Ok(Verdict::Unknown);
        }
        let (chunks, mut sum) = (Chunks::of(self.whole), 0u64);
        for chunk in self.notes.runs.into_iter().flat_map(Run::chunks) {
            let (start, pages) = chunks.get(chunk);
            let digest = caller.tables().digest(start, pages).or_else(|| {
                caller.map_again(start, pages);
                caller.tables().digest(start, pages)
            });
            let Some(digest) = digest else {
                return Ok(Verdict::Changed);
            };
            sum = sum.wrapping_add(digest.get());
            sys::reschedule();
            if sys::is_being_killed() {
                return Err(Error::EINTR);
            }
        }
        if sum == self.notes.digest {
            return Ok(Verdict::Same);
        }
        Ok(Verdict::Changed)
    }
}

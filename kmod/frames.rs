// SPDX-License-Identifier: GPL-2.0

//! Tells whether an invalidation has really changed a region's pages.
//!
//! The kernel announces far more than it changes. So for a region that asks, an invalidation first takes
//! a [`Snapshot`] of the frames in its range, and the owner's `read` compares them once the
//! invalidation is over. A pin keeps its frames from being reused, so the same frames are the same
//! pages. Whatever cannot be recorded or compared is [`Outcome::Unknown`].
//!
//! Frames are recorded in *chunks*: the region's part of an aligned run of 512 pages.

use crate::{
    budget::Allowance,
    span::Span,
    sys::{self, Caller, Error, Key, PageTables, Result},
};
use core::ops::Range;

const CHUNK_PAGES: usize = 512;

/// What finding a chunk's table costs, in pages.
const WALK_PAGES: usize = 16;

/// What a comparison has shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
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

/// The frames that some of a region's chunks had before they were first invalidated. There are two runs,
/// since a buffer has a neighbour at each end.
#[derive(Clone, Copy, Default)]
pub(crate) struct Snapshot {
    /// The sum of those chunks' digests.
    digest: u64,
    runs: [Run; 2],
}

/// A region keeps it in the two words that otherwise hold its hint.
impl Snapshot {
    pub(crate) fn packed(self) -> [usize; 2] {
        let [a, b] = self
            .runs
            .map(|run| (usize::from(run.first) << 16) | usize::from(run.len));
        [self.digest as usize, (a << 32) | b]
    }

    pub(crate) fn unpacked([digest, runs]: [usize; 2]) -> Self {
        let run = |bits: usize| Run {
            first: (bits >> 16) as u16,
            len: bits as u16,
        };
        Self {
            digest: digest as u64,
            runs: [run(runs >> 32), run(runs)],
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

/// Takes the snapshots of one invalidation.
pub(crate) struct Recorder<'a> {
    pub(crate) tables: PageTables<'a>,
    pub(crate) key: &'a Key,
    pub(crate) allowance: &'a Allowance<'a>,
}

impl Recorder<'_> {
    /// Adds `part` of the region `whole` to `snapshot`. Returns whether that now covers all of it. Of
    /// a part that is too long it records one chunk, which is enough to prove most changes.
    pub(crate) fn record(&self, snapshot: &mut Snapshot, whole: Span, part: Span) -> bool {
        let chunks = Chunks::of(whole);
        let (first, last) = (chunks.holding(part.first), chunks.holding(part.last));
        let is_short = last.wrapping_sub(first) <= self.allowance.most_pages() / CHUNK_PAGES;
        let last = if is_short { last } else { first };
        for chunk in first..last.saturating_add(1) {
            if self.record_chunk(snapshot, chunks, chunk).is_none() {
                return false;
            }
        }
        is_short
    }

    fn record_chunk(&self, snapshot: &mut Snapshot, chunks: Chunks, chunk: usize) -> Option<()> {
        if snapshot
            .runs
            .iter()
            .any(|run| run.chunks().contains(&chunk))
        {
            return Some(());
        }
        let number = u16::try_from(chunk).ok()?;
        let mut runs = snapshot.runs.iter_mut();
        let (longer, run) = runs.find_map(|run| Some((run.with(number)?, run)))?;
        let (start, pages) = chunks.get(chunk);
        self.allowance.take_pages(pages.wrapping_add(WALK_PAGES))?;
        let digest = self.tables.digest(self.key, start, pages)?;
        (*run, snapshot.digest) = (longer, snapshot.digest.wrapping_add(digest));
        Some(())
    }
}

/// What is behind some of the caller's own pages.
enum Frames {
    Digest(u64),
    /// At least one of the addresses surely has no ordinary page.
    Absent,
    /// An entry is missing, and its page may still exist.
    Unknown,
}

impl Frames {
    /// It maps a page again if that has only lost its entry.
    #[inline]
    fn at(caller: &Caller<'_>, key: &Key, start: usize, pages: usize) -> Self {
        let digest = || caller.tables().digest(key, start, pages).map(Self::Digest);
        digest().unwrap_or_else(|| match caller.find_absent_page(start, pages) {
            true => Self::Absent,
            false => digest().unwrap_or(Self::Unknown),
        })
    }
}

/// What a `read` must do, with no lock held, before it hands out a certain region's event.
#[derive(Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) whole: Span,
    pub(crate) snapshot: Snapshot,
    /// Whether a change of protection may have dropped shared hugetlb page tables.
    pub(crate) was_protected: bool,
}

impl Comparison {
    /// The invalidations that it is about must be over. Only a fatal signal makes it fail.
    pub(crate) fn run(&self, caller: &Caller<'_>, key: &Key) -> Result<Outcome> {
        if self.was_protected && caller.has_hugetlb(self.whole.first, self.whole.last) {
            return Ok(Outcome::Unknown);
        }
        let (chunks, mut sum, mut will_be_copied) = (Chunks::of(self.whole), Some(0u64), false);
        for chunk in self.snapshot.runs.into_iter().flat_map(Run::chunks) {
            let (start, pages) = chunks.get(chunk);
            sum = match Frames::at(caller, key, start, pages) {
                Frames::Digest(digest) => sum.map(|sum| sum.wrapping_add(digest)),
                Frames::Absent => return Ok(Outcome::Changed),
                Frames::Unknown => None,
            };
            // The frames are the same after a `fork` that has write-protected them, but not for long.
            will_be_copied |= sys::copies_protected_pins() && caller.is_copy_on_write(start, pages);
            sys::reschedule();
            if sys::is_being_killed() {
                return Err(Error::EINTR);
            }
        }
        Ok(match sum {
            Some(sum) if sum != self.snapshot.digest => Outcome::Changed,
            Some(_) if !will_be_copied => Outcome::Same,
            _ => Outcome::Unknown,
        })
    }
}

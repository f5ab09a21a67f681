// SPDX-License-Identifier: GPL-2.0

//! The invalidations that strike too many regions to mark at once, and that the reader must finish.
//!
//! It has a fixed size, since the notifier cannot allocate. When it is full, the newest note grows
//! to cover the next invalidation too. That may add events, and can never lose one.

use crate::{
    forest::Rank,
    span::Span,
    sys::{self, Result, Slice},
};

/// One invalidation, or several.
#[derive(Clone, Copy, Default)]
pub(crate) struct Note {
    pub(crate) span: Span,
    /// [`crate::filter::Reason`] bits.
    pub(crate) reasons: u8,
}

/// A count of the notes that have ever been made.
pub(crate) type Position = u64;

pub(crate) struct Log {
    /// The first `len` are in use, oldest first.
    notes: Slice<Note>,
    len: usize,
    /// How many notes have been finished.
    finished: Position,
    /// The regions of a lower rank have heard of the oldest note.
    pub(crate) cursor: Rank,
}

impl Log {
    /// `capacity` must be at least 1.
    pub(crate) fn new(capacity: usize) -> Result<Self> {
        let notes = sys::defaults(capacity)?;
        Ok(Self {
            notes,
            len: 0,
            finished: 0,
            cursor: Rank::default(),
        })
    }

    pub(crate) fn push(&mut self, note: Note) {
        if let Some(free) = self.notes.get_mut(self.len) {
            *free = note;
            self.len = self.len.wrapping_add(1);
        } else if let Some(newest) = self.notes.last_mut() {
            newest.span = newest.span.hull(note.span);
            newest.reasons |= note.reasons;
            // If that was the oldest too, the regions before the cursor have not heard of this.
            if self.len == 1 {
                self.cursor = Rank::default();
            }
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len == self.notes.len()
    }

    #[inline]
    pub(crate) fn oldest(&self) -> Option<Note> {
        self.notes.first().filter(|_| self.len > 0).copied()
    }

    pub(crate) fn finish_oldest(&mut self) {
        let mut carried = Note::default();
        for note in self.notes.iter_mut().rev() {
            core::mem::swap(note, &mut carried);
        }
        self.len = self.len.saturating_sub(1);
        self.cursor = Rank::default();
        self.finished = self.finished.wrapping_add(1);
    }

    /// The position after the newest note.
    #[inline]
    pub(crate) fn end(&self) -> Position {
        self.finished.wrapping_add(self.len as u64)
    }

    #[inline]
    pub(crate) fn has_reached(&self, position: Position) -> bool {
        self.finished >= position
    }
}

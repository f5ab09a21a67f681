// SPDX-License-Identifier: GPL-2.0

//! The regions of all of one address space's files, and each file's queue of pending ones.

use crate::{
    deferred::{Deferred, ScanNumber},
    file_state::FileState,
    filter::Reason,
    forest::{Forest, GroupId, GroupMut},
    frames::{Comparison, Outcome},
    region::{Inval, Region},
    settings::Limits,
    span::Span,
    sys::{Error, Result},
};

/// Names an open file among those of its address space.
pub(crate) type FileId = GroupId;

/// One file's regions and state.
pub(crate) type FileRegions<'a> = GroupMut<'a, Region, FileState>;

/// Names one [`Comparison`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ComparisonId {
    cookie: u64,
    serial: u64,
}

pub(crate) struct Regions {
    pub(crate) forest: Forest<Region, FileState>,
    pub(crate) deferred: Deferred,
    /// Whether every file has [`FileState::expects_deferred`], which saves a look at each.
    all_expect_deferred: bool,
}

impl Regions {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            forest: Forest::new()?,
            deferred: Deferred::default(),
            all_expect_deferred: true,
        })
    }

    /// It fails only for a file that has been closed, which can make no call.
    #[inline]
    pub(crate) fn file(&mut self, id: FileId) -> Result<FileRegions<'_>> {
        self.forest.group(id).ok_or(Error::EBADF)
    }

    /// Use this in place of [`Self::file`] if the region `cookie` may be removed.
    #[inline]
    pub(crate) fn file_for_removal(&mut self, id: FileId, cookie: u64) -> Result<FileRegions<'_>> {
        if !self.deferred.is_empty() {
            self.pass_on_deferred(id, cookie);
        }
        self.file(id)
    }

    /// Copies the deferred invalidations that a region stores to the next one that they overlap.
    #[cold]
    #[inline(never)]
    fn pass_on_deferred(&mut self, id: FileId, cookie: u64) -> Option<()> {
        let mut file = self.forest.group(id)?;
        let mut entry = file.get(cookie)?;
        let (starts, rank) = (entry.value().deferred()?, entry.rank());
        starts.store_below(rank, &mut self.forest);
        Some(())
    }

    /// Removes a region, with its pending event. Returns whether there was one.
    pub(crate) fn remove(&mut self, id: FileId, cookie: u64) -> bool {
        let file = self.file_for_removal(id, cookie);
        file.is_ok_and(|mut file| file.remove(cookie))
    }

    /// Leaves an invalidation to the owner's `read`. We do not know whose regions it overlaps, so
    /// every file's counter moves.
    #[cold]
    #[inline(never)]
    pub(crate) fn defer(&mut self, span: Span, reason: Reason, limits: &Limits) {
        self.deferred.add(&mut self.forest, span, reason);
        if !core::mem::replace(&mut self.all_expect_deferred, true) {
            self.forest.for_each_group(|file| {
                if !file.expects_deferred {
                    file.announce_deferred(limits.regions);
                }
            });
        }
    }

    /// Has the next deferred invalidation move this file's counter.
    pub(crate) fn stop_expecting_deferred(&mut self, id: FileId) {
        if let Some(mut file) = self.forest.group(id) {
            self.all_expect_deferred &= !core::mem::take(&mut file.data().expects_deferred);
        }
    }

    /// Prepares a file for its first region, to which a scan may soon give an event.
    pub(crate) fn activate(&mut self, id: FileId, limits: &Limits) -> Result {
        if self.deferred.is_empty() {
            self.stop_expecting_deferred(id);
        } else {
            self.file(id)?.data().announce_deferred(limits.regions);
        }
        Ok(())
    }

    /// Does one hold's worth of scanning, if the scans have not reached `goal` or if the file has
    /// nothing else to hand out. Later scans can wait, or a flood of them would starve the reader.
    /// Returns whether it did.
    #[cold]
    pub(crate) fn scan_if_due(&mut self, id: FileId, goal: ScanNumber, limits: &Limits) -> bool {
        let is_idle = self.file(id).is_ok_and(|file| file.queued() == 0);
        let is_due = is_idle || !self.deferred.has_finished(goal);
        if is_due {
            self.deferred.scan(&mut self.forest, limits.searches);
        }
        is_due
    }

    /// Use this in place of [`Self::file`] if the oldest event may be popped.
    pub(crate) fn file_for_pop(&mut self, id: FileId) -> Result<FileRegions<'_>> {
        let cookie = self.file(id)?.front().map(|entry| entry.key());
        self.file_for_removal(id, cookie.unwrap_or_default())
    }
}

impl FileRegions<'_> {
    /// Takes the oldest event, which leaves its region quiet, or ends it.
    #[inline]
    pub(crate) fn pop(&mut self, outcome: Outcome) -> Option<Inval> {
        let mut entry = self.pop_front()?;
        let (cookie, span) = (entry.key(), entry.span());
        let inval = entry.value().take(cookie, span, outcome);
        if inval.ends_region() {
            self.remove(cookie);
        }
        Some(inval)
    }

    /// Whether the oldest event must wait for a comparison.
    #[inline]
    pub(crate) fn needs_comparison(&mut self) -> bool {
        let front = self.front();
        front.is_some_and(|mut entry| entry.value().needs_comparison())
    }

    pub(crate) fn begin_comparison(&mut self) -> Option<(ComparisonId, Comparison)> {
        let serial = self.data().comparisons.wrapping_add(1);
        self.data().comparisons = serial;
        let mut entry = self.front()?;
        let (cookie, whole) = (entry.key(), entry.span());
        let id = ComparisonId { cookie, serial };
        Some((id, entry.value().begin_comparison(whole)))
    }

    /// What a comparison's outcome means for the oldest event, if it still applies to that.
    pub(crate) fn end_comparison(&mut self, id: ComparisonId, outcome: Outcome) -> Option<Outcome> {
        let serial = self.data().comparisons;
        let mut entry = self.front()?;
        let cookie = entry.key();
        (id == ComparisonId { cookie, serial }).then(|| entry.value().end_comparison(outcome))?
    }

    /// Puts back an event that could not be delivered, merged with any newer invalidation. The caller
    /// must have kept REGISTER and UNREGISTER away since [`Self::pop`].
    pub(crate) fn unpop(&mut self, inval: &Inval) {
        if inval.ends_region() {
            // Its cookie and its node are both still free.
            let _ = self.insert(inval.cookie, inval.span, Region::quiet(inval.flags));
        }
        if let Some(mut entry) = self.get(inval.cookie) {
            entry.value().restore(inval);
            entry.move_to_front();
        }
    }

    /// Takes the counter for a LAST, if the queue is empty and one is owed. No invalidation may be
    /// deferred.
    #[inline]
    pub(crate) fn take_last(&mut self) -> Option<u64> {
        let is_due = self.queued() == 0 && core::mem::take(&mut self.data().owes_last);
        is_due.then(|| self.data().counter())
    }
}

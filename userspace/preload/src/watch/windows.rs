//! Watches for MPI's live windows, which we cannot refresh since peers have their keys.
//!
//! A program may free such memory and the window later. So a change that could be a `free` is kept to
//! ourselves, until the window is opened again.

use super::{
    changes::{is_a_replacement, is_sure},
    table::{Id, Key, Table},
    Guard,
};
use crate::host::{self, Caller};
use std::ops::Range;
use ummunotify::{Cause, Event};
use ummunotify_stacks::report::Miss;

/// A change that may have been a `free`.
pub(super) struct Unreported {
    pub(super) miss: Miss,
    pub(super) changed_at: Vec<Caller>,
}

impl Guard {
    /// Watches memory that has just become a part of a window.
    pub(crate) fn hold(&'static self, key: Key, range: Range<usize>) {
        let Ok(mut table) = self.watcher.table() else { return };
        let id = table.add(self, key, range);
        table.arm(id);
        table.get(id).into_iter().for_each(|watch| watch.is_held = true);
    }

    /// Reports what has happened to the memory `key`, and ends its watch.
    pub(crate) fn let_go(&self, key: Key) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        if let Some((id, _)) = table.find(self, key) {
            table.remove(id);
        }
    }

    /// The same, for all of that window's.
    pub(crate) fn let_all_go(&self, window: usize) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        let theirs = table.ledger(self).by_key.iter().filter(|(key, _)| key.0 == window);
        Vec::from_iter(theirs.map(|(_, &id)| id)).into_iter().for_each(|id| table.remove(id));
    }

    /// Hears that a window is open to its peers again. If its memory was freed and something else is
    /// there now, that is no longer harmless.
    pub(crate) fn note_exposure(&self, window: usize) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        self.reopen(table);
        for id in table.ledger(self).stale.clone() {
            let Some(watch) = table.get(id).filter(|watch| watch.key.0 == window) else { continue };
            if let Some(change) = watch.unreported.take_if(|_| host::is_mapped(watch.range.start)) {
                watch.report(change.miss, &change.changed_at);
            }
        }
    }
}

impl Table {
    /// Deals with an event of a window's memory that did not keep it.
    #[cold]
    pub(super) fn judge_window(&mut self, id: Id, event: &Event) {
        let (Some(watch), cause) = (self.get(id), event.cause()) else { return };
        let miss = watch.miss(event);
        if cause == Cause::Release
            || event.unmapped && matches!(cause, Cause::Discard | Cause::Unknown)
        {
            watch.unreported = Some(Box::new(Unreported { miss, changed_at: Vec::new() }));
            return self.fire(id);
        }
        if is_sure(event) && (is_a_replacement(cause) || cause == Cause::Discard) {
            watch.report(miss, &[]);
        }
        self.arm(id);
    }
}

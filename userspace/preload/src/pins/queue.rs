//! What a drain leaves for [`crate::diagnose`], and the rules by which it chooses that. A healthy program
//! must never be reported, so only a change that is sure counts.

use super::{
    checked::{Pin, Suspicion},
    table::{Id, Table},
    Tracker,
};
use crate::diagnose::trace::Origin;
use std::{ops::Range, sync::Arc};
use ummunotify::{Cause, Event};
use ummunotify_report::Holder;

/// Something that has happened to one registration.
#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) tracker: &'static Tracker,
    pub(crate) range: Range<usize>,
    pub(crate) event: Event,
    pub(crate) origin: Option<Arc<Origin>>,
}

pub(crate) enum Task {
    /// Its transport did not see that change. The holder is a cache, which we refresh, or else the program.
    Report(Holder, Change),
    /// That cache has had to pin a range, which one of its stale registrations may have served.
    NotePin(&'static Tracker, Range<usize>),
    /// These pages of a checked pin may have been replaced on purpose, which cannot wait for a post.
    Compare(Suspicion),
    /// A pin has just become a checked one, and needs its pages' ids. Those in the range have gone already.
    Identify(Arc<Pin>, Range<usize>),
    /// A checked pin has been released, and these pages had been freed before.
    CountIfOutlived(Arc<Pin>, Vec<usize>),
}

pub(super) fn is_sure(event: &Event) -> bool {
    event.changed || event.unmapped && (event.exact || event.cause() != Cause::Unknown)
}

/// Whether hooks on libc's calls are sure not to see it.
fn passes_hooks_by(cause: Cause) -> bool {
    matches!(cause, Cause::File | Cause::OtherProcess | Cause::MovedOver)
}

/// Whether any new pages are sure to have been put there on purpose.
pub(super) fn is_a_replacement(cause: Cause) -> bool {
    passes_hooks_by(cause) || cause == Cause::MappedOver
}

impl Table {
    /// Counts the event of a cache's registration. `pinned` is what this thread has just pinned.
    ///
    /// A pin fires a watch when it breaks copy-on-write. That still ends the registration, since it
    /// cannot be told from a race, but it is no change that the transport's hooks should have seen.
    #[inline]
    pub(super) fn judge(&mut self, id: Id, event: &Event, pinned: &Range<usize>) {
        let is_reported = self.judge_holders(id, event);
        let (Some(watch), cause) = (self.get(id), event.cause()) else { return };
        let overlaps = pinned.start < event.range.end && event.range.start < pinned.end;
        let is_a_pin = watch.is_pinning || cause == Cause::OtherCall || overlaps;
        if watch.holders == 0 || !is_sure(event) || !event.unmapped && is_a_pin {
            return;
        }
        // Memory that nothing pins is free to move.
        let matters = watch.is_pinned || !matches!(cause, Cause::Kernel | Cause::Fault);
        let is_missed = match watch.tracker.kind.hooks {
            Some(hooks) => matters && hooks.missed(&watch.range, watch.began),
            None => passes_hooks_by(cause),
        };
        watch.tracker.counts.note_change(is_missed, event.unmapped);
        if is_missed && !is_reported {
            let task = Task::Report(Holder::Cache, watch.change(event));
            self.has_misses = true;
            self.queue.push_back(task);
        }
    }

    /// Hears that a cache has pinned `range`.
    #[inline]
    pub(super) fn note_pin(&mut self, tracker: &'static Tracker, range: &Range<usize>) {
        if self.has_misses {
            self.queue.push_back(Task::NotePin(tracker, range.clone()));
        }
    }
}

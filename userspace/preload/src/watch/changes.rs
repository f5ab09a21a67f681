//! Decides what an event means for the verdict. A healthy program must never be accused, so only a
//! change that is sure counts.

use super::{
    table::{Id, Table, Watch},
    trace::{self, Posted},
};
use crate::host::{self, callers, Caller};
use std::ops::Range;
use ummunotify::{Cause, Event};
use ummunotify_stacks::{
    report::{Change, Holder, Miss},
    verdict::{self, misses},
};

/// Where a traced registration was made, and in which mapping.
pub(super) struct Origin {
    callers: Vec<Caller>,
    mapping: Option<String>,
}

impl Origin {
    #[cold]
    pub(super) fn here(address: usize) -> Box<Self> {
        Box::new(Self { callers: trace::theirs(callers()), mapping: host::mapping_at(address) })
    }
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

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// What is quick to say of a change to the registration of `range`.
pub(super) fn miss(holder: Holder, name: &str, range: &Range<usize>, event: &Event) -> Miss {
    let change = match event.cause() {
        Cause::Kernel => Change::Kernel,
        Cause::OtherProcess => Change::AnotherProcess,
        Cause::Fault => Change::Copied,
        Cause::Discard => Change::Discarded,
        Cause::MappedOver => Change::MappedOver,
        Cause::MovedOver => Change::MovedOver,
        Cause::File => Change::Truncated,
        _ if event.unmapped => Change::Unmapped,
        _ => Change::Replaced,
    };
    Miss {
        holder,
        name: name.into(),
        start: range.start as u64,
        end: range.end as u64,
        mapping: None,
        change,
        used_again: (holder == Holder::Cache).then_some(false),
        times: 1,
        time: verdict::now(),
        registered_at: Vec::new(),
        changed_at: Vec::new(),
        thread: event.thread(),
    }
}

/// Adds the rest.
pub(super) fn complete(
    miss: &mut Miss,
    origin: Option<&Origin>,
    changed_at: &[Caller],
) -> misses::BuildIds {
    let mut build_ids = Vec::new();
    miss.mapping = match origin {
        Some(origin) => {
            miss.registered_at = trace::locate(&origin.callers, &mut build_ids);
            origin.mapping.clone()
        }
        None => host::mapping_at(miss.start as usize),
    };
    miss.changed_at = trace::locate(changed_at, &mut build_ids);
    build_ids
}

impl Watch {
    pub(super) fn miss(&self, event: &Event) -> Miss {
        miss(self.guard.holder, &self.guard.name, &self.range, event)
    }

    pub(super) fn report(&self, miss: Miss, changed_at: &[Caller]) {
        misses::add(miss, |miss| complete(miss, self.origin.as_deref(), changed_at));
    }
}

impl Table {
    /// Counts the event of a cache's registration. `pinned` is what this thread has just pinned.
    ///
    /// A pin fires a watch when it breaks copy-on-write. That still ends the registration, since it
    /// cannot be told from a race, but it is no change that the transport's hooks should have seen.
    #[inline]
    pub(super) fn judge(&mut self, id: Id, event: &Event, pinned: &Range<usize>) {
        let (Some(watch), cause) = (self.get(id), event.cause()) else { return };
        let is_a_pin =
            || watch.is_pinning || cause == Cause::OtherCall || overlaps(pinned, &event.range);
        if watch.holders == 0 || !is_sure(event) || !event.unmapped && is_a_pin() {
            return;
        }
        // Memory that nothing pins is free to move.
        let matters = watch.is_held || !matches!(cause, Cause::Kernel | Cause::Fault);
        let is_missed = match watch.guard.hooks {
            Some(hooks) => matters && hooks.missed(&watch.range, watch.began),
            None => passes_hooks_by(cause),
        };
        watch.guard.counts.note_change(is_missed, event.unmapped);
        if is_missed {
            self.report_unless_in_a_window(id, event);
        }
    }

    /// The window's own watch reports that change.
    #[cold]
    fn report_unless_in_a_window(&mut self, id: Id, event: &Event) {
        let windows = self.ledgers.iter().filter(|ledger| ledger.is_of_windows);
        let windows = Vec::from_iter(windows.flat_map(|ledger| ledger.by_key.values().copied()));
        let is_hit =
            |window: Id| self.get(window).is_some_and(|it| overlaps(&it.range, &event.range));
        if !(is_a_replacement(event.cause()) && windows.into_iter().any(is_hit)) {
            self.get(id).inspect(|watch| watch.report(watch.miss(event), &[]));
        }
    }

    /// Gives each stack trace to the changes that its thread has made. A thread that has lost patience
    /// and posted two gets neither.
    pub(super) fn note_traces(&mut self, posted: &[Posted]) {
        for post in posted {
            let is_alone = posted.iter().filter(|other| other.thread == post.thread).count() == 1;
            let callers = if is_alone { post.callers() } else { Vec::new() };
            misses::note_trace(post.thread, |build_ids| trace::locate(&callers, build_ids));
            self.checked.note_trace(post.thread, &callers);
            for id in Vec::from_iter(self.ledgers.iter().flat_map(|it| it.stale.iter().copied())) {
                let Some(change) = self.get(id).and_then(|watch| watch.unreported.as_mut()) else {
                    continue;
                };
                if change.miss.thread.take_if(|thread| *thread == post.thread).is_some() {
                    change.changed_at = callers.clone();
                }
            }
        }
    }
}

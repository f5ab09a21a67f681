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
pub(super) fn passes_hooks_by(cause: Cause) -> bool {
    matches!(cause, Cause::File | Cause::OtherProcess | Cause::MovedOver)
}

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Watch {
    /// What is quick to say of a change.
    pub(super) fn miss(&self, event: Option<&Event>) -> Miss {
        let change = match event.map_or(Cause::Unknown, Event::cause) {
            Cause::Kernel => Change::Kernel,
            Cause::OtherProcess => Change::AnotherProcess,
            Cause::Fault => Change::Copied,
            Cause::Discard => Change::Discarded,
            Cause::MappedOver => Change::MappedOver,
            Cause::MovedOver => Change::MovedOver,
            Cause::File => Change::Truncated,
            _ if event.is_some_and(|event| event.unmapped) => Change::Unmapped,
            _ => Change::Replaced,
        };
        let holder = self.guard.holder;
        Miss {
            holder,
            name: self.held.as_ref().map_or(&*self.guard.name, |held| held.name).into(),
            start: self.range.start as u64,
            end: self.range.end as u64,
            mapping: None,
            change,
            used_again: (holder == Holder::Cache).then_some(false),
            times: 1,
            time: verdict::now(),
            registered_at: Vec::new(),
            changed_at: Vec::new(),
            thread: event.and_then(Event::thread),
        }
    }

    /// Adds the rest.
    pub(super) fn complete(&self, miss: &mut Miss) -> misses::BuildIds {
        let mut build_ids = Vec::new();
        miss.mapping = match &self.origin {
            Some(origin) => {
                miss.registered_at = trace::locate(&origin.callers, &mut build_ids);
                origin.mapping.clone()
            }
            None => host::mapping_at(self.range.start),
        };
        let changed_at =
            self.held.iter().map(|held| trace::locate(&held.changed_at, &mut build_ids));
        miss.changed_at = changed_at.flatten().collect();
        build_ids
    }

    pub(super) fn report(&self, miss: Miss) {
        misses::add(miss, |miss| self.complete(miss));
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
        if !(super::held::is_a_replacement(event.cause()) && windows.into_iter().any(is_hit)) {
            self.get(id).inspect(|watch| watch.report(watch.miss(Some(event))));
        }
    }

    /// Gives each stack trace to the changes that its thread has made. A thread that has lost patience
    /// and posted two gets neither.
    pub(super) fn note_traces(&mut self, posted: &[Posted]) {
        for post in posted {
            let is_alone = posted.iter().filter(|other| other.thread == post.thread).count() == 1;
            let callers = if is_alone { post.callers() } else { Vec::new() };
            misses::note_trace(post.thread, |build_ids| trace::locate(&callers, build_ids));
            for id in Vec::from_iter(self.ledgers.iter().flat_map(|it| it.stale.iter().copied())) {
                let Some(held) = self.get(id).and_then(|watch| watch.held.as_mut()) else {
                    continue;
                };
                let miss = held.change.as_mut();
                if miss.is_some_and(|miss| miss.thread.take_if(|it| *it == post.thread).is_some()) {
                    held.changed_at = callers.clone();
                }
            }
        }
    }
}

//! Finds the pins that the program still holds when their pages go: a window, a symmetric heap, or a buffer
//! that it has registered itself. Telling their cache cannot refresh those, since peers have their keys.
//!
//! The rule is the same for every stack: a pin is held if its cache cannot let it go. If its pages have been
//! replaced, that is reported. If they may only have been freed, it becomes a [checked](super::checked) pin.
//!
//! Most caches can say whether an entry is in use. libfabric cannot, so there we wait and see whether the pin
//! is still there once its domain has emptied its list of dead entries.

use super::{
    checked::{Owner, OwnerKind, Pin, Registration},
    queue::{is_a_replacement, is_sure, Change, Task},
    subscriptions::this_thread,
    table::{Id, Table},
};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};
use ummunotify::{Cause, Event};
use ummunotify_report::Holder;

/// No thread takes longer to release the dead entries that it has taken from a list.
const PATIENCE: Duration = Duration::from_secs(1);

/// A pin that libfabric has made.
pub(super) struct Unwrapped {
    pub(super) watch: Id,
    pub(super) registration: Registration,
    /// Its protection domain.
    pub(super) domain: usize,
    /// The thread that has made it, until that has subscribed to it. If none ever does, no cache has it.
    pub(super) unsubscribed: Option<libc::pthread_t>,
}

/// One of those whose pages have been replaced, and whose cache has been told so.
struct Unconfirmed {
    record: usize,
    domain: usize,
    change: Change,
    /// The latest thread to have pinned in its domain since.
    pinner: Option<libc::pthread_t>,
    /// When that thread pinned again. Its search in between has emptied the list.
    outlasted: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Unwrappeds {
    /// By the address of each one's `ibv_mr`.
    pub(super) by_record: FxHashMap<usize, Unwrapped>,
    unconfirmed: Vec<Unconfirmed>,
}

impl Table {
    /// Deals with those who hold the pins of a watch that has fired. Returns whether it has queued a report.
    #[inline]
    pub(super) fn judge_holders(&mut self, id: Id, event: &Event) -> bool {
        let Some(watch) = self.get(id).filter(|it| !it.is_pinning) else { return false };
        let is_replaced = is_sure(event) && is_a_replacement(event.cause());
        let in_use = watch.is_in_use(false).then(|| watch.registration());
        if in_use.is_none() && !is_replaced && watch.records.is_empty() {
            return false;
        }
        let (change, records) = (watch.change(event), watch.records.clone());
        let uncached = records.iter().filter_map(|record| self.unwrapped.by_record.get(record));
        let uncached =
            uncached.filter(|it| it.unsubscribed.is_some()).map(|it| it.registration.clone());
        let held = Vec::from_iter(in_use.into_iter().chain(uncached));
        match (held.is_empty(), is_replaced) {
            (true, true) => {
                self.get(id).into_iter().for_each(|it| it.replacement = Some(event.clone().into()))
            }
            (false, true) => self.queue.push_back(Task::Report(Holder::Transport, change)),
            (_, false) => held
                .iter()
                .for_each(|registration| self.go_on_checking(registration.clone(), &change)),
        }
        is_replaced && !held.is_empty()
    }

    #[cold]
    fn go_on_checking(
        &mut self,
        registration: Registration,
        Change { tracker, event, origin, .. }: &Change,
    ) {
        let is_freed = is_sure(event)
            && matches!(event.cause(), Cause::Release | Cause::Discard | Cause::Unknown);
        let freed = if is_freed { event.range.clone() } else { 0..0 };
        let owner = Owner { name: &tracker.name, kind: OwnerKind::Held };
        let pin = Pin::new(registration, owner, tracker.counts, origin.clone());
        if let Ok(pin) = self.add_checked(tracker.watcher, pin, &freed) {
            self.queue.push_back(Task::Identify(pin, freed));
        }
    }

    /// Hears that the cache of a watch whose pages were replaced has been told so.
    #[cold]
    pub(super) fn note_told(&mut self, id: Id, is_still_there: bool) {
        let Some((event, watch)) = self.get(id).and_then(|it| Some((it.replacement.take()?, it)))
        else {
            return;
        };
        let (change, records) = (watch.change(&event), watch.records.clone());
        if is_still_there && watch.is_in_use(true) {
            self.queue.push_back(Task::Report(Holder::Transport, change.clone()));
        }
        for record in records {
            let Some(&Unwrapped { domain, .. }) = self.unwrapped.by_record.get(&record) else {
                continue;
            };
            let change = change.clone();
            self.unwrapped.unconfirmed.push(Unconfirmed {
                record,
                domain,
                change,
                pinner: None,
                outlasted: None,
            });
        }
    }

    /// Adds a pin of libfabric's, whose search has come just before.
    pub(super) fn add_unwrapped(&mut self, pin: Unwrapped) {
        for it in self
            .unwrapped
            .unconfirmed
            .iter_mut()
            .filter(|it| it.domain == pin.domain && it.outlasted.is_none())
        {
            it.outlasted = (it.pinner.replace(this_thread()) == it.pinner).then(Instant::now);
        }
        self.report_unconfirmed(|it| it.outlasted.is_some_and(|since| since.elapsed() > PATIENCE));
        self.get(pin.watch)
            .into_iter()
            .for_each(|watch| watch.records.push(pin.registration.record));
        self.unwrapped.by_record.insert(pin.registration.record, pin);
    }

    /// Hears that the registration at `record` has been released.
    pub(crate) fn release_unwrapped(&mut self, record: usize) {
        let Some(pin) = self.unwrapped.by_record.remove(&record) else { return };
        self.get(pin.watch)
            .into_iter()
            .for_each(|watch| watch.records.retain(|other| *other != record));
        // That thread's own search would have released it, if it had been idle.
        self.report_unconfirmed(|it| {
            it.record == record && it.outlasted.is_some() && it.pinner == Some(this_thread())
        });
        self.unwrapped.unconfirmed.retain(|it| it.record != record);
    }

    /// Hears that the process is ending.
    pub(crate) fn report_what_has_outlasted(&mut self) {
        self.report_unconfirmed(|it| it.outlasted.is_some());
    }

    fn report_unconfirmed(&mut self, is_held: impl Fn(&Unconfirmed) -> bool) {
        while let Some(at) = self.unwrapped.unconfirmed.iter().position(&is_held) {
            let change = self.unwrapped.unconfirmed.swap_remove(at).change;
            self.queue.push_back(Task::Report(Holder::Transport, change));
        }
    }
}

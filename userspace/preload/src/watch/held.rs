//! Watches for registrations that we cannot refresh: a live window, or an unknown transport's.
//!
//! A program may free such memory and release the registration later. So a change that could be a
//! `free` is kept to ourselves, until the registration is used again.

use super::{
    changes::{is_sure, passes_hooks_by},
    table::{Id, Key, Table, Watch},
    Guard,
};
use crate::host::{self, Caller};
use std::ops::Range;
use ummunotify::{Cause, Event, Monitor};
use ummunotify_stacks::{
    report::{Holder, Miss},
    verdict::misses,
};

/// Beyond this size, taking the pages' ids would slow a registration of huge pages too much.
const MOST_IDENTIFIED: usize = 4 << 30;

pub(super) struct Held {
    pub(super) name: &'static str,
    /// The address by which the device knows its first byte.
    iova: usize,
    /// Those of its pages, as they were pinned. Without them, we cannot judge a single use.
    ids: Vec<u32>,
    /// Why it is stale, until a use has been reported.
    pub(super) change: Option<Miss>,
    pub(super) changed_at: Vec<Caller>,
    is_use_reported: bool,
}

/// Whether new pages are sure to have been put there on purpose.
pub(super) fn is_a_replacement(cause: Cause) -> bool {
    passes_hooks_by(cause) || cause == Cause::MappedOver
}

fn pages(range: &Range<usize>) -> Range<usize> {
    range.start / host::page_size()..range.end.div_ceil(host::page_size())
}

impl Guard {
    fn identify(&self, range: &Range<usize>) -> Option<Vec<u32>> {
        let (pages, monitor) = (pages(range), &self.watcher.monitor);
        let mut ids = vec![0; pages.len()];
        monitor.identify_pages(pages.start * host::page_size(), &mut ids).ok().map(|()| ids)
    }

    /// Watches a registration that has just been made. A window has no `iova`.
    pub(crate) fn hold(
        &'static self,
        key: Key,
        name: &'static str,
        range: Range<usize>,
        iova: Option<usize>,
    ) {
        let first = iova.and_then(|_| self.identify(&(range.start..range.start + 1)));
        // A device's memory has no pages of ours.
        let (false, Ok(mut table)) =
            (first.as_deref() == Some(&[Monitor::NO_PAGE]), self.watcher.table())
        else {
            return;
        };
        let id = table.add(self, key, range.clone());
        table.arm(id);
        drop(table);
        let is_identified = first.is_some() && range.len() <= MOST_IDENTIFIED;
        let ids = is_identified.then(|| self.identify(&range)).flatten().unwrap_or_default();
        let (iova, changed_at) = (iova.unwrap_or(range.start), Vec::new());
        let held = Held { name, iova, ids, change: None, changed_at, is_use_reported: false };
        if let Some(watch) = self.watcher.table().as_mut().ok().and_then(|table| table.get(id)) {
            (watch.held, watch.is_held) = (Some(held.into()), true);
        }
    }

    /// Reports what has happened to the registration `key`, and ends its watch.
    pub(crate) fn let_go(&self, key: Key) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        if let Some((id, _)) = table.find(self, key) {
            table.remove(id);
        }
    }

    /// The same, for all whose keys start with `first`.
    pub(crate) fn let_all_go(&self, first: usize) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        let theirs = table.ledger(self).by_key.iter().filter(|(key, _)| key.0 == first);
        Vec::from_iter(theirs.map(|(_, &id)| id)).into_iter().for_each(|id| table.remove(id));
    }

    /// Hears that the window `first` is open to its peers again. If its memory was freed and
    /// something else is there now, that is no longer harmless.
    pub(crate) fn note_exposure(&self, first: usize) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        self.reopen(table);
        for id in table.ledger(self).stale.clone() {
            let Some(watch) = table.get(id).filter(|watch| watch.key.0 == first) else { continue };
            let is_back = |_: &mut Miss| host::mapping_at(watch.range.start).is_some();
            if let Some(miss) = watch.held.as_mut().and_then(|held| held.change.take_if(is_back)) {
                watch.report(miss);
            }
        }
    }

    /// Hears that work is being posted over `len` bytes at `iova` of the registration `key`. If any of
    /// those pages is stale it says so, and ends the process if it `may_stop`.
    pub(crate) fn note_post(&self, key: Key, iova: usize, len: usize, may_stop: bool) {
        let Ok(table) = &mut self.watcher.drained() else { return };
        if self.reopen(table) {
            return;
        }
        let Some((_, watch)) = table.find(self, key).filter(|(_, it)| it.is_stale()) else {
            return;
        };
        let Some(held) = watch.held.as_ref().filter(|held| !held.is_use_reported) else { return };
        let start = watch.range.start.wrapping_add(iova.wrapping_sub(held.iova));
        if watch.has_changed(&(start..start.saturating_add(len))) == Some(true) {
            let miss = held.change.clone().unwrap_or_else(|| watch.miss(None));
            misses::note_use(miss, |miss| watch.complete(miss), may_stop);
            watch.held.iter_mut().for_each(|held| held.is_use_reported = true);
        }
    }
}

impl Watch {
    /// Whether any page of `part` is not the one that was pinned, if we can tell.
    fn has_changed(&self, part: &Range<usize>) -> Option<bool> {
        let (first, asked) = (pages(&self.range).start, pages(part));
        let then =
            self.held.as_ref()?.ids.get(asked.start.checked_sub(first)?..asked.end - first)?;
        let now = self.guard.identify(part).filter(|_| !part.is_empty())?;
        compare(then, &now)
    }
}

/// Whether any page has another id than it had. An unknown id is no proof, either way.
fn compare(then: &[u32], now: &[u32]) -> Option<bool> {
    let mut answer = Some(false);
    for (&then, &now) in then.iter().zip(now).filter(|(&then, _)| then != Monitor::NO_PAGE) {
        if then == Monitor::UNKNOWN_PAGE || now == Monitor::UNKNOWN_PAGE {
            answer = None;
        } else if then != now {
            return Some(true);
        }
    }
    answer
}

impl Table {
    /// Deals with an event of such a registration that did not keep it.
    #[cold]
    pub(super) fn judge_held(&mut self, id: Id, event: &Event) {
        let (Some(watch), cause) = (self.get(id), event.cause()) else { return };
        let is_a_window = watch.guard.holder == Holder::Window;
        let may_be_a_free = match cause {
            Cause::Release => true,
            Cause::Discard | Cause::Unknown => event.unmapped || !is_a_window,
            _ => false,
        };
        let miss = watch.miss(Some(event));
        if !may_be_a_free {
            // This waits until the change is over.
            self.arm(id);
            let Some(watch) = self.get(id) else { return };
            let is_deliberate = is_a_replacement(cause) || cause == Cause::Discard;
            let compared = watch.has_changed(&watch.range);
            if compared.unwrap_or(is_sure(event) && is_deliberate) {
                watch.report(miss.clone());
            }
            // Where we cannot tell yet, each post over the registration looks again.
            let has_ids = watch.held.as_ref().is_some_and(|held| !held.ids.is_empty());
            if !compared.unwrap_or(has_ids) {
                return;
            }
            self.disarm(id);
        }
        if let Some(held) = self.get(id).and_then(|watch| watch.held.as_mut()) {
            held.change = Some(miss);
        }
        self.fire(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_known_ids_that_differ_prove_a_change() {
        let (none, unknown) = (Monitor::NO_PAGE, Monitor::UNKNOWN_PAGE);
        assert_eq!(compare(&[7, none], &[7, 9]), Some(false));
        assert_eq!([compare(&[7], &[unknown]), compare(&[unknown], &[7])], [None; 2]);
        assert_eq!([compare(&[7, 8], &[unknown, 9]), compare(&[7], &[none])], [Some(true); 2]);
    }
}

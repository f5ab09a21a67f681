//! Finds out whether the suspect pages of a [checked](super::checked) pin have really changed, and tells
//! the verdict. It holds the table's lock only to take work and to put results back.
//!
//! A program is stopped only on proof. A page that we cannot identify is none, and neither is an address
//! with no mapping, since the program may have the same pages somewhere else.

use super::{
    changes::{self, Origin},
    checked::{pages, Entry, Key, Owner, OwnerKind, Pin, Registration, Suspicion},
    program_has_a_monitor,
    table::Table,
    Guard, Watcher,
};
use crate::host::{self, keeping_errno, page_size, politely};
use rangemap::RangeSet;
use std::{
    ops::Range,
    sync::atomic::Ordering::{Relaxed, SeqCst},
};
use ummunotify::{Monitor, Policy, Result};
use ummunotify_stacks::{
    report::{Holder, Miss},
    verdict::{self, misses},
};

/// How many pages are compared at a time.
const BATCH: usize = 512;

/// How many of a pin's freed ranges are looked at, to see whether it has outlived its memory.
const MOST_SAMPLES: usize = 8;

fn is_known(id: u32) -> bool {
    id != Monitor::NO_PAGE && id != Monitor::UNKNOWN_PAGE
}

impl Pin {
    /// An event's pages lie outside a range that was given with a tagged pointer.
    fn id_of(&self, page: usize) -> u32 {
        let at = page.wrapping_sub(pages(&self.registration.range).start);
        self.ids.get(at).copied().unwrap_or(Monitor::UNKNOWN_PAGE)
    }
}

/// Starts to check a registration that has just been made. Returns the guard whose gate posts must test.
pub(crate) fn check(owner: Owner, registration: Registration) -> Option<&'static Guard> {
    let checking = Watcher::open().and_then(|watcher| watcher.add_pin(owner, registration));
    checking.unwrap_or_else(|error| {
        if owner.kind == OwnerKind::Program {
            verdict::unknown(owner.name, &format!("we cannot check its registrations: {error}"));
        }
        None
    })
}

impl Watcher {
    fn identify(&self, pages: Range<usize>) -> Result<Vec<u32>> {
        let mut ids = vec![0; pages.len()];
        self.monitor.identify_pages(pages.start * page_size(), &mut ids).map(|()| ids)
    }

    fn add_pin(
        &'static self,
        owner: Owner,
        registration: Registration,
    ) -> Result<Option<&'static Guard>> {
        let counts = match owner.kind {
            OwnerKind::Program => verdict::checked(owner.name),
            _ => &self.uncounted,
        };
        let (range, all) = (registration.range.clone(), pages(&registration.range));
        if self.identify(all.start..all.start + 1)? == [Monitor::NO_PAGE] {
            counts.note_device_memory();
            return Ok(None);
        }
        let guard = Guard::for_holder(Holder::Transport);
        if registration.is_remote && matches!(self.policy, Policy::Required) {
            // A peer's use is out of our sight, so the job must stop without waiting for a post.
            self.start_helper();
        }
        let pin = Pin {
            ids: self.identify(all)?,
            origin: self.is_tracing.then(|| Origin::here(range.start)),
            miss: Default::default(),
            is_use_reported: false.into(),
            registration,
            owner,
            counts,
        };
        let mut table = self.table()?;
        // Closing a device ends its registrations, and we may not have seen that.
        let Registration { key, record, .. } = pin.registration;
        let gone = [table.checked.with_key(key), table.checked.with_record(record)];
        gone.into_iter().flatten().for_each(|cookie| _ = self.remove(&mut table, cookie));
        let cookie = table.checked.add(pin);
        let watched = self.monitor.register_with(range, cookie, self.lasting_options);
        watched.inspect_err(|_| _ = table.checked.remove(cookie))?;
        drop(table);
        counts.note_watch(true);
        Ok(guard)
    }

    fn remove(&self, table: &mut Table, cookie: u64) -> Option<Entry> {
        table.checked.remove(cookie).inspect(|_| _ = self.monitor.deregister(cookie))
    }

    /// The watcher of this process, if it has ever checked a pin.
    #[inline]
    pub(crate) fn checking() -> Option<&'static Self> {
        Self::get().filter(|watcher| watcher.holder(Holder::Transport).is_some())
    }

    /// Ends the checks of the registration at `record`. Returns it, if there was one.
    pub(crate) fn release(&self, record: usize) -> Option<(Owner, Registration)> {
        let entry = self.end(|table| table.checked.with_record(record)).pop()?;
        Some((entry.pin.owner, entry.pin.registration.clone()))
    }

    /// The same, for any old registration that had the key of a new one which we do not check.
    pub(crate) fn reuse_key(&self, key: Key) {
        if self.summary.may_be_suspect(key.1) {
            self.end(|table| table.checked.with_key(key));
        }
    }

    pub(crate) fn release_all(&self, is_ending: impl Fn(&Registration) -> bool) {
        self.end(|table| table.checked.matching(is_ending));
    }

    fn end<C: IntoIterator<Item = u64>>(&self, cookies: impl FnOnce(&Table) -> C) -> Vec<Entry> {
        let Ok(mut table) = self.drained() else { return Vec::new() };
        let queue = self.take_queue(&mut table);
        let cookies = cookies(&table).into_iter();
        let ended = Vec::from_iter(cookies.filter_map(|cookie| self.remove(&mut table, cookie)));
        drop(table);
        self.judge_replacements(queue);
        ended.iter().for_each(|entry| self.note_if_outlived(entry));
        ended
    }

    /// Drains, reports what has been replaced, and lets posts pass the gate if nothing is suspect.
    #[cold]
    pub(super) fn catch_up(&self) -> Result<()> {
        let queue = self.take_queue(&mut *self.drained()?);
        self.judge_replacements(queue);
        let table = self.table()?;
        let has_suspects = self.summary.has_suspects();
        self.summary.is_settled.store(has_suspects && table.checked.queue.is_empty(), Relaxed);
        self.holder(Holder::Transport).filter(|_| !has_suspects).inspect(|guard| guard.open());
        Ok(())
    }

    /// Call it before [`Self::check_post`], for each post that finds the gate shut.
    #[inline(always)]
    pub(crate) fn prepare_for_post(&self) {
        if self.monitor.changed() || !self.summary.is_settled.load(Relaxed) {
            let _ = politely(|| self.catch_up());
        }
    }

    /// Ends the process if work over `len` bytes at `iova` would move the wrong bytes.
    #[inline(always)]
    pub(crate) fn check_post(&self, key: Key, iova: usize, len: usize) {
        if self.summary.may_be_suspect(key.1) {
            self.check_suspect_post(key, iova, len);
        }
    }

    #[inline(never)]
    fn check_suspect_post(&self, key: Key, iova: usize, len: usize) {
        let find = || self.table().ok()?.checked.suspects_in(key, iova, len);
        keeping_errno(find).inspect(|suspicion| politely(|| self.judge_post(suspicion)));
    }

    #[cold]
    fn judge_post(&self, suspicion: &Suspicion) {
        if !self.has_changed(suspicion) {
            return;
        }
        // While one thread is stopping the process, no other may post those pages.
        let stops = !host::keeps_caches();
        if stops || !suspicion.pin.is_use_reported.swap(true, Relaxed) {
            let (miss, complete) = suspicion.miss();
            misses::note_use(miss, complete, stops);
        }
    }

    /// The caller must pass it to [`Self::judge_replacements`].
    fn take_queue(&self, table: &mut Table) -> Vec<Suspicion> {
        self.unjudged.fetch_add(table.checked.queue.len(), SeqCst);
        std::mem::take(&mut table.checked.queue)
    }

    fn judge_replacements(&self, queue: Vec<Suspicion>) {
        for suspicion in queue {
            let is_news = suspicion.pin.miss.get().is_none() && self.has_changed(&suspicion);
            // Such a program has heard of the change itself, and may be about to release the pin.
            if is_news && !program_has_a_monitor() {
                let (miss, complete) = suspicion.miss();
                misses::add(miss, complete);
            }
            self.unjudged.fetch_sub(1, SeqCst);
        }
    }

    fn note_if_outlived(&self, Entry { pin, released, .. }: &Entry) {
        let has_another_page = |page: usize| {
            let now = self.identify(page..page + 1).map_or(Monitor::UNKNOWN_PAGE, |ids| ids[0]);
            is_known(now) && is_known(pin.id_of(page)) && now != pin.id_of(page)
        };
        let mut samples = released.iter().take(MOST_SAMPLES).map(|pages| pages.start);
        if pin.registration.is_remote && samples.any(has_another_page) && !program_has_a_monitor() {
            pin.counts.note_outlived();
        }
    }

    /// Whether one of the pages is proved not to be the one that was pinned.
    fn has_changed(&self, suspicion: &Suspicion) -> bool {
        let batches = |all: &Range<usize>| {
            let end = all.end;
            all.clone().step_by(BATCH).map(move |first| first..end.min(first + BATCH))
        };
        let mut intact = RangeSet::new();
        for batch in suspicion.pages.iter().flat_map(batches) {
            let Ok(now) = self.identify(batch.clone()) else { return false };
            let pairs =
                Vec::from_iter(batch.clone().map(|page| suspicion.pin.id_of(page)).zip(now));
            let mut first = batch.start;
            for run in pairs.chunk_by(|a, b| compare(*a) == compare(*b)) {
                match compare(run[0]) {
                    Page::Another => return true,
                    Page::Absent if host::is_mapped(first * page_size()) => return true,
                    Page::Absent | Page::Unknown => {}
                    Page::Intact => intact.insert(first..first + run.len()),
                }
                first += run.len();
            }
        }
        self.table().into_iter().for_each(|mut table| table.checked.acquit(suspicion, &intact));
        false
    }
}

#[derive(Debug, PartialEq)]
enum Page {
    /// It is the same, or we never knew it and so can prove nothing.
    Intact,
    Unknown,
    Absent,
    Another,
}

fn compare((pinned, now): (u32, u32)) -> Page {
    match now {
        _ if now == pinned || !is_known(pinned) => Page::Intact,
        Monitor::UNKNOWN_PAGE => Page::Unknown,
        Monitor::NO_PAGE => Page::Absent,
        _ => Page::Another,
    }
}

impl Suspicion {
    /// The record of the pin's change, and what adds the parts that are slow to find out.
    fn miss(&self) -> (Miss, impl FnOnce(&mut Miss) -> misses::BuildIds + '_) {
        let Pin { registration, owner, counts, origin, miss, .. } = &*self.pin;
        let miss = miss.get_or_init(|| {
            counts.note_change(false, false);
            let new =
                changes::miss(Holder::Transport, owner.name, &registration.range, &self.event);
            Miss { thread: new.thread.filter(|_| self.changed_at.is_empty()), ..new }
        });
        (miss.clone(), |miss: &mut Miss| {
            changes::complete(miss, origin.as_deref(), &self.changed_at)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_id_proves_nothing() {
        let (none, unknown) = (Monitor::NO_PAGE, Monitor::UNKNOWN_PAGE);
        let pairs = [(7, 7), (unknown, 7), (none, 7), (7, unknown), (7, none), (7, 8)];
        let wanted =
            [Page::Intact, Page::Intact, Page::Intact, Page::Unknown, Page::Absent, Page::Another];
        assert_eq!(pairs.map(compare), wanted);
    }
}

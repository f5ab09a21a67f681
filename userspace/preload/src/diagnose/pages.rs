//! Finds out whether the suspect pages of a [checked](crate::pins::checked) pin have really changed.
//!
//! A program is stopped only on proof. A page that we cannot identify is none, and neither is an address
//! with no mapping, since the program may have the same pages somewhere else.

use super::{causes, program_has_had_events, trace::Origin};
use crate::{
    host::{self, keeping_errno, lock, page_size, preserving_thread_state},
    pins::{
        checked::{pages, Pin, Suspicion},
        Key, Kind, Owner, OwnerKind, Registration, Tracker, Watcher,
    },
};
use once_cell::race::OnceRef;
use rangemap::RangeSet;
use std::{ops::Range, sync::atomic::Ordering::Relaxed};
use ummunotify::{Monitor, Result};
use ummunotify_launch::options::{is_required, variable, REPORT};
use ummunotify_report::{
    verdict::{self, misses, Counts},
    Holder, Miss,
};
use ummunotify_stacks::State;

/// How many pages are compared at a time.
const BATCH: usize = 512;

/// Stands for the id of a page that had gone before we could ask for it.
const GONE: u32 = u32::MAX;

fn is_known(id: u32) -> bool {
    id != Monitor::NO_PAGE && id != Monitor::UNKNOWN_PAGE
}

impl Pin {
    /// An event's pages lie outside a range that was given with a tagged pointer.
    fn id_of(&self, page: usize) -> u32 {
        let at = page.wrapping_sub(pages(&self.registration.range).start);
        self.ids.get().and_then(|ids| ids.get(at)).copied().unwrap_or(Monitor::UNKNOWN_PAGE)
    }
}

/// The first stack to have had a checked pin, and the counts of all such stacks.
static QUIET: OnceRef<'static, (&str, Counts)> = OnceRef::new();

/// Those, for a verdict that has nothing else to name.
pub(crate) fn quiet_owner() -> Option<&'static (&'static str, Counts)> {
    QUIET.get()
}

impl Owner {
    /// Only code that has no cache at all gets a line of the verdict for its checked pins.
    pub(crate) fn counts(self) -> &'static Counts {
        match self.kind {
            OwnerKind::Program => {
                verdict::protected(self.name, State::Checked, None, || Counts::default().leak())
            }
            _ => &QUIET.get_or_init(|| Box::leak(Box::new((self.name, Counts::default())))).1,
        }
    }
}

/// Starts to check a registration that has just been made. Returns the tracker whose generation its posts
/// must test, if they are to be checked.
pub(crate) fn check(owner: Owner, registration: Registration) -> Option<&'static Tracker> {
    let checking = Watcher::open().and_then(|watcher| watcher.add_pin(owner, registration));
    checking.unwrap_or_else(|error| {
        if matches!(owner.kind, OwnerKind::Program | OwnerKind::Held) {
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
    ) -> Result<Option<&'static Tracker>> {
        let (counts, all) = (owner.counts(), pages(&registration.range));
        // A GPU's memory is slow to walk, and may be large.
        let mut ids = self.identify(all.start..all.end.min(all.start + 64))?;
        if ids.iter().all(|&id| id == Monitor::NO_PAGE) {
            counts.note_device_memory();
            return Ok(None);
        }
        ids.resize(all.len(), 0);
        self.monitor.identify_pages(
            (all.start + 64) * page_size(),
            ids.get_mut(64..).unwrap_or_default(),
        )?;
        let tracker = self.of_posts.get_or_try_init(|| {
            // A peer's use is out of our sight, so a replacement must be dealt with before any post.
            if self.is_tracing || is_required() || variable(REPORT).is_some() {
                self.start_helper();
            }
            Tracker::on(self, "", counts, Kind::default())
        })?;
        let origin = self.is_tracing.then(|| Origin::here(registration.range.start));
        let pin = Pin { ids: ids.into(), ..Pin::new(registration, owner, counts, origin) };
        self.table()?.add_checked(self, pin, &(0..0))?;
        counts.note_watch(true);
        Ok(Some(tracker).filter(|_| owner.kind != OwnerKind::Held))
    }

    pub(super) fn identify_late(&self, pin: &Pin, freed: &Range<usize>) {
        let all = pages(&pin.registration.range);
        let Ok(mut ids) = self.identify(all.clone()) else { return };
        let is_freed = |page: &usize| !freed.is_empty() && pages(freed).contains(page);
        all.zip(&mut ids).filter(|(page, _)| is_freed(page)).for_each(|(_, id)| *id = GONE);
        let _ = pin.ids.set(ids);
    }

    /// Drains, reports what has been replaced, and lets posts skip their checks if nothing is suspect.
    #[cold]
    pub(super) fn catch_up(&self) -> Result<()> {
        drop(self.drained()?);
        let _table = self.table()?;
        let has_suspects = self.summary.has_suspects();
        self.summary.is_caught_up.store(has_suspects, Relaxed);
        self.of_posts.get().filter(|_| !has_suspects).inspect(|tracker| tracker.open());
        Ok(())
    }

    /// Whether the summary of suspect pages may be out of date.
    #[inline(always)]
    pub(crate) fn is_behind(&self) -> bool {
        self.monitor.changed() || !self.summary.is_caught_up.load(Relaxed)
    }

    /// Call it before [`Self::check_post`], for each post that finds that the generation has moved.
    #[inline(always)]
    pub(crate) fn prepare_for_post(&self) {
        if self.is_behind() {
            let _ = preserving_thread_state(|| self.catch_up());
        }
    }

    /// Ends the process if work over `len` bytes at `iova` would move the wrong bytes.
    #[inline(always)]
    pub(crate) fn check_post(&self, key: Key, iova: usize, len: usize) {
        if self.summary.may_touch(key.1, iova, len) {
            self.check_suspect_post(key, iova, len);
        }
    }

    #[inline(never)]
    fn check_suspect_post(&self, key: Key, iova: usize, len: usize) {
        let find = || {
            self.monitor
                .check_process()
                .ok()
                .and_then(|()| lock(&self.table).checked.suspects_in(key, iova, len))
        };
        keeping_errno(find)
            .inspect(|suspicion| preserving_thread_state(|| self.judge_post(suspicion)));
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
            verdict::flush();
        }
    }

    pub(super) fn report_if_replaced(&self, suspicion: &Suspicion) {
        if suspicion.pin.miss.get().is_some() || !self.has_changed(suspicion) {
            return;
        }
        if program_has_had_events() {
            verdict::leave_undecided();
        } else {
            let (miss, complete) = suspicion.miss();
            misses::add(miss, complete);
        }
    }

    pub(super) fn count_if_outlived(&self, pin: &Pin, freed: &[usize]) {
        let has_another_page = |&page: &usize| {
            let now = self.identify(page..page + 1).map_or(Monitor::UNKNOWN_PAGE, |ids| ids[0]);
            compare((pin.id_of(page), now)) == Page::Another
        };
        if freed.iter().any(has_another_page) && !program_has_had_events() {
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
        lock(&self.table).checked.clear_suspicion(suspicion, &intact);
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
            let new = causes::miss(Holder::Transport, owner.name, &registration.range, &self.event);
            Miss { thread: new.thread.filter(|_| self.changed_at.callers.is_empty()), ..new }
        });
        (miss.clone(), |miss: &mut Miss| {
            causes::complete(miss, origin.as_deref(), &self.changed_at)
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

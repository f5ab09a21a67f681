//! The table of pins that no cache of ours refreshes, such as NCCL's or a program's own.
//!
//! A drain only marks pages as *suspect*, since most events change nothing. [`crate::diagnose`] later
//! compares those pages with the ones that were pinned, without the lock.

use super::{
    queue::{is_a_replacement, Task},
    summary::Summary,
    Table, Watcher,
};
use crate::{
    diagnose::trace::{Origin, Trace},
    host::page_size,
};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use slab::Slab;
use std::{
    ops::Range,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        Arc, OnceLock,
    },
};
use ummunotify::{Cause, Event, Result};
use ummunotify_report::{verdict::Counts, Miss};

/// How many of a pin's freed ranges are looked at, to see whether it has outlived its memory.
const MOST_SAMPLES: usize = 8;

/// A device's context and an lkey, by which a post names a pin.
pub(crate) type Key = (usize, u32);

/// Who has made a pin.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) name: &'static str,
    pub(crate) kind: OwnerKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OwnerKind {
    /// Code with no cache that we know. Its state is *checked*.
    Program,
    /// A stack whose cache is off, or which `--keep-caches` has left on. The verdict has named it already.
    Stack,
    /// A watched stack, for a pin that its cache does not have, or cannot let go. We do not see its posts.
    Held,
    /// Our cache, under a stack that is linked into the program, whose own pins we cannot tell apart.
    OurCache,
}

/// What libibverbs was asked to pin.
#[derive(Clone)]
pub(crate) struct Registration {
    /// The address of its `ibv_mr`, or of its cache's own record.
    pub(crate) record: usize,
    pub(crate) key: Key,
    pub(crate) range: Range<usize>,
    /// The address by which the device knows its first byte.
    pub(crate) iova: usize,
    /// Whether peers may use it.
    pub(crate) is_remote: bool,
}

/// What a diagnosis may use of a pin without the lock.
pub(crate) struct Pin {
    pub(crate) registration: Registration,
    pub(crate) owner: Owner,
    pub(crate) counts: &'static Counts,
    /// Those of its pages, as they were pinned.
    pub(crate) ids: OnceLock<Vec<u32>>,
    pub(crate) origin: Option<Arc<Origin>>,
    /// Its first change that was proved. Each pin is reported once.
    pub(crate) miss: OnceLock<Miss>,
    /// Only `--keep-caches` lets a process go on after that.
    pub(crate) is_use_reported: AtomicBool,
}

impl Pin {
    pub(crate) fn new(
        registration: Registration,
        owner: Owner,
        counts: &'static Counts,
        origin: Option<Arc<Origin>>,
    ) -> Self {
        let (ids, miss, is_use_reported) = Default::default();
        Self { registration, owner, counts, ids, origin, miss, is_use_reported }
    }
}

/// The numbers of the pages that hold `range`.
pub(crate) fn pages(range: &Range<usize>) -> Range<usize> {
    let shift = page_size().trailing_zeros();
    range.start >> shift..(range.end.saturating_sub(1) >> shift) + 1
}

struct Entry {
    pin: Arc<Pin>,
    cookie: u64,
    /// How many events it has had.
    events: u64,
    /// The pages that have had an event since they were last found intact.
    suspects: RangeSet<usize>,
    /// The pages that the program may have freed. It may well free memory first, and
    /// release its registration later.
    released: RangeSet<usize>,
    /// Whether the program may reach its pages through other addresses now.
    has_moved: bool,
    /// The event to report, if a page turns out to have changed.
    event: Option<Event>,
    changed_at: Trace,
}

/// Some pages of a pin that are to be compared.
pub(crate) struct Suspicion {
    pub(crate) pin: Arc<Pin>,
    pub(crate) pages: Vec<Range<usize>>,
    pub(crate) event: Event,
    pub(crate) changed_at: Trace,
    cookie: u64,
    events: u64,
}

impl Entry {
    fn suspicion(&self, pages: Vec<Range<usize>>) -> Option<Suspicion> {
        Some(Suspicion {
            pin: self.pin.clone(),
            event: self.event.clone().filter(|_| !pages.is_empty())?,
            pages,
            changed_at: self.changed_at.clone(),
            cookie: self.cookie,
            events: self.events,
        })
    }
}

/// It is set in the cookies of this table, and in no others.
const COOKIE_BIT: u64 = 1 << 31;

pub(crate) fn is_its_cookie(cookie: u64) -> bool {
    cookie & COOKIE_BIT != 0
}

fn place_of(cookie: u64) -> usize {
    (cookie & (COOKIE_BIT - 1)) as usize
}

#[derive(Default)]
pub(crate) struct Checked {
    pub(crate) summary: Arc<Summary>,
    entries: Slab<Entry>,
    by_key: FxHashMap<Key, u64>,
    by_record: FxHashMap<usize, u64>,
    /// For each thread whose stack trace is on its way, the pins that it has changed.
    awaiting_traces: FxHashMap<u32, Vec<u64>>,
    serial: u32,
}

impl Checked {
    fn get(&mut self, cookie: u64) -> Option<&mut Entry> {
        self.entries.get_mut(place_of(cookie)).filter(|entry| entry.cookie == cookie)
    }

    /// Calls `change` for an entry, and keeps the summary true.
    fn update(&mut self, cookie: u64, change: impl FnOnce(&mut Entry)) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(place_of(cookie)).filter(|it| it.cookie == cookie)?;
        let was_suspect = !entry.suspects.is_empty();
        change(entry);
        self.summary.update(&entry.pin.registration, was_suspect, &entry.suspects);
        Some(entry)
    }

    /// Returns its cookie. The caller must first have removed any pin with its key or its record.
    fn add(&mut self, pin: Arc<Pin>, freed: &Range<usize>) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        let cookie = (u64::from(self.serial) << 32) | COOKIE_BIT | self.entries.vacant_key() as u64;
        self.by_key.insert(pin.registration.key, cookie);
        self.by_record.insert(pin.registration.record, cookie);
        self.entries.insert(Entry {
            pin,
            cookie,
            events: 0,
            suspects: RangeSet::new(),
            released: (!freed.is_empty()).then(|| pages(freed)).into_iter().collect(),
            has_moved: false,
            event: None,
            changed_at: Trace::default(),
        });
        cookie
    }

    fn remove(&mut self, cookie: u64) -> Option<Entry> {
        self.update(cookie, |entry| entry.suspects.clear())?;
        let entry = self.entries.remove(place_of(cookie));
        self.by_key.remove(&entry.pin.registration.key);
        self.by_record.remove(&entry.pin.registration.record);
        Some(entry)
    }

    /// Takes an event from the drain. Returns the pages that may have been replaced on purpose.
    pub(super) fn mark(&mut self, event: &Event) -> Option<Suspicion> {
        let (hit, cause) = (pages(&event.range), event.cause());
        let entry = self.update(event.cookie, |entry| {
            let Registration { range, iova, .. } = &entry.pin.registration;
            entry.has_moved |= event.unmapped && *iova != range.start;
            entry.events += 1;
            match entry.has_moved || entry.pin.owner.kind == OwnerKind::Held {
                true => entry.suspects.clear(),
                false => entry.suspects.insert(hit.clone()),
            }
        })?;
        // The kernel cannot move a pinned page, and a call that only splits a mapping has no cause.
        let is_noise = cause == Cause::Kernel || !event.has_cause();
        if entry.has_moved || is_noise && entry.event.is_some() {
            return None;
        }
        (entry.event, entry.changed_at) = (Some(event.clone()), Trace::default());
        let is_replaced = is_a_replacement(cause) && entry.pin.owner.kind != OwnerKind::OurCache;
        let suspicion =
            is_replaced.then(|| entry.suspicion(entry.released.gaps(&hit).collect())).flatten();
        if !is_replaced && !is_noise {
            entry.released.insert(hit);
        }
        if let Some(thread) = event.thread() {
            self.awaiting_traces.entry(thread).or_default().push(event.cookie);
        }
        suspicion
    }

    pub(crate) fn note_trace(&mut self, thread: u32, trace: &Trace) {
        for cookie in self.awaiting_traces.remove(&thread).unwrap_or_default() {
            let is_its =
                |entry: &&mut Entry| entry.event.as_ref().and_then(Event::thread) == Some(thread);
            self.get(cookie)
                .filter(is_its)
                .into_iter()
                .for_each(|it| it.changed_at = trace.clone());
        }
    }

    /// The suspect pages among those of a post.
    #[inline]
    pub(crate) fn suspects_in(&self, key: Key, iova: usize, len: usize) -> Option<Suspicion> {
        let entry = self.entries.get(place_of(*self.by_key.get(&key)?))?;
        let registration = &entry.pin.registration;
        let start = registration.range.start.wrapping_add(iova.wrapping_sub(registration.iova));
        let posted = pages(&(start..start.checked_add(len).filter(|_| len != 0)?));
        if !entry.suspects.overlaps(&posted) || entry.pin.is_use_reported.load(Relaxed) {
            return None;
        }
        let clip = |it: &Range<usize>| it.start.max(posted.start)..it.end.min(posted.end);
        entry.suspicion(entry.suspects.overlapping(&posted).map(clip).collect())
    }

    /// Stops suspecting pages that were found `intact`, unless there has been another event since.
    pub(crate) fn clear_suspicion(&mut self, suspicion: &Suspicion, intact: &RangeSet<usize>) {
        self.update(suspicion.cookie, |entry| {
            for pages in intact.iter().filter(|_| entry.events == suspicion.events) {
                entry.suspects.remove(pages.clone());
                entry.released.remove(pages.clone());
            }
        });
    }
}

impl Table {
    /// Starts to check a pin. The pages in `freed` have gone already.
    pub(crate) fn add_checked(
        &mut self,
        watcher: &Watcher,
        pin: Pin,
        freed: &Range<usize>,
    ) -> Result<Arc<Pin>> {
        // Closing a device ends its registrations, and we may not have seen that.
        self.release_key(watcher, pin.registration.key);
        self.release_record(watcher, pin.registration.record);
        let (range, pin) = (pin.registration.range.clone(), Arc::new(pin));
        let cookie = self.checked.add(pin.clone(), freed);
        let watched = watcher.monitor.register_with(range, cookie, watcher.lasting_options);
        watched.inspect_err(|_| _ = self.checked.remove(cookie)).map(|()| pin)
    }

    fn release(&mut self, watcher: &Watcher, cookie: u64) -> Option<Arc<Pin>> {
        let Entry { pin, released, .. } = self.checked.remove(cookie)?;
        let _ = watcher.monitor.deregister(cookie);
        if pin.registration.is_remote && !released.is_empty() {
            let samples = released.iter().take(MOST_SAMPLES).map(|pages| pages.start);
            self.queue.push_back(Task::CountIfOutlived(pin.clone(), samples.collect()));
        }
        Some(pin)
    }

    /// Ends the checks of the registration at `record`. Returns it, if there was one.
    #[inline]
    pub(crate) fn release_record(&mut self, watcher: &Watcher, record: usize) -> Option<Arc<Pin>> {
        let cookie = *self.checked.by_record.get(&record)?;
        let _ = self.drain(watcher, 0..0);
        self.release(watcher, cookie)
    }

    pub(crate) fn release_key(&mut self, watcher: &Watcher, key: Key) {
        self.checked.by_key.get(&key).copied().and_then(|cookie| self.release(watcher, cookie));
    }

    pub(crate) fn release_checked(&mut self, watcher: &Watcher, is_ending: impl Fn(&Pin) -> bool) {
        let ending = self.checked.entries.iter().filter(|(_, entry)| is_ending(&entry.pin));
        let cookies = Vec::from_iter(ending.map(|(_, entry)| entry.cookie));
        cookies.into_iter().for_each(|cookie| _ = self.release(watcher, cookie));
    }
}

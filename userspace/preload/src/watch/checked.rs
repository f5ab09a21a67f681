//! The table of pins that no cache of ours refreshes, such as NCCL's or a program's own.
//!
//! A drain only marks pages as *suspect*, since most events change nothing. [`super::diagnose`] later
//! compares those pages with the ones that were pinned, without the lock.

use super::changes::{is_a_replacement, Origin};
use crate::host::{page_size, Caller};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use slab::Slab;
use std::{
    ops::Range,
    sync::{
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
        Arc, OnceLock,
    },
};
use ummunotify::{Cause, Event};
use ummunotify_stacks::{report::Miss, verdict::Counts};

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
    /// A cache that `--keep-caches` has left on.
    KeptCache,
    /// Our cache, under a stack that is linked into the program, whose own pins we cannot tell apart.
    OurCache,
}

/// What libibverbs was asked to pin.
#[derive(Clone)]
pub(crate) struct Registration {
    /// The address of its `ibv_mr`.
    pub(crate) record: usize,
    pub(crate) key: Key,
    pub(crate) range: Range<usize>,
    /// The address by which the device knows its first byte.
    pub(crate) iova: usize,
    /// Whether peers may use it.
    pub(crate) is_remote: bool,
}

/// What a diagnosis may use of a pin without the lock.
pub(super) struct Pin {
    pub(super) registration: Registration,
    pub(super) owner: Owner,
    pub(super) counts: &'static Counts,
    /// Those of its pages, as they were pinned.
    pub(super) ids: Vec<u32>,
    pub(super) origin: Option<Box<Origin>>,
    /// Its first change that was proved. Each pin is reported once.
    pub(super) miss: OnceLock<Miss>,
    /// Only `--keep-caches` lets a process go on after that.
    pub(super) is_use_reported: AtomicBool,
}

/// The numbers of the pages that hold `range`.
pub(super) fn pages(range: &Range<usize>) -> Range<usize> {
    let shift = page_size().trailing_zeros();
    range.start >> shift..(range.end.saturating_sub(1) >> shift) + 1
}

pub(super) struct Entry {
    pub(super) pin: Arc<Pin>,
    cookie: u64,
    /// How many events it has had.
    events: u64,
    /// The pages that have had an event since they were last found intact.
    suspects: RangeSet<usize>,
    /// The pages that the program may have freed. It may well free memory first, and
    /// release its registration later.
    pub(super) released: RangeSet<usize>,
    /// Whether the program may reach its pages through other addresses now.
    has_moved: bool,
    /// The event to report, if a page turns out to have changed.
    event: Option<Event>,
    changed_at: Vec<Caller>,
}

/// Some pages of a pin that are to be compared.
pub(super) struct Suspicion {
    pub(super) pin: Arc<Pin>,
    pub(super) pages: Vec<Range<usize>>,
    pub(super) event: Event,
    pub(super) changed_at: Vec<Caller>,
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

/// What a post reads of the table, without the lock.
#[derive(Default)]
pub(super) struct Summary {
    /// For each hash of an lkey, how many pins have suspect pages.
    suspects: [AtomicU32; 32],
    /// Whether some pages are suspect, and nothing has changed in the table since a post last saw that.
    pub(super) is_settled: AtomicBool,
}

impl Summary {
    #[inline(always)]
    fn count_for(&self, lkey: u32) -> &AtomicU32 {
        &self.suspects[(lkey.wrapping_mul(0x9e37_79b9) >> 27) as usize]
    }

    #[inline(always)]
    pub(super) fn may_be_suspect(&self, lkey: u32) -> bool {
        self.count_for(lkey).load(Relaxed) != 0
    }

    pub(super) fn has_suspects(&self) -> bool {
        self.suspects.iter().any(|count| count.load(Relaxed) != 0)
    }
}

/// It is set in the cookies of this table, and in no others.
const COOKIE_BIT: u64 = 1 << 31;

pub(super) fn is_its_cookie(cookie: u64) -> bool {
    cookie & COOKIE_BIT != 0
}

fn place_of(cookie: u64) -> usize {
    (cookie & (COOKIE_BIT - 1)) as usize
}

#[derive(Default)]
pub(super) struct Checked {
    pub(super) summary: Arc<Summary>,
    entries: Slab<Entry>,
    by_key: FxHashMap<Key, u64>,
    by_record: FxHashMap<usize, u64>,
    /// Pages that may have been replaced on purpose, which cannot wait for a post.
    pub(super) queue: Vec<Suspicion>,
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
        let count = self.summary.count_for(entry.pin.registration.key.1);
        match (was_suspect, !entry.suspects.is_empty()) {
            (false, false) => return Some(entry),
            (false, true) => _ = count.fetch_add(1, Relaxed),
            (true, false) => _ = count.fetch_sub(1, Relaxed),
            (true, true) => {}
        }
        self.summary.is_settled.store(false, Relaxed);
        Some(entry)
    }

    /// Returns its cookie. The caller must first have removed any pin with its key or its record.
    pub(super) fn add(&mut self, pin: Pin) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        let cookie = (u64::from(self.serial) << 32) | COOKIE_BIT | self.entries.vacant_key() as u64;
        self.by_key.insert(pin.registration.key, cookie);
        self.by_record.insert(pin.registration.record, cookie);
        self.entries.insert(Entry {
            pin: pin.into(),
            cookie,
            events: 0,
            suspects: RangeSet::new(),
            released: RangeSet::new(),
            has_moved: false,
            event: None,
            changed_at: Vec::new(),
        });
        cookie
    }

    pub(super) fn remove(&mut self, cookie: u64) -> Option<Entry> {
        self.update(cookie, |entry| entry.suspects.clear())?;
        let entry = self.entries.remove(place_of(cookie));
        self.by_key.remove(&entry.pin.registration.key);
        self.by_record.remove(&entry.pin.registration.record);
        Some(entry)
    }

    pub(super) fn with_key(&self, key: Key) -> Option<u64> {
        self.by_key.get(&key).copied()
    }

    pub(super) fn with_record(&self, record: usize) -> Option<u64> {
        self.by_record.get(&record).copied()
    }

    pub(super) fn matching(&self, is_wanted: impl Fn(&Registration) -> bool) -> Vec<u64> {
        let wanted = self.entries.iter().filter(|(_, entry)| is_wanted(&entry.pin.registration));
        wanted.map(|(_, entry)| entry.cookie).collect()
    }

    /// Takes an event from the drain.
    pub(super) fn mark(&mut self, event: &Event) {
        let (hit, cause) = (pages(&event.range), event.cause());
        let Some(entry) = self.update(event.cookie, |entry| {
            let Registration { range, iova, .. } = &entry.pin.registration;
            entry.has_moved |= event.unmapped && *iova != range.start;
            entry.events += 1;
            match entry.has_moved {
                true => entry.suspects.clear(),
                false => entry.suspects.insert(hit.clone()),
            }
        }) else {
            return;
        };
        // The kernel cannot move a pinned page, and a call that only splits a mapping has no cause.
        let is_noise = cause == Cause::Kernel || !event.has_cause();
        if entry.has_moved || is_noise && entry.event.is_some() {
            return;
        }
        (entry.event, entry.changed_at) = (Some(event.clone()), Vec::new());
        if is_a_replacement(cause) && entry.pin.owner.kind != OwnerKind::OurCache {
            let suspicion = entry.suspicion(entry.released.gaps(&hit).collect());
            self.queue.extend(suspicion);
        } else if !is_noise {
            entry.released.insert(hit);
        }
        if let Some(thread) = event.thread() {
            self.awaiting_traces.entry(thread).or_default().push(event.cookie);
        }
    }

    pub(super) fn note_trace(&mut self, thread: u32, callers: &[Caller]) {
        for cookie in self.awaiting_traces.remove(&thread).unwrap_or_default() {
            let is_its =
                |entry: &&mut Entry| entry.event.as_ref().and_then(Event::thread) == Some(thread);
            self.get(cookie)
                .filter(is_its)
                .into_iter()
                .for_each(|it| it.changed_at = callers.into());
        }
    }

    /// The suspect pages among those of a post.
    #[inline]
    pub(super) fn suspects_in(&self, key: Key, iova: usize, len: usize) -> Option<Suspicion> {
        let entry = self.entries.get(place_of(self.with_key(key)?))?;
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
    pub(super) fn acquit(&mut self, suspicion: &Suspicion, intact: &RangeSet<usize>) {
        self.update(suspicion.cookie, |entry| {
            for pages in intact.iter().filter(|_| entry.events == suspicion.events) {
                entry.suspects.remove(pages.clone());
                entry.released.remove(pages.clone());
            }
        });
    }
}

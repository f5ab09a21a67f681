//! What a cache, its handles and its reaper share, and the drain that connects it to the device.
//!
//! Lock order: the monitor's drain, then the ledger or `unreleased`. The backend is called under
//! none of them.

use super::{
    frames::Frames,
    limits::Limits,
    lookup::{
        entry::{Id, Payload},
        page_map::{PageMap, Reader},
    },
    siblings::Process,
    state::ledger::{Ledger, Retired},
};
use crate::{
    memory::{self, ForkWord},
    sync::{lock, thread_token, Mutex, MutexGuard},
    Backend, Error, Monitor, Result,
};
use std::sync::{atomic::AtomicUsize, Arc};

/// No counter has this value, so it sends every get the long way.
const NEVER: u64 = u64::MAX;

/// How a cache knows that its entries are still good.
#[allow(clippy::large_enum_variant)] // There is one, and it is on the heap.
pub(super) enum Basis {
    /// The device reports every change.
    Watched(Monitor),
    /// They are windows onto a peer's memory, which follow its changes by themselves.
    Attached,
    /// It does not know, for this reason, and so caches nothing.
    Uncached(Error),
}

/// What the builder has settled.
pub(super) struct Config {
    pub(super) limits: Limits,
    pub(super) alignment: usize,
    /// No registration may be longer, or end higher.
    pub(super) max_len: usize,
    pub(super) max_end: usize,
    /// Whether the addresses are this process's own.
    pub(super) is_own_memory: bool,
    pub(super) may_merge: bool,
    /// Whether a thread that does not use this cache may release its registrations.
    pub(super) releases_anywhere: bool,
    pub(super) print_stats: bool,
    /// It is there in checking mode.
    pub(super) frames: Option<Frames>,
}

/// An entry's payload. The C header knows that the region comes first.
#[repr(C)]
pub(super) struct Pinned<B: Backend> {
    pub(super) region: B::Region,
    /// Keeps the entry itself, and the backend, alive for the handles.
    pub(super) shared: Arc<Shared<B>>,
}

impl<B: Backend> Payload for Pinned<B> {
    #[inline]
    fn release(self, id: Id) {
        if self.shared.fork.check().is_err() {
            // A child shares the parent's device context, which both destructors would act on.
            return std::mem::forget(self);
        }
        self.shared.release(id, self.region);
    }
}

/// Keeps what misses write off the cache lines that hits read.
#[repr(align(128))]
struct Apart<T>(T);

pub(super) struct Shared<B: Backend> {
    pub(super) basis: Basis,
    pub(super) config: Config,
    pub(super) reader: Reader<Pinned<B>>,
    pub(super) page_size: usize,
    /// An uncached cache has no monitor to tell it of a fork.
    pub(super) fork: ForkWord,
    pub(super) process: &'static Process,
    /// The thread that built it, or that had its latest miss.
    home: Apart<AtomicUsize>,
    ledger: Mutex<Ledger<Pinned<B>>>,
    /// The regions that the backend could not release on the thread that dropped them.
    unreleased: Mutex<Vec<(Id, B::Region)>>,
    backend: Apart<B>,
}

impl<B: Backend> Shared<B> {
    pub(super) fn new(backend: B, basis: Basis, config: Config) -> Result<Self> {
        let map = PageMap::new()?;
        let counter = match &basis {
            Basis::Watched(monitor) => Some(monitor.counter_word()),
            _ => None,
        };
        // SAFETY: Both stay in place until `self` goes. Whoever clones the reader keeps `self`.
        let reader = unsafe { map.reader(counter) };
        reader.set_fresh_at(NEVER);
        Ok(Self {
            basis,
            reader,
            page_size: memory::page_size(),
            fork: ForkWord::new()?,
            process: Process::current(),
            home: Apart(AtomicUsize::new(thread_token())),
            ledger: Mutex::new(Ledger::new(map, config.limits)),
            config,
            unreleased: Mutex::new(Vec::new()),
            backend: Apart(backend),
        })
    }

    pub(super) fn backend(&self) -> &B {
        &self.backend.0
    }

    pub(super) fn home(&self) -> &AtomicUsize {
        &self.home.0
    }

    #[inline]
    pub(super) fn monitor(&self) -> Option<&Monitor> {
        match &self.basis {
            Basis::Watched(monitor) => Some(monitor),
            _ => None,
        }
    }

    /// Check for a fork first.
    #[inline]
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger<Pinned<B>>> {
        lock(&self.ledger)
    }

    /// Runs `change` under the lock, and then disposes of the entries that it retired.
    #[inline]
    pub(super) fn edit<R>(
        &self,
        change: impl FnOnce(&mut Ledger<Pinned<B>>, &mut Retired<Pinned<B>>) -> R,
    ) -> R {
        let mut retired = Retired::new();
        let result = change(&mut self.ledger(), &mut retired);
        self.dispose(&retired);
        result
    }

    /// Removes the watches. Dropping the list then deregisters whatever no handle holds.
    #[inline]
    pub(super) fn dispose(&self, retired: &Retired<Pinned<B>>) {
        retired.iter().filter_map(|&(cookie, _)| cookie).for_each(|cookie| self.unwatch(cookie));
    }

    #[inline(never)]
    pub(super) fn unwatch(&self, cookie: u64) {
        // If the watch has ended by itself this fails, and a stray event would be ignored.
        let _ = self.monitor().map(|monitor| monitor.deregister(cookie));
    }

    /// Does what is waiting to be done, if anything is, and lets hits take the short way again.
    #[inline]
    pub(super) fn catch_up(&self) -> Result<()> {
        let counter = self.monitor().map_or(0, Monitor::counter);
        if self.reader.is_fresh_at(counter) {
            return Ok(());
        }
        if self.monitor().is_some_and(Monitor::changed) {
            return self.drain();
        }
        self.reopen();
        Ok(())
    }

    pub(super) fn drain(&self) -> Result<()> {
        self.fork.check()?;
        let mut retired = Retired::new();
        // The callback only unlinks, since other threads' hits wait for it.
        let on_event = |event: crate::Event| {
            let mut ledger = self.ledger();
            // Only a live entry's pin is sure to have held the pages that were compared.
            let id = ledger
                .by_cookie(event.cookie)
                .filter(|&id| !(event.kept && ledger.entry(id).is_live()));
            if id.is_some_and(|id| ledger.kill(id, &mut retired)) {
                let counts = &mut ledger.stats.invalidations;
                *(if event.unmapped { &mut counts.unmapped } else { &mut counts.replaced }) += 1;
                // The event has ended the watch.
                if let Some((watch, _)) = retired.last_mut() {
                    *watch = None;
                }
            }
        };
        let result = self.monitor().map_or(Ok(()), |monitor| monitor.process(on_event));
        self.dispose(&retired);
        drop(retired);
        self.reopen();
        result
    }

    /// Releases what other threads could not. If nothing is left, and no event either, it lets hits
    /// take the short way.
    #[cold]
    fn reopen(&self) {
        let next = || lock(&self.unreleased).pop();
        while next().is_some_and(|(id, region)| self.release(id, region)) {}
        let unreleased = lock(&self.unreleased);
        let may_open = unreleased.is_empty() && self.config.frames.is_none();
        match self.monitor().map_or(Some(0), Monitor::handled_counter) {
            Some(counter) if may_open => self.reader.set_fresh_at(counter),
            _ => {}
        }
    }

    /// Deregisters the region of an entry that has no references left, and frees the entry.
    /// Returns false if that has to wait for another thread's next call.
    #[inline]
    fn release(&self, id: Id, region: B::Region) -> bool {
        let kept = self.backend().release(region);
        let is_released = kept.is_none();
        match kept {
            None => self.ledger().vacate(id, true),
            Some(region) => {
                let mut unreleased = lock(&self.unreleased);
                unreleased.push((id, region));
                self.reader.set_fresh_at(NEVER);
            }
        }
        is_released
    }
}

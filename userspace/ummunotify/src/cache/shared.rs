//! What the cache, its handles and its reaper share, and the drain that connects it to the device.
//!
//! Lock order: the monitor's drain, then the ledger. The backend is called under neither.

use super::{
    entry::Entry,
    index::Index,
    ledger::{take_last_watch, Ledger, Limits, Retired},
    slab::{Id, Slab},
    table::Table,
};
use crate::{
    memory::{self, ForkWord},
    sync::{lock, Mutex, MutexGuard},
    Backend, Monitor, Result,
};

/// Keeps what misses write off the cache lines that hits read.
#[repr(align(128))]
struct Apart<T>(T);

pub(super) struct Shared<B: Backend> {
    /// The monitor, or why nothing is cached.
    pub(super) monitor: Result<Monitor>,
    pub(super) index: Index<B>,
    pub(super) limits: Limits,
    pub(super) page_size: usize,
    pub(super) alignment: usize,
    /// An uncached cache has no monitor to tell it of a fork.
    pub(super) process: ForkWord,
    ledger: Apart<Mutex<Ledger>>,
    backend: Apart<B>,
}

impl<B: Backend> Shared<B> {
    pub(super) fn new(
        backend: B,
        monitor: Result<Monitor>,
        limits: Limits,
        alignment: usize,
    ) -> Result<Self> {
        let ((table, writer), page_size) = (Table::new(), memory::page_size());
        Ok(Self {
            monitor,
            index: Index { table, entries: Slab::new() },
            limits,
            page_size,
            alignment: alignment.max(page_size),
            process: ForkWord::new()?,
            ledger: Apart(Mutex::new(Ledger::new(writer))),
            backend: Apart(backend),
        })
    }

    pub(super) fn backend(&self) -> &B {
        &self.backend.0
    }

    pub(super) fn entry(&self, id: Id) -> &Entry<B> {
        self.index.entry(id)
    }

    /// Check for a fork first.
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger.0)
    }

    /// Runs `change` under the lock, and then disposes of the entries that it retired.
    pub(super) fn edit<R>(&self, change: impl FnOnce(&mut Ledger, &mut Retired<B>) -> R) -> R {
        let mut retired = Retired::new();
        let result = change(&mut self.ledger(), &mut retired);
        self.dispose(&retired);
        result
    }

    /// Removes the watches. Dropping the list then deregisters whatever no handle holds.
    #[inline]
    fn dispose(&self, retired: &Retired<B>) {
        retired.iter().filter_map(|&(cookie, _)| cookie).for_each(|cookie| self.unwatch(cookie));
    }

    pub(super) fn unwatch(&self, cookie: u64) {
        // It fails only if the watch has ended by itself, and a stray event would be ignored.
        let _ = self.monitor.as_ref().map(|monitor| monitor.deregister(cookie));
    }

    /// Applies the device's events, if there are any.
    #[inline]
    pub(super) fn catch_up(&self) -> Result<()> {
        match &self.monitor {
            Ok(monitor) if monitor.changed() => self.drain(),
            _ => Ok(()),
        }
    }

    pub(super) fn drain(&self) -> Result<()> {
        let Ok(monitor) = &self.monitor else { return self.process.check() };
        let mut retired = Retired::new();
        // The callback only unlinks, since other threads' hits wait for it.
        let result = monitor.process(|event| {
            let mut ledger = self.ledger();
            let id = ledger.records.by_cookie(event.cookie);
            if id.is_some_and(|id| ledger.kill(&self.index, id, &mut retired)) {
                let counts = &mut ledger.stats.invalidations;
                *(if event.unmapped { &mut counts.unmapped } else { &mut counts.replaced }) += 1;
                if event.ended {
                    take_last_watch(&mut retired);
                }
            }
        });
        self.dispose(&retired);
        result
    }

    /// Deregisters the region of an entry that has no references left, and frees the entry.
    pub(super) fn release(&self, id: Id, region: B::Region) {
        if self.process.check().is_err() {
            // The child shares the parent's device context, and would destroy its registration.
            return std::mem::forget(region);
        }
        drop(region);
        let mut ledger = self.ledger();
        ledger.stats.pinned_bytes -= self.entry(id).range().len();
        ledger.records.vacate(id);
    }
}

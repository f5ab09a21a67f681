//! What a cache and its handles share: the drain that connects it to the device, and the release of
//! registrations.
//!
//! Lock order: the monitor's drain, the table, `unreleased`. The backend is called under none of them.

use super::{
    gpu::GpuEntries,
    lookup::{
        entry::{Id, Payload},
        page_map::PageMap,
        reader::Reader,
    },
    process::{Evictors, Process},
    setup::Config,
    state::table::{Retired, Table},
    Mode, Stats,
};
use crate::{
    memory::{self, ForkWord},
    sync::{
        atomic::{AtomicU64, Ordering},
        lock, Mutex, MutexGuard,
    },
    Backend, Error, Monitor, Result,
};
use std::sync::{atomic::AtomicBool, Arc};

/// No counter has this value, so it sends every get by the slow path.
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

/// An entry's payload. The C header knows that the registration comes first.
#[repr(C)]
pub(super) struct Pinned<B: Backend> {
    pub(super) registration: B::Region,
    /// Keeps the entry itself, and the backend, alive for the handles.
    pub(super) core: Arc<Core<B>>,
}

impl<B: Backend> Payload for Pinned<B> {
    #[inline]
    fn release(self, id: Id) {
        if self.core.fork.check().is_err() {
            // A child shares the parent's device context, which both destructors would act on.
            return std::mem::forget(self);
        }
        self.core.release(id, self.registration);
    }
}

/// Keeps what misses write off the cache lines that hits read.
#[repr(align(128))]
struct Apart<T>(T);

pub(super) struct Core<B: Backend> {
    basis: Basis,
    pub(super) config: Config,
    pub(super) reader: Reader<Pinned<B>>,
    pub(super) page_size: usize,
    /// An uncached cache has no monitor to tell it of a fork.
    pub(super) fork: ForkWord,
    pub(super) process: &'static Process,
    /// While the device's counter has this value, a get has nothing to do first.
    caught_up_at: AtomicU64,
    /// Whether its descriptor has been closed, and the device could not be opened again.
    is_cut_off: AtomicBool,
    evictors: Apart<Evictors>,
    table: Mutex<Table<Pinned<B>>>,
    pub(super) gpu: GpuEntries<B>,
    /// The registrations that the backend could not release on the thread that dropped them.
    unreleased: Mutex<Vec<(Id, B::Region)>>,
    backend: Apart<B>,
}

impl<B: Backend> Core<B> {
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
            caught_up_at: AtomicU64::new(NEVER),
            is_cut_off: false.into(),
            evictors: Apart(Evictors::new()),
            table: Mutex::new(Table::new(map, config.limits)),
            config,
            gpu: GpuEntries::new(),
            unreleased: Mutex::new(Vec::new()),
            backend: Apart(backend),
        })
    }

    pub(super) fn backend(&self) -> &B {
        &self.backend.0
    }

    pub(super) fn evictors(&self) -> &Evictors {
        &self.evictors.0
    }

    #[inline]
    pub(super) fn monitor(&self) -> Option<&Monitor> {
        match &self.basis {
            Basis::Watched(monitor) if !self.is_cut_off.load(Ordering::Relaxed) => Some(monitor),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn may_cache(&self) -> bool {
        self.monitor().is_some() || matches!(self.basis, Basis::Attached)
    }

    pub(super) fn mode(&self) -> Mode<'_> {
        match (self.fork.check(), &self.basis) {
            (Err(_), _) => Mode::Uncached(&Error::Forked),
            (_, Basis::Uncached(reason)) => Mode::Uncached(reason),
            _ if self.may_cache() => Mode::Cached,
            _ => Mode::Uncached(&Error::DescriptorLost),
        }
    }

    pub(super) fn stats(&self) -> Stats {
        let (hits, entries) = self.gpu.counts();
        let host = self.table().stats();
        Stats { hits: host.hits + hits, entries: host.entries + entries, ..host }
    }

    /// Check for a fork first.
    #[inline]
    pub(super) fn table(&self) -> MutexGuard<'_, Table<Pinned<B>>> {
        lock(&self.table)
    }

    /// Runs `change` under the lock, and then disposes of the entries that it retired.
    #[inline]
    pub(super) fn edit<R>(
        &self,
        change: impl FnOnce(&mut Table<Pinned<B>>, &mut Retired<Pinned<B>>) -> R,
    ) -> R {
        let mut retired = Retired::new();
        let result = change(&mut self.table(), &mut retired);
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

    /// Sends every get by the slow path, until one has called [`Self::finish_pending_work`].
    pub(super) fn close_fast_path(&self) {
        self.caught_up_at.store(NEVER, Ordering::Relaxed);
        self.reader.set_fresh_at(NEVER);
    }

    #[inline]
    pub(super) fn is_caught_up(&self) -> bool {
        self.reader.counter() == self.caught_up_at.load(Ordering::Acquire)
    }

    /// Does what is waiting to be done, if anything is. Only a thread that uses the cache may.
    #[inline]
    pub(super) fn catch_up(&self) -> Result<()> {
        if self.is_caught_up() {
            return Ok(());
        }
        self.catch_up_slowly()
    }

    #[cold]
    fn catch_up_slowly(&self) -> Result<()> {
        let drained = match self.drain() {
            Err(Error::DescriptorLost) => self.recover(),
            other => other,
        };
        // Without a reaper, this thread would have made the same releases itself.
        self.evictors().await_departure();
        self.finish_pending_work();
        drained
    }

    /// Hands the device's events to the table. That only unlinks, since other threads' hits wait.
    pub(super) fn drain(&self) -> Result<()> {
        let Some(monitor) = self.monitor().filter(|monitor| monitor.changed()) else {
            return Ok(());
        };
        let mut retired = Retired::new();
        let result = monitor.process(|event| match self.config.is_local {
            true => self.table().defer(event),
            false => _ = self.table().apply(&event, &mut retired),
        });
        self.dispose(&retired);
        result
    }

    /// Finishes what other threads could not. If nothing is left, and no event either, it lets hits
    /// take the fast path again.
    pub(super) fn finish_pending_work(&self) {
        self.release_leftovers();
        self.edit(|table, retired| {
            table.apply_deferred(retired);
            let unreleased = lock(&self.unreleased);
            let counter =
                self.monitor().map_or(Some(self.reader.counter()), Monitor::handled_counter);
            let Some(counter) = counter.filter(|_| unreleased.is_empty()) else { return };
            self.caught_up_at.store(counter, Ordering::Release);
            // The fast path cannot tell a partial hit, and checks no frames.
            if self.config.limits.allows_partial_hits && self.config.frames.is_none() {
                self.reader.set_fresh_at(counter);
            }
        });
    }

    /// Starts afresh with a new file of the device, after other code has closed our descriptor.
    #[cold]
    pub(super) fn recover(&self) -> Result<()> {
        let (Some(monitor), mut retired) = (self.monitor(), Retired::new()) else { return Ok(()) };
        let turn = monitor.take_turn()?;
        if monitor.is_lost() {
            let mut table = self.table();
            self.close_fast_path();
            // Their watches go with the old file.
            table.invalidate(&(0..usize::MAX), &mut retired);
            self.is_cut_off.store(monitor.reopen(&turn).is_err(), Ordering::Relaxed);
            self.evictors().forget_the_reaper();
        }
        drop(turn);
        Ok(())
    }

    pub(super) fn release_leftovers(&self) {
        let next = || lock(&self.unreleased).pop();
        while next().is_some_and(|(id, registration)| self.release(id, registration)) {}
    }

    /// Ends the registration of an entry that has no references left, and frees the entry.
    /// Returns false if that has to wait for another thread's next call.
    #[inline]
    fn release(&self, id: Id, registration: B::Region) -> bool {
        let kept = self.backend().release(registration);
        let is_released = kept.is_none();
        match kept {
            None => self.table().vacate(id, true),
            Some(registration) => {
                let mut unreleased = lock(&self.unreleased);
                unreleased.push((id, registration));
                self.close_fast_path();
            }
        }
        is_released
    }
}

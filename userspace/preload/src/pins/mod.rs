//! The table of the process's pins, and the drain that marks those whose pages may have changed.
//!
//! The process has one [`Watcher`], with one monitor and one drain, and each cache has a [`Tracker`]. A drain
//! only marks and queues. Each adapter then tells its cache, at a moment that is safe for that cache, and
//! retires the watch. Until then, that cache's hits take a slow path. [`crate::diagnose`] takes from the
//! queue once the lock is free.
//!
//! Lock order: the transport's own locks, `Watcher::diagnosing`, `Watcher::table`, the monitor's, the verdict's.

pub(crate) mod checked;
pub(crate) mod held;
mod hook_log;
pub(crate) mod queue;
mod subscriptions;
mod summary;
mod table;
mod tracker;
mod wrapped;

use crate::{
    diagnose::{self, Helper},
    host::lock,
};
pub(crate) use checked::{Key, Owner, OwnerKind, Registration};
pub(crate) use hook_log::HookLog;
use once_cell::race::OnceRef;
use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr,
    sync::{
        atomic::{AtomicPtr, Ordering},
        Arc, Mutex, MutexGuard, OnceLock,
    },
};
pub(crate) use subscriptions::Subscriptions;
use summary::Summary;
pub(crate) use table::Table;
pub(crate) use tracker::{GenerationCheck, Kind, Tracker};
use ummunotify::{Monitor, Result, WatchOptions};
pub(crate) use wrapped::{after_stray_pin, before_stray_pin, is_for_a_tracker};

pub(crate) struct Watcher {
    pub(crate) monitor: Monitor,
    /// Held for every call of the monitor but those that identify pages.
    pub(crate) table: Mutex<Table>,
    /// Held by the one thread that is working through the table's queue.
    pub(crate) diagnosing: Mutex<()>,
    pub(crate) summary: Arc<Summary>,
    /// For a cache's watches, which end with their first change.
    options: WatchOptions,
    /// For those of checked pins, which stay.
    lasting_options: WatchOptions,
    pub(crate) is_tracing: bool,
    helper: OnceLock<Option<Helper>>,
    /// The tracker whose generation the posts of checked pins test.
    pub(crate) of_posts: OnceRef<'static, Tracker>,
}

static WATCHER: AtomicPtr<Watcher> = AtomicPtr::new(ptr::null_mut());

/// The table, under its lock. Whatever has been queued is diagnosed once this is dropped.
pub(crate) struct Locked<'a>(ManuallyDrop<MutexGuard<'a, Table>>, &'a Watcher);

impl Deref for Locked<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let has_work = !self.queue.is_empty();
        // SAFETY: It is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        if has_work {
            diagnose::work_through_the_queue(self.1);
        }
    }
}

impl Watcher {
    fn new(monitor: Monitor) -> Self {
        let (plain, is_tracing) = (WatchOptions::new(), diagnose::trace::is_wanted());
        let signals = is_tracing && diagnose::trace::listen();
        let lasting_options = if signals { plain.signalling() } else { plain.with_cause() };
        let table = Table::default();
        Self {
            monitor,
            summary: table.checked.summary.clone(),
            table: table.into(),
            diagnosing: Mutex::default(),
            options: lasting_options.once().certain(),
            lasting_options,
            is_tracing,
            helper: OnceLock::new(),
            of_posts: OnceRef::new(),
        }
    }

    pub(crate) fn helper(&self) -> Option<&Helper> {
        self.helper.get()?.as_ref()
    }

    pub(crate) fn start_helper(&'static self) -> Option<&'static Helper> {
        self.helper.get_or_init(|| Helper::start(self)).as_ref()
    }

    /// In a forked child, this may be its parent's.
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        // SAFETY: It is null, or comes from a box that is never freed.
        unsafe { WATCHER.load(Ordering::Acquire).as_ref() }
    }

    /// Opens the device, unless this process has already.
    pub(crate) fn open() -> Result<&'static Self> {
        loop {
            let old = Self::get();
            if let Some(watcher) = old.filter(|old| old.monitor.check_process().is_ok()) {
                return Ok(watcher);
            }
            let new = Box::into_raw(Box::new(Self::new(Monitor::open()?)));
            let old = old.map_or(ptr::null_mut(), |old| ptr::from_ref(old).cast_mut());
            if WATCHER.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: Nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// Fails in a forked child, where the lock may be held for ever.
    #[inline]
    pub(crate) fn table(&self) -> Result<Locked<'_>> {
        self.monitor.check_process().map(|()| Locked(ManuallyDrop::new(lock(&self.table)), self))
    }

    /// The table, with every change so far marked in it. It fails if we can no longer know them.
    #[inline]
    pub(crate) fn drained(&self) -> Result<Locked<'_>> {
        let mut table = self.table()?;
        table.drain(self, 0..0).map(|()| table)
    }
}

#[cfg(test)]
fn rig<const N: usize>() -> (ummunotify::Simulator, [&'static Tracker; N]) {
    let (simulator, monitor) = ummunotify::Simulator::new().unwrap();
    let watcher = &*Box::leak(Box::new(Watcher::new(monitor)));
    let counts = || &*Box::leak(Box::default());
    (simulator, [(); N].map(|()| Tracker::on(watcher, "test", counts(), Kind::default()).unwrap()))
}

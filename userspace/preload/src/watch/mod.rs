//! Knows which registrations of the transports' caches are stale.
//!
//! The process has one [`Watcher`], with one monitor and one drain, and each cache has a [`Guard`].
//! A drain only marks registrations as stale. Each adapter then tells its cache, at a moment that is
//! safe for that cache, and retires the watch. Until then, that cache's hits take a slow path.
//!
//! Lock order: the transport's own locks, `Watcher::table`, the monitor's.

mod guard;
mod hook_log;
mod pins;
mod purger;
mod subscriptions;
mod table;

use crate::host::lock;
pub(crate) use guard::{Gate, Guard};
pub(crate) use hook_log::HookLog;
pub(crate) use pins::{after_stray_pin, before_stray_pin, is_for_a_guard};
use purger::Purger;
use std::{
    ptr,
    sync::{
        atomic::{AtomicPtr, Ordering},
        Mutex, MutexGuard, OnceLock,
    },
};
pub(crate) use subscriptions::Subscriptions;
use table::Table;
use ummunotify::{Monitor, Result};

pub(crate) struct Watcher {
    pub(crate) monitor: Monitor,
    /// Held for every call of the monitor.
    table: Mutex<Table>,
    purger: OnceLock<Option<Purger>>,
}

static WATCHER: AtomicPtr<Watcher> = AtomicPtr::new(ptr::null_mut());

impl Watcher {
    fn new(monitor: Monitor) -> Self {
        Self { monitor, table: Mutex::default(), purger: OnceLock::new() }
    }

    /// In a forked child, this may be its parent's.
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
    fn table(&self) -> Result<MutexGuard<'_, Table>> {
        self.monitor.check_process().map(|()| lock(&self.table))
    }

    /// The table, with every change so far marked in it. It fails if we can no longer know them.
    #[inline]
    fn drained(&self) -> Result<MutexGuard<'_, Table>> {
        let mut table = self.table()?;
        table.drain(&self.monitor, 0..0).map(|()| table)
    }
}

#[cfg(test)]
fn rig<const N: usize>() -> (ummunotify::Simulator, [&'static Guard; N]) {
    let (simulator, monitor) = ummunotify::Simulator::new().unwrap();
    let watcher = &*Box::leak(Box::new(Watcher::new(monitor)));
    let counts = || &*Box::leak(Box::default());
    (simulator, [(); N].map(|()| Guard::on(watcher, "test", counts(), None).unwrap()))
}

//! Knows which registrations of the transports' caches are stale.
//!
//! The process has one [`Watcher`], with one monitor and one drain, and each cache has a [`Guard`].
//! A drain only marks registrations as stale. Each adapter then tells its cache, at a moment that is
//! safe for that cache, and retires the watch. Until then, that cache's hits take a slow path.
//!
//! Lock order: the transport's own locks, `Watcher::table`, the monitor's, the verdict's.

mod changes;
mod guard;
mod held;
mod helper;
mod hook_log;
mod pins;
mod subscriptions;
mod table;
mod trace;

use crate::host::lock;
pub(crate) use guard::{Gate, Guard};
use helper::Helper;
pub(crate) use hook_log::HookLog;
pub(crate) use pins::{after_stray_pin, before_stray_pin, is_for_a_guard};
use std::{
    ptr,
    sync::{
        atomic::{AtomicPtr, Ordering},
        Mutex, MutexGuard, OnceLock,
    },
};
pub(crate) use subscriptions::Subscriptions;
use table::Table;
use ummunotify::{Monitor, Result, WatchOptions};
use ummunotify_stacks::report::Holder;

pub(crate) struct Watcher {
    pub(crate) monitor: Monitor,
    /// Held for every call of the monitor.
    table: Mutex<Table>,
    options: WatchOptions,
    is_tracing: bool,
    helper: OnceLock<Option<Helper>>,
    /// The guards of all windows, and of all unknown transports.
    holders: [OnceLock<Option<&'static Guard>>; 2],
}

static WATCHER: AtomicPtr<Watcher> = AtomicPtr::new(ptr::null_mut());

impl Watcher {
    fn new(monitor: Monitor) -> Self {
        let (plain, is_tracing) = (WatchOptions::new().once().certain(), trace::is_wanted());
        let signals = is_tracing && trace::listen();
        let options = if signals { plain.signalling() } else { plain.with_cause() };
        let (table, helper, holders) = Default::default();
        Self { monitor, table, options, is_tracing, helper, holders }
    }

    fn helper(&self) -> Option<&Helper> {
        self.helper.get()?.as_ref()
    }

    fn start_helper(&'static self) -> Option<&'static Helper> {
        self.helper.get_or_init(|| Helper::start(self)).as_ref()
    }

    /// The guard that [`Guard::for_holder`] has made, if it has.
    #[inline]
    pub(crate) fn holder(&self, holder: Holder) -> Option<&'static Guard> {
        *self.holders[usize::from(holder == Holder::Window)].get()?
    }

    pub(crate) fn has_watches(&self) -> bool {
        self.table().is_ok_and(|table| table.ledgers.iter().any(|it| !it.by_key.is_empty()))
    }

    /// Hears of the last changes. `exit` may have been called from a signal handler, under our lock.
    pub(crate) fn finish(&self) {
        for _ in (0..100).take_while(|_| self.monitor.check_process().is_ok()) {
            if let Ok(mut table) = self.table.try_lock() {
                let _ = table.drain(&self.monitor, 0..0);
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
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
    (simulator, [(); N].map(|()| Guard::on(watcher, "test", counts(), None).unwrap().leak()))
}

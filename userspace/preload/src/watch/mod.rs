//! Knows which registrations of the transports' caches are stale.
//!
//! The process has one [`Watcher`], with one monitor and one drain, and each cache has a [`Guard`].
//! A drain only marks registrations as stale. Each adapter then tells its cache, at a moment that is
//! safe for that cache, and retires the watch. Until then, that cache's hits take a slow path.
//!
//! Lock order: the transport's own locks, `Watcher::table`, the monitor's, the verdict's.

mod changes;
mod checked;
mod diagnose;
mod guard;
mod helper;
mod hook_log;
mod pins;
mod subscriptions;
mod table;
mod trace;
mod windows;

use crate::host::lock;
use checked::Summary;
pub(crate) use checked::{Key, Owner, OwnerKind, Registration};
pub(crate) use diagnose::check;
pub(crate) use guard::{Gate, Guard};
use helper::Helper;
pub(crate) use hook_log::HookLog;
pub(crate) use pins::{after_stray_pin, before_stray_pin, is_for_a_guard};
use std::{
    fs,
    os::fd::AsRawFd,
    ptr,
    sync::{
        atomic::{AtomicPtr, AtomicUsize, Ordering},
        Arc, Mutex, MutexGuard, OnceLock,
    },
};
pub(crate) use subscriptions::Subscriptions;
use table::Table;
use ummunotify::{Monitor, Policy, Result, WatchOptions};
use ummunotify_stacks::{report::Holder, verdict::Counts};

pub(crate) struct Watcher {
    pub(crate) monitor: Monitor,
    /// Held for every call of the monitor.
    table: Mutex<Table>,
    summary: Arc<Summary>,
    /// For a cache's watches, which end with their first change.
    options: WatchOptions,
    /// For those of checked pins, which stay.
    lasting_options: WatchOptions,
    /// How many suspicions have left the queue, and are still being looked into.
    unjudged: AtomicUsize,
    policy: Policy,
    /// For the pins that no verdict counts.
    uncounted: Counts,
    is_tracing: bool,
    helper: OnceLock<Option<Helper>>,
    /// The guards of all windows, and of all checked pins.
    holders: [OnceLock<Option<&'static Guard>>; 2],
}

static WATCHER: AtomicPtr<Watcher> = AtomicPtr::new(ptr::null_mut());

impl Watcher {
    fn new(monitor: Monitor) -> Self {
        let (plain, is_tracing) = (WatchOptions::new(), trace::is_wanted());
        let signals = is_tracing && trace::listen();
        let lasting_options = if signals { plain.signalling() } else { plain.with_cause() };
        let table = Table::default();
        Self {
            monitor,
            summary: table.checked.summary.clone(),
            table: table.into(),
            options: lasting_options.once().certain(),
            lasting_options,
            unjudged: 0.into(),
            policy: Policy::from_environment().unwrap_or_default(),
            uncounted: Counts::default(),
            is_tracing,
            helper: OnceLock::new(),
            holders: Default::default(),
        }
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

    /// Hears of the last changes, and waits for other threads to report theirs. `exit` may have been
    /// called from a signal handler in the middle of our own work, so neither wait is for ever.
    pub(crate) fn finish(&self) {
        let within = |milliseconds, is_ready: &dyn Fn() -> bool| {
            for _ in 0..milliseconds {
                if is_ready() {
                    return true;
                }
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            false
        };
        if self.monitor.check_process().is_ok() && within(100, &|| self.table.try_lock().is_ok()) {
            self.release_all(|_| true);
            within(2000, &|| self.unjudged.load(Ordering::SeqCst) == 0);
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

/// Whether the program has opened the device itself, as it has if it uses our cache.
pub(crate) fn program_has_a_monitor() -> bool {
    let mut ours = crate::verbs::cache_descriptors();
    ours.extend(Watcher::get().map(|watcher| watcher.monitor.as_raw_fd()));
    fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().any(|entry| {
        fs::read_link(entry.path()).is_ok_and(|it| it.as_os_str() == ummunotify::DEVICE_PATH)
            && ours.iter().all(|fd| entry.file_name() != *fd.to_string())
    })
}

#[cfg(test)]
fn rig<const N: usize>() -> (ummunotify::Simulator, [&'static Guard; N]) {
    let (simulator, monitor) = ummunotify::Simulator::new().unwrap();
    let watcher = &*Box::leak(Box::new(Watcher::new(monitor)));
    let counts = || &*Box::leak(Box::default());
    (simulator, [(); N].map(|()| Guard::on(watcher, "test", counts(), None).unwrap().leak()))
}

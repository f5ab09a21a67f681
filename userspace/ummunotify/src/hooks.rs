//! Release callbacks, for transports that keep a cache of their own.

use crate::{Error, Event, Monitor, Result, WatchOptions};
use std::{
    fmt,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        atomic::{AtomicBool, AtomicU64, Ordering},
        Arc, Mutex, MutexGuard, PoisonError,
    },
};

/// Which releases the subscribers hear of.
///
/// Do not pass this on as Open MPI's `OPAL_MEMORY_FREE_SUPPORT` or `OPAL_MEMORY_MUNMAP_SUPPORT`.
/// Transports read those bits as "every release is reported, as it happens", and would then
/// neither watch nor drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// None, since the device is unavailable. Do not cache.
    None,
    /// Those of watched ranges, and only during [`Hooks::drain`]. Watch before pinning, and drain
    /// before each lookup.
    WatchedRangesOnDrain,
}

/// Names a watched range. It is also the `cookie` of that range's events, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WatchId(pub u64);

/// Names a subscriber.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubscriberId(pub u64);

struct Subscriber {
    id: SubscriberId,
    active: AtomicBool,
    callback: Box<dyn Fn(&Event) + Send + Sync>,
}

/// Tells any number of subscribers when watched memory is released or replaced.
///
/// Subscribers hear only of watched ranges, and only during [`drain`](Self::drain). So the rule
/// is: **watch before pinning, and drain before each lookup**.
///
/// ```no_run
/// # fn forget(_: std::ops::Range<usize>) {}
/// # let buffer = 0x1000..0x2000;
/// let hooks = ummunotify::Hooks::new();
/// hooks.subscribe(|event| forget(event.range.clone()))?;
///
/// let watch = hooks.watch(buffer)?; // then pin
/// hooks.drain()?; // then look up
/// hooks.unwatch(watch)?; // after unpinning
/// # Ok::<(), ummunotify::Error>(())
/// ```
pub struct Hooks {
    monitor: Result<Monitor>,
    /// Replaced as a whole, so that callbacks run with no lock held.
    subscribers: Mutex<Arc<[Arc<Subscriber>]>>,
    next_id: AtomicU64,
}

impl Hooks {
    /// Opens the device. Without it, [`support`](Self::support) is [`Support::None`], `drain`
    /// does nothing, and the other calls fail with the reason.
    pub fn new() -> Self {
        Self::over(Monitor::open())
    }

    fn over(monitor: Result<Monitor>) -> Self {
        Self { monitor, subscribers: Mutex::default(), next_id: AtomicU64::new(1) }
    }

    /// Which releases the subscribers hear of. In a forked child, none.
    pub fn support(&self) -> Support {
        self.monitor().map_or(Support::None, |_| Support::WatchedRangesOnDrain)
    }

    /// Why the support level is [`Support::None`], if it is.
    pub fn unavailable(&self) -> Option<Error> {
        self.monitor().err()
    }

    fn monitor(&self) -> Result<&Monitor> {
        let monitor = self.monitor.as_ref().map_err(Error::duplicate)?;
        monitor.check_process().map(|()| monitor)
    }

    fn subscribers(&self) -> MutexGuard<'_, Arc<[Arc<Subscriber>]>> {
        self.subscribers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Watches `range` until it is unwatched. If this fails, do not cache the range. It does
    /// for memory that is [not ordinary](Error::NotOrdinary), of whose changes no event need come.
    pub fn watch(&self, range: Range<usize>) -> Result<WatchId> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.monitor()?
            .register_with(range, id, WatchOptions::new().only_ordinary_memory())
            .map(|()| WatchId(id))
    }

    /// Ends a watch, and drops its undelivered event. A callback may call this.
    pub fn unwatch(&self, watch: WatchId) -> Result<()> {
        self.monitor()?.deregister(watch.0)
    }

    /// Adds a callback. Subscribers are called oldest first, by one thread at a time.
    pub fn subscribe(
        &self,
        callback: impl Fn(&Event) + Send + Sync + 'static,
    ) -> Result<SubscriberId> {
        self.monitor()?;
        let id = SubscriberId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let new = Subscriber { id, active: AtomicBool::new(true), callback: Box::new(callback) };
        let mut subscribers = self.subscribers();
        *subscribers = subscribers.iter().cloned().chain([Arc::new(new)]).collect();
        Ok(id)
    }

    /// Removes a callback. Once this returns, no other thread is running it, and none will.
    pub fn unsubscribe(&self, id: SubscriberId) -> Result<()> {
        let _turn = match self.monitor()?.take_turn() {
            // A callback is calling, so the turn is ours already.
            Err(Error::Reentered) => None,
            turn => Some(turn?),
        };
        let mut subscribers = self.subscribers();
        let removed = subscribers.iter().find(|subscriber| subscriber.id == id).cloned();
        let removed = removed.ok_or(Error::UnknownCookie(id.0))?;
        removed.active.store(false, Ordering::Relaxed);
        *subscribers = subscribers.iter().filter(|other| other.id != id).cloned().collect();
        // The callback's destructor may call us.
        drop(subscribers);
        Ok(())
    }

    /// Tells every subscriber of each watched range that has changed.
    ///
    /// With nothing to tell, it makes no system call and takes no lock. If a callback panics,
    /// the next drain repeats that event to all.
    #[inline]
    pub fn drain(&self) -> Result<()> {
        if self.changed() {
            return self.process();
        }
        Ok(())
    }

    /// Whether [`drain`](Self::drain) has anything to do.
    #[inline]
    pub fn changed(&self) -> bool {
        self.monitor.as_ref().is_ok_and(Monitor::changed)
    }

    /// Like `drain`, but always asks the device. Call it when [`fd`](Self::fd) polls readable.
    pub fn process(&self) -> Result<()> {
        self.monitor()?.process(|event| {
            let subscribers = self.subscribers().clone();
            for subscriber in subscribers.iter().filter(|s| s.active.load(Ordering::Relaxed)) {
                (subscriber.callback)(&event);
            }
        })
    }

    /// A descriptor that polls readable when there is something to [`process`](Self::process).
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.monitor().ok().map(Monitor::as_fd)
    }
}

impl Default for Hooks {
    fn default() -> Self {
        Self::new()
    }
}

/// The monitor must have no ranges registered.
impl From<Monitor> for Hooks {
    fn from(monitor: Monitor) -> Self {
        Self::over(Ok(monitor))
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").field("monitor", &self.monitor).finish_non_exhaustive()
    }
}

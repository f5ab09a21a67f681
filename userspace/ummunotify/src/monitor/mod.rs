//! The device, made safe across threads and `fork`.

mod backlog;
pub(crate) mod device;
mod event;
mod options;

pub use event::{Cause, Event};
pub use options::WatchOptions;

use crate::{
    memory::ForkWord,
    sync::{
        atomic::{AtomicU64, AtomicUsize, Ordering},
        lock, thread_token, Mutex, MutexGuard,
    },
    Error, Result,
};
use backlog::Backlog;
use device::Device;
use nix::errno::Errno;
use std::{
    fmt,
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    ptr::NonNull,
    sync::Arc,
};
use ummunotify_uapi as uapi;

fn failure(action: &'static str, errno: Errno) -> Error {
    if errno == device::LOST {
        return Error::DescriptorLost;
    }
    Error::os(action, errno)
}

fn region(range: &Range<usize>, user_cookie: u64, flags: u32) -> uapi::RegisterIoctl {
    let (start, end) = (range.start as u64, range.end as u64);
    uapi::RegisterIoctl { start, end, user_cookie, flags, reserved: 0 }
}

/// Watches ranges of this process's address space.
///
/// Register a range **before** pinning it. From then on, [`changed`](Self::changed) turns true
/// before any of its pages is replaced, by whatever thread, process or kernel task.
///
/// The descriptor is close-on-exec, and polls readable when there is something to
/// [`process`](Self::process). Do not read from it yourself.
///
/// In a forked child `changed` is true, every other call fails with [`Error::Forked`], and
/// dropping the monitor leaves the parent's watches alone.
pub struct Monitor {
    /// Points into `device`.
    counter: NonNull<AtomicU64>,
    /// One more than the counter whose events have all been handled. One comparison thus covers
    /// both a change and a fork.
    handled: ForkWord,
    device: Arc<dyn Device>,
    /// Held for a whole drain.
    drain: Mutex<()>,
    /// The thread that holds `drain`, or 0.
    drainer: AtomicUsize,
    /// Held across each read and deregistration, so that a cookie's old events and those of its
    /// next use cannot be confused. Never held during a callback.
    backlog: Mutex<Backlog>,
}

// SAFETY: `counter` is in effect a `&AtomicU64`, and the other fields are `Send` and `Sync`.
unsafe impl Send for Monitor {}
// SAFETY: As above.
unsafe impl Sync for Monitor {}
// A panic in a callback leaves the monitor whole.
impl std::panic::UnwindSafe for Monitor {}
impl std::panic::RefUnwindSafe for Monitor {}

impl Monitor {
    /// Opens `/dev/ummunotify`. Each monitor has its own ranges and events.
    ///
    /// # Errors
    ///
    /// Chiefly [`Error::NotLoaded`] and [`Error::PermissionDenied`].
    pub fn open() -> Result<Self> {
        Self::over(Arc::new(device::Kernel::open()?))
    }

    pub(crate) fn over(device: Arc<dyn Device>) -> Result<Self> {
        Ok(Self {
            counter: NonNull::from(device.counter()),
            handled: ForkWord::new()?,
            device,
            drain: Mutex::new(()),
            drainer: AtomicUsize::new(0),
            backlog: Mutex::new(Backlog::new()),
        })
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.device.is_simulated()
    }

    /// Watches `range` under `cookie`, until it is deregistered: it stays watched after it fires.
    ///
    /// Ranges may be unaligned, unmapped, or overlap others. The call waits for any change to
    /// the range that is already under way.
    ///
    /// # Errors
    ///
    /// [`Error::BadRange`], [`Error::CookieInUse`], [`Error::LimitReached`], [`Error::Forked`].
    pub fn register(&self, range: Range<usize>, cookie: u64) -> Result<()> {
        self.register_with(range, cookie, WatchOptions::new())
    }

    /// Like [`register`](Self::register), with options.
    ///
    /// # Errors
    ///
    /// The same, and [`Error::NotOrdinary`].
    #[inline]
    pub fn register_with(
        &self,
        range: Range<usize>,
        cookie: u64,
        options: WatchOptions,
    ) -> Result<()> {
        self.check_process()?;
        let region = region(&range, cookie, options.flags);
        if let Some(old_cookie) = options.old_cookie {
            // The call may sleep, so it cannot hold the backlog. With one cookie for both, we could
            // then not tell the old watch's events from the new one's.
            let may_combine = old_cookie != cookie && !range.is_empty();
            if may_combine && self.device.replace(uapi::ReplaceIoctl { region, old_cookie }).is_ok()
            {
                lock(&self.backlog).cancel(old_cookie);
                return Ok(());
            }
            // A failed call may have dropped the old watch, and left its events.
            let _ = self.deregister(old_cookie);
        }
        if range.is_empty() {
            return Err(Error::BadRange(range));
        }
        self.device.register(region).map_err(|errno| match errno {
            Errno::EINVAL if self.is_in_use(cookie) => Error::CookieInUse(cookie),
            Errno::EINVAL => Error::BadRange(range),
            Errno::ENOSPC => Error::LimitReached,
            Errno::ENXIO => Error::NotOrdinary(range),
            _ => failure("watch a range", errno),
        })
    }

    /// The device has one errno for a bad range and a busy cookie: try a range that is never bad.
    #[cold]
    fn is_in_use(&self, cookie: u64) -> bool {
        let _no_reads = lock(&self.backlog);
        let probe = self.device.register(region(&(0..1), cookie, 0));
        probe.and_then(|()| self.device.unregister(cookie)) == Err(Errno::EINVAL)
    }

    /// Stops watching, and drops the cookie's events, even those already read from the device.
    ///
    /// A callback that another thread has already begun is not waited for.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownCookie`], [`Error::Forked`].
    pub fn deregister(&self, cookie: u64) -> Result<()> {
        self.check_process()?;
        let mut backlog = lock(&self.backlog);
        match self.device.unregister(cookie) {
            Ok(()) => _ = backlog.cancel(cookie),
            // The device has ended the watch, but our caller may not have heard yet.
            Err(Errno::EINVAL) if backlog.cancel(cookie) => {}
            Err(Errno::EINVAL) => return Err(Error::UnknownCookie(cookie)),
            Err(errno) => return Err(failure("stop watching a range", errno)),
        }
        Ok(())
    }

    /// The id of an address that surely has no ordinary page.
    pub const NO_PAGE: u32 = uapi::PAGE_ID_NONE;

    /// The id of a page that has no page-table entry now, and may still be the same. It proves nothing.
    pub const UNKNOWN_PAGE: u32 = uapi::PAGE_ID_UNKNOWN;

    /// Fills `ids` with a number for each page from `start`, which must be aligned. While a pin holds a
    /// page, its number is the same or [`UNKNOWN_PAGE`](Self::UNKNOWN_PAGE), unless the page has left
    /// that address.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`].
    pub fn identify_pages(&self, start: usize, ids: &mut [u32]) -> Result<()> {
        const BATCH: usize = 512;
        self.check_process()?;
        let starts = (start..).step_by(BATCH * crate::memory::page_size());
        ids.chunks_mut(BATCH).zip(starts).try_for_each(|(ids, start)| {
            self.device.identify(start, ids).map_err(|errno| failure("identify pages", errno))
        })
    }

    /// Whether there is an event whose callback has not yet returned, on any thread.
    ///
    /// This is two loads and a comparison, with no system call.
    #[inline]
    pub fn changed(&self) -> bool {
        self.handled_counter().is_none()
    }

    /// The counter, if the callbacks for all of its events have returned.
    #[doc(hidden)]
    #[inline]
    pub fn handled_counter(&self) -> Option<u64> {
        let counter = self.counter();
        (counter.wrapping_add(1) == self.handled.word().load(Ordering::Acquire)).then_some(counter)
    }

    /// Only a relaxed load is sure to work on a read-only page. It is enough, since all that a new
    /// value leads to is a system call.
    #[inline]
    pub(crate) fn counter(&self) -> u64 {
        self.counter_word().load(Ordering::Relaxed)
    }

    /// It stays in place when the monitor moves.
    #[doc(hidden)]
    #[inline]
    pub fn counter_word(&self) -> &AtomicU64 {
        // SAFETY: `device` keeps it valid, by the contract of its trait.
        unsafe { self.counter.as_ref() }
    }

    /// Calls `callback` for every event that was pending on entry, and perhaps some newer ones.
    ///
    /// It waits for another thread's call to finish first, and ends even if events keep coming.
    /// The callback may register and deregister. If it panics, the next call sees that event
    /// again.
    ///
    /// # Errors
    ///
    /// [`Error::Reentered`] from inside a callback, and [`Error::Forked`].
    pub fn process(&self, mut callback: impl FnMut(Event)) -> Result<()> {
        self.drain(&mut callback)
    }

    fn drain(&self, callback: &mut dyn FnMut(Event)) -> Result<()> {
        let _turn = self.take_turn()?;
        let goal = self.counter();
        // Each pending event has moved the counter, and they come oldest first.
        let mut budget = goal - (self.handled.word().load(Ordering::Relaxed) - 1);
        let mut backlog = lock(&self.backlog);
        let handled = loop {
            let Some(event) = backlog.peek() else {
                // Unless newer events have come, a LAST is owed, which keeps the descriptor readable.
                if budget == 0 && self.counter() != goal {
                    break goal;
                }
                match backlog.refill(&*self.device) {
                    Ok(true) => continue,
                    Ok(false) => break goal,
                    Err(errno) => return Err(failure("read events", errno)),
                }
            };
            if event.kind == uapi::EVENT_TYPE_INVAL {
                drop(backlog);
                callback(Event::new(event));
                // If the callback forked, the child must neither read on nor publish.
                self.check_process()?;
                backlog = lock(&self.backlog);
            }
            backlog.advance();
            if event.kind != uapi::EVENT_TYPE_LAST {
                budget = budget.saturating_sub(1);
            } else if event.user_cookie_counter >= goal {
                // An older LAST is left from a drain that panicked.
                break event.user_cookie_counter;
            }
        };
        self.handled.word().store(handled + 1, Ordering::Release);
        Ok(())
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.device.is_lost()
    }

    /// Starts afresh with a new file of the device, and with no watches.
    pub(crate) fn reopen(&self, _turn: &Turn<'_>) -> Result<()> {
        let mut backlog = lock(&self.backlog);
        self.device.reopen()?;
        *backlog = Backlog::new();
        self.handled.word().store(1, Ordering::Release); // Loom cannot reach this.
        Ok(())
    }

    /// Waits until no other thread is draining, and keeps it so.
    pub(crate) fn take_turn(&self) -> Result<Turn<'_>> {
        self.check_process()?;
        let me = thread_token();
        if self.drainer.load(Ordering::Relaxed) == me {
            return Err(Error::Reentered);
        }
        let guard = lock(&self.drain);
        self.drainer.store(me, Ordering::Relaxed);
        Ok(Turn { drainer: &self.drainer, _guard: guard })
    }

    /// Fails with [`Error::Forked`] unless this process opened the monitor.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.handled.check()
    }

    /// The two words behind [`changed`](Self::changed), for bindings that inline it.
    ///
    /// It is true when the first, plus one, differs from the second. Load both with acquire
    /// ordering. They are valid while the monitor lives, and must never be written.
    pub fn raw_words(&self) -> (*const u64, *const u64) {
        (self.counter.as_ptr().cast_const().cast(), std::ptr::from_ref(self.handled.word()).cast())
    }
}

/// The right to drain.
pub(crate) struct Turn<'a> {
    drainer: &'a AtomicUsize,
    _guard: MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.drainer.store(0, Ordering::Relaxed);
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

impl AsRawFd for Monitor {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Monitor");
        out.field("fd", &self.as_raw_fd()).field("changed", &self.changed()).finish()
    }
}

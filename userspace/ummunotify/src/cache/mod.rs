//! The registration cache.
//!
//! A hit reads `table`, and counts itself in an `entry`. All else is in `ledger`, under one lock.

mod builder;
mod entry;
mod index;
mod latest;
mod ledger;
mod miss;
mod records;
mod settings;
mod shared;
mod slab;
mod slots;
mod stats;
mod table;

pub use builder::Builder;
pub use entry::Handle;
pub use settings::{stats_requested, switch_from_environment, Policy};
pub use stats::{Invalidations, Stats};

use crate::{Access, Backend, Error, Monitor, Reaper, Result};
use shared::Shared;
use std::{
    fmt,
    io::Write,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

/// Whether a cache is caching.
#[derive(Debug)]
pub enum Mode<'a> {
    /// It is.
    Cached,
    /// It registers for each get, for this reason.
    Uncached(&'a Error),
}

impl fmt::Display for Mode<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cached => f.write_str("cached (watching through /dev/ummunotify)"),
            Self::Uncached(reason) => write!(f, "uncached ({reason})"),
        }
    }
}

/// Keeps registrations for reuse, and never hands out a stale one.
///
/// Once a call that replaces memory has returned, no thread's [`get`](Self::get) returns the old
/// registration. Share the cache between threads by reference, or in an `Arc`.
///
/// # Fork
///
/// A cache belongs to the process that built it. In a child, calls fail at once with
/// [`Error::Forked`], and dropping the cache or its handles leaves the parent's registrations
/// alone. The child can build a cache, and a backend, of its own.
///
/// # GPU memory
///
/// Device memory is out of scope: its driver can remap it without the CPU's page tables changing.
pub struct Cache<B: Backend> {
    shared: Arc<Shared<B>>,
    reaper: Option<Reaper>,
    print_stats: bool,
}

impl<B: Backend> Cache<B> {
    /// Starts setting up a cache over `backend`.
    pub fn builder(backend: B) -> Builder<B> {
        Builder::new(backend)
    }

    /// Returns a registration that covers `range` with at least `access`.
    ///
    /// A hit takes no lock and makes no system call. If the range cannot be cached, because the
    /// device is absent or the limits are filled with entries in use, the handle is to a
    /// registration of its own.
    ///
    /// # Errors
    ///
    /// [`Error::BadRange`], [`Error::Unmapped`], [`Error::Backend`], [`Error::Forked`].
    ///
    /// # Safety
    ///
    /// The registration outlives any borrow of the memory, and can cover its neighbours. Let the
    /// device, or a peer, touch only bytes of `range`, only while you hold the handle, and only as
    /// Rust's rules would let you touch them yourself at that time.
    #[inline(always)]
    pub unsafe fn get(&self, range: Range<usize>, access: Access) -> Result<Handle<B>> {
        let shared = &*self.shared;
        // The check comes first: a drain retires its entries before it makes `changed` false.
        if range.start < range.end && shared.monitor.as_ref().is_ok_and(|m| !m.changed()) {
            if let Some(handle) = shared.index.guess(&range, access) {
                return Ok(handle);
            }
        }
        // SAFETY: Our caller makes the same promise.
        unsafe { self.get_after_guess(range, access) }
    }

    /// # Safety
    ///
    /// As for [`Self::get`].
    #[cold]
    #[inline(never)]
    unsafe fn get_after_guess(&self, range: Range<usize>, access: Access) -> Result<Handle<B>> {
        self.shared.process.check()?;
        if range.is_empty() {
            return Err(Error::BadRange(range));
        }
        self.shared.catch_up()?;
        match self.shared.index.find(&range, access) {
            Some(handle) => Ok(handle),
            // SAFETY: Our caller makes the same promise.
            None => unsafe { self.shared.miss(range, access) },
        }
    }

    /// Drops the entries whose memory has changed. Every get does this too.
    ///
    /// Call it when [`fd`](Self::fd) polls readable, to unpin freed memory sooner.
    pub fn drain(&self) -> Result<()> {
        self.shared.drain()
    }

    /// A descriptor that polls readable when there is something to [`drain`](Self::drain), or
    /// `None` if nothing is cached.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.process.check().ok().and(self.shared.monitor.as_ref().ok()).map(Monitor::as_fd)
    }

    /// Drops every entry that overlaps `range`. One in use is deregistered with its last handle.
    pub fn invalidate(&self, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Err(Error::BadRange(range));
        }
        self.shared.process.check()?;
        // Whatever has changed already is counted under its own reason.
        let drained = self.shared.catch_up();
        self.shared.edit(|ledger, retired| ledger.invalidate(&self.shared.index, &range, retired));
        drained
    }

    /// Drops every entry. One in use is deregistered with its last handle.
    pub fn flush(&self) -> Result<()> {
        self.invalidate(0..usize::MAX)
    }

    /// Whether it is caching, and if not, why.
    pub fn mode(&self) -> Mode<'_> {
        match (self.shared.process.check(), &self.shared.monitor) {
            (Err(_), _) => Mode::Uncached(&Error::Forked),
            (_, Err(reason)) => Mode::Uncached(reason),
            _ => Mode::Cached,
        }
    }

    /// Why the device last refused a watch, which left that registration uncached.
    pub fn last_refusal(&self) -> Option<Error> {
        self.shared.process.check().ok()?;
        self.shared.ledger().last_refusal.as_ref().map(Error::duplicate)
    }

    /// The counts, as of the last drain. They are all zero in a forked child.
    ///
    /// Hits are counted in their entries, so this visits each one while misses wait.
    pub fn stats(&self) -> Stats {
        let stats = |()| self.shared.ledger().stats(&self.shared.index);
        self.shared.process.check().map(stats).unwrap_or_default()
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        self.shared.backend()
    }
}

impl<B: Backend> Drop for Cache<B> {
    fn drop(&mut self) {
        if self.shared.process.check().is_err() {
            // The backend's destructor, too, would act on the parent's device context.
            return std::mem::forget(self.shared.clone());
        }
        self.reaper = None;
        if self.print_stats {
            let _ = self.shared.catch_up();
            let refusal = self.last_refusal().map(|error| format!("; last refusal: {error}"));
            let line = format!(
                "ummunotify: {}: {}{}\n",
                self.mode(),
                self.stats(),
                refusal.unwrap_or_default()
            );
            // One write, so that the lines of a job's ranks do not mix.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        // Live entries hold references to `shared`.
        let _ = self.flush();
    }
}

impl<B: Backend> fmt::Debug for Cache<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("mode", &self.mode()).field("stats", &self.stats()).finish()
    }
}

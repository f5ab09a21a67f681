//! The registration cache.
//!
//! A hit reads `lookup`, and counts itself in an entry there. All else is in `state`, under one
//! lock. `get` leads from one to the other, through `miss`, `merge` and `pin`.

mod builder;
mod frames;
mod get;
mod handle;
mod limits;
mod lookup;
mod merge;
mod miss;
mod pin;
mod settings;
mod shared;
mod siblings;
mod state;
mod stats;
mod visits;
mod want;

pub use builder::Builder;
pub use handle::{AnyThread, Handle, LocalHandle, OneThread, Sharing};
pub use settings::{check_environment, is_on, switch_from_environment, Policy};
pub use stats::{Invalidations, Stats};

use crate::{Backend, Error, Monitor, Reaper, Result};
use lookup::page_map::Reader;
use shared::{Basis, Pinned, Shared};
use siblings::{Membership, Sibling};
use std::{
    fmt,
    marker::PhantomData,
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
pub struct Cache<B: Backend, S: Sharing = AnyThread> {
    /// A copy of the one in `shared`, which saves a hit one load.
    reader: Reader<Pinned<B>>,
    shared: Arc<Shared<B>>,
    reaper: Option<Reaper>,
    membership: Membership,
    sharing: PhantomData<S>,
}

/// A [`Cache`] for one thread, whose hits need no atomic update. [`Builder::build_local`] makes it.
///
/// Neither it nor its handles can leave that thread:
///
/// ```compile_fail,E0277
/// fn send<B: ummunotify::Backend>(handle: ummunotify::LocalHandle<B>) -> impl Send {
///     handle
/// }
/// ```
pub type LocalCache<B> = Cache<B, OneThread>;

impl<B: Backend> Cache<B> {
    /// Starts setting up a cache over `backend`.
    pub fn builder(backend: B) -> Builder<B> {
        Builder::new(backend)
    }
}

impl<B: Backend, S: Sharing> Cache<B, S> {
    /// Drops the entries whose memory has changed. Every get does this too.
    ///
    /// Call it when [`fd`](Self::fd) polls readable, to unpin freed memory sooner. It makes a
    /// system call even when there is nothing to do, so do not call it before each get.
    pub fn drain(&self) -> Result<()> {
        self.shared.drain()
    }

    /// A descriptor that polls readable when there is something to [`drain`](Self::drain), or
    /// `None` if nothing is cached.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.fork.check().ok().and(self.shared.monitor()).map(Monitor::as_fd)
    }

    /// Drops every entry that overlaps `range`. One in use is deregistered with its last handle.
    pub fn invalidate(&self, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Err(Error::BadRange(range));
        }
        self.shared.fork.check()?;
        // Whatever has changed already is counted under its own reason.
        let drained = self.shared.catch_up();
        self.shared.edit(|ledger, retired| ledger.invalidate(&range, retired));
        drained
    }

    /// Drops every entry. One in use is deregistered with its last handle.
    pub fn flush(&self) -> Result<()> {
        self.invalidate(0..usize::MAX)
    }

    /// Whether it is caching, and if not, why.
    pub fn mode(&self) -> Mode<'_> {
        self.shared.mode()
    }

    /// Why the device last refused a watch, which left that registration uncached.
    pub fn last_refusal(&self) -> Option<Error> {
        self.shared.fork.check().ok()?;
        self.shared.ledger().last_refusal.as_ref().map(Error::duplicate)
    }

    /// The counts, as of the last drain. They are all zero in a forked child.
    ///
    /// Hits are counted in their entries, so this visits each one while misses wait.
    pub fn stats(&self) -> Stats {
        let stats = |()| self.shared.ledger().stats();
        self.shared.fork.check().map(stats).unwrap_or_default()
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        self.shared.backend()
    }
}

impl<B: Backend> Shared<B> {
    fn mode(&self) -> Mode<'_> {
        match (self.fork.check(), &self.basis) {
            (Err(_), _) => Mode::Uncached(&Error::Forked),
            (_, Basis::Uncached(reason)) => Mode::Uncached(reason),
            _ => Mode::Cached,
        }
    }
}

impl<B: Backend, S: Sharing> Drop for Cache<B, S> {
    fn drop(&mut self) {
        if self.shared.fork.check().is_err() {
            // The backend's destructor, too, would act on the parent's device context.
            return std::mem::forget(self.shared.clone());
        }
        self.reaper = None;
        self.shared.process.leave(&self.membership);
        let _ = self.shared.catch_up();
        self.shared.report();
        // Live entries hold references to `shared`.
        let _ = self.flush();
    }
}

impl<B: Backend, S: Sharing> fmt::Debug for Cache<B, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("mode", &self.mode()).field("stats", &self.stats()).finish()
    }
}

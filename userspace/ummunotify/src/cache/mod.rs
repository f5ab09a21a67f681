//! The registration cache.
//!
//! A hit reads `lookup`, and counts itself in an entry there. All else is in `state`, under one
//! lock. `get` leads from one to the other, through `miss`. `core` drains and releases, `process` has
//! the other caches, `gpu` the entries that the module cannot watch, and `setup` makes a cache.

mod core;
mod get;
mod gpu;
mod handle;
mod lookup;
mod miss;
mod process;
mod setup;
mod state;
mod stats;

pub use handle::{AnyThread, Handle, LocalHandle, OneThread, Sharing};
pub use process::is_an_evictor;
pub use setup::{
    builder::Builder,
    limits::read_proc,
    settings::{check_environment, is_on, parse_size, switch_from_environment, Policy},
};
pub use stats::{Invalidations, Stats};

use self::core::{Core, Pinned};
use crate::{Backend, Error, Monitor, Result};
use lookup::reader::Reader;
use process::{Membership, Sibling};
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
/// A GPU's memory is registered for each get, unless [`Builder::gpu_memory`] is on.
pub struct Cache<B: Backend, S: Sharing = AnyThread> {
    /// A copy of the one in `core`, which saves a hit one load.
    reader: Reader<Pinned<B>>,
    core: Arc<Core<B>>,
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
    /// Without a [reaper](Builder::reaper), call it when [`fd`](Self::fd) polls readable, to unpin
    /// freed memory sooner. With nothing to do, it makes no system call and takes no lock.
    #[inline]
    pub fn drain(&self) -> Result<()> {
        self.core.fork.check()?;
        self.core.catch_up()
    }

    /// A descriptor that polls readable when there is something to [`drain`](Self::drain), or
    /// `None` if nothing is cached.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.core.fork.check().ok().and(self.core.monitor()).map(Monitor::as_fd)
    }

    /// Drops every entry that overlaps `range`. One in use is deregistered with its last handle.
    pub fn invalidate(&self, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Err(Error::BadRange(range));
        }
        self.core.fork.check()?;
        // Whatever has changed already is counted under its own reason.
        let drained = self.core.catch_up();
        self.core.edit(|table, retired| table.invalidate(&range, retired));
        self.core.gpu.invalidate(&range);
        drained
    }

    /// Drops every entry. One in use is deregistered with its last handle.
    pub fn flush(&self) -> Result<()> {
        self.invalidate(0..usize::MAX)
    }

    /// Whether it is caching, and if not, why.
    pub fn mode(&self) -> Mode<'_> {
        self.core.mode()
    }

    /// Why the device last refused a watch, which left that registration uncached.
    pub fn last_refusal(&self) -> Option<Error> {
        self.core.fork.check().ok()?;
        self.core.table().last_refusal.as_ref().map(Error::duplicate)
    }

    /// The counts, as of the last drain. They are all zero in a forked child.
    ///
    /// Hits are counted in their entries, so this visits each one while misses wait.
    pub fn stats(&self) -> Stats {
        self.core.fork.check().map(|()| self.core.stats()).unwrap_or_default()
    }

    /// How many more bytes it could keep without evicting. It is 0 in a forked child.
    pub fn spare_bytes(&self) -> usize {
        self.core.fork.check().map_or(0, |()| self.core.table().spare_bytes())
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        self.core.backend()
    }
}

impl<B: Backend, S: Sharing> Drop for Cache<B, S> {
    fn drop(&mut self) {
        if self.core.fork.check().is_err() {
            // The backend's destructor, too, would act on the parent's device context.
            return std::mem::forget(self.core.clone());
        }
        self.core.process.leave(&self.membership);
        let _ = self.core.drain();
        self.core.finish_pending_work();
        self.core.report();
        // Live entries hold references to `core`.
        self.core.edit(|table, retired| table.invalidate(&(0..usize::MAX), retired));
        self.core.gpu.invalidate(&(0..usize::MAX));
    }
}

impl<B: Backend, S: Sharing> fmt::Debug for Cache<B, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("mode", &self.mode()).field("stats", &self.stats()).finish()
    }
}

//! Cross-cache eviction. An *evictor* is another cache, the reaper or a fork handler, which releases this
//! cache's entries without being one of its users.
//!
//! The owner of a cache for one thread takes no lock on a hit, and makes no atomic update. It counts
//! its reference first, and then checks that the fast path is open. So an evictor closes the fast path, and
//! has every thread pass a barrier. An entry that then looks idle is idle, and will stay so.

use super::{await_a_moment, reaping, Sibling};
use crate::{
    cache::{
        core::{Core, Pinned},
        setup::{settings, Config},
        state::table::{Retired, Table},
        Mode,
    },
    sync::thread_token,
    Backend, Error,
};
use std::{
    cell::Cell,
    os::fd::AsFd,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::*},
};

thread_local! {
    static IS_AN_EVICTOR: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is releasing for a cache that it may never have used.
#[doc(hidden)]
pub fn is_an_evictor() -> bool {
    IS_AN_EVICTOR.get()
}

fn membarrier(command: libc::c_int) -> libc::c_long {
    // SAFETY: It takes only numbers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}

/// Whether a cache for one thread can have evictors.
pub(in crate::cache) fn has_barriers() -> bool {
    membarrier(libc::MEMBARRIER_CMD_QUERY).max(0)
        & libc::c_long::from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
        != 0
}

fn barrier() -> bool {
    let pass = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0;
    pass() || membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 && pass()
}

/// What a cache knows of its evictors.
pub(in crate::cache) struct Evictors {
    /// The thread that built it, or that had its latest miss.
    thread: AtomicUsize,
    present: AtomicUsize,
    are_expected: AtomicBool,
    /// Whether a child would lack the pages of its entries.
    hides_pages: AtomicBool,
}

impl Evictors {
    pub(in crate::cache) fn new() -> Self {
        let (present, are_expected, hides_pages) = Default::default();
        Self { thread: thread_token().into(), present, are_expected, hides_pages }
    }

    #[inline]
    pub(in crate::cache) fn note_a_miss(&self, config: &Config) {
        if !config.releases_anywhere {
            self.thread.store(thread_token(), Relaxed);
        }
    }

    pub(in crate::cache) fn await_departure(&self) {
        await_a_moment(|| self.present.load(Acquire) == 0 || is_an_evictor());
    }

    pub(in crate::cache) fn forget_the_reaper(&self) {
        self.are_expected.store(false, Relaxed);
    }

    fn is_on_its_thread(&self) -> bool {
        self.thread.load(Relaxed) == thread_token()
    }
}

/// Is called for each new entry, so that a cache which never has one costs no thread.
#[inline]
pub(in crate::cache) fn expect_evictors<B: Backend>(core: &Core<B>) {
    #[cold]
    fn prepare<B: Backend>(core: &Core<B>) {
        let Some(monitor) =
            core.monitor().filter(|_| !core.evictors().are_expected.swap(true, Relaxed))
        else {
            return;
        };
        core.evictors().hides_pages.store(core.backend().hides_pages_from_children(), Relaxed);
        reaping::install_handlers();
        if core.config.has_a_reaper && core.process.reap_for(monitor.as_fd()).is_err() {
            core.table().do_without_a_reaper();
        }
    }
    if core.config.is_own_memory && !core.evictors().are_expected.load(Relaxed) {
        prepare(core);
    }
}

fn as_an_evictor<B: Backend, R>(core: &Core<B>, work: impl FnOnce() -> R) -> R {
    struct Presence<'a>(&'a Evictors, bool);
    impl Drop for Presence<'_> {
        fn drop(&mut self) {
            IS_AN_EVICTOR.set(self.1);
            self.0.present.fetch_sub(1, Release);
        }
    }
    core.evictors().present.fetch_add(1, SeqCst);
    let _presence = Presence(core.evictors(), IS_AN_EVICTOR.replace(true));
    work()
}

/// Like [`Core::edit`], on any thread.
fn edit<B: Backend>(
    core: &Core<B>,
    change: impl FnOnce(&mut Table<Pinned<B>>, &mut Retired<Pinned<B>>) -> bool,
) -> bool {
    core.edit(|table, retired| {
        if !core.config.is_local || core.evictors().is_on_its_thread() {
            return change(table, retired);
        }
        core.close_fast_path();
        barrier() && table.as_an_evictor(|table| change(table, retired))
    })
}

fn is_within_reach<B: Backend>(core: &Core<B>) -> bool {
    core.config.is_own_memory
        && (core.config.releases_anywhere || core.evictors().is_on_its_thread())
}

impl<B: Backend> Sibling for Core<B> {
    fn bytes_within_reach(&self) -> usize {
        if is_within_reach(self) {
            return self.table().charged_bytes();
        }
        0
    }

    fn is_pooled(&self) -> bool {
        self.config.limits.pool.is_some()
    }

    fn is_releasing(&self) -> bool {
        is_within_reach(self) && self.table().is_releasing()
    }

    fn evict(&self, wanted: usize) -> bool {
        as_an_evictor(self, || edit(self, |table, retired| table.evict_bytes(wanted, retired)))
    }

    fn reap(&self) -> bool {
        let Some(monitor) = self.monitor().filter(|_| self.config.has_a_reaper) else {
            return false;
        };
        let has_more = || monitor.changed() || self.table().has_deferred();
        if !has_more() && !self.table().is_releasing() {
            return false;
        }
        as_an_evictor(self, || {
            // Opening the device again is for the program's own threads to do.
            if matches!(self.drain(), Err(Error::DescriptorLost)) {
                self.evict(usize::MAX);
                return false;
            } else if self.config.is_local {
                self.release_leftovers();
                edit(self, |table, retired| {
                    table.apply_deferred(retired);
                    true
                });
            } else {
                self.finish_pending_work();
            }
            has_more()
        })
    }

    fn reap_gpu_memory(&self) -> bool {
        let has_any = self.config.has_a_reaper && !self.gpu.is_empty();
        if has_any {
            as_an_evictor(self, || self.gpu.release_freed());
        }
        has_any
    }

    fn prepare_for_a_fork(&self) {
        if self.evictors().hides_pages.load(Relaxed) && is_within_reach(self) {
            self.evict(usize::MAX);
        }
    }

    fn report(&self) {
        if !self.config.print_stats {
            return;
        }
        let mode = match self.mode() {
            Mode::Cached if !self.config.is_own_memory => "cached (a peer's memory)".into(),
            mode => mode.to_string(),
        };
        let refusal =
            self.table().last_refusal.as_ref().map(|error| format!("; last refusal: {error}"));
        settings::say(&format!("{mode}: {}{}", self.stats(), refusal.unwrap_or_default()));
    }
}

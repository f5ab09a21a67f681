//! Calls the backend, and finds it memory when it has none.
//!
//! Idle entries must never be the reason that a registration fails. So they go first, in this cache
//! and then in the process's others, and only then does the error stand.

use super::{
    limits,
    shared::{Pinned, Shared},
    siblings::Sibling,
    state::ledger::Ledger,
    want::{Caching, Want},
};
use crate::{memory, sync::MutexGuard, Backend};
use std::{io, thread, time::Duration};

/// How often one get waits for memory that is on its way back.
const MOST_WAITS: usize = 200;

impl<B: Backend> Shared<B> {
    /// # Safety
    ///
    /// As for [`Backend::register`].
    #[inline]
    pub(super) unsafe fn pin(&self, want: &Want) -> io::Result<B::Region> {
        let must_check = self.config.is_own_memory && !self.backend().rejects_unmapped();
        if must_check && !memory::is_mapped(&want.range) {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        // SAFETY: Our caller makes the same promise.
        let register = || unsafe { self.backend().register(want.range.clone(), want.access) };
        register().or_else(|error| self.retry(want, error, &register))
    }

    #[cold]
    fn retry(
        &self,
        want: &Want,
        mut error: io::Error,
        register: &dyn Fn() -> io::Result<B::Region>,
    ) -> io::Result<B::Region> {
        let (len, mut waits, mut may_retry) = (want.range.len(), 0..MOST_WAITS, true);
        while error.kind() == io::ErrorKind::OutOfMemory && may_retry {
            let pinned = {
                let mut ledger = self.ledger();
                // Memory is short, so this is no time for bets.
                ledger.credit = 0;
                ledger.stats.pinned_bytes
            };
            if error.raw_os_error().is_some() && limits::exceeds_memlock(len, pinned) {
                break;
            }
            let has_hope = self.evict(len)
                || self.config.is_own_memory && self.process.evict(len)
                || want.caching != Caching::OrFail && waits.next().is_some() && self.wait();
            // Even without hope there is one last try, since another thread may just have evicted.
            may_retry = has_hope && want.caching != Caching::OrFail;
            error = match register() {
                Ok(region) => return Ok(region),
                Err(error) => error,
            };
        }
        Err(error)
    }

    /// Waits a moment, if memory may be on its way back. Returns whether it did.
    fn wait(&self) -> bool {
        let is_evicting = self.ledger().is_evicting();
        if is_evicting {
            thread::sleep(Duration::from_millis(1));
        }
        is_evicting || self.backend().await_releases()
    }

    /// Makes room for `len` bytes in the limit that caches share, at the cost of larger ones.
    #[cold]
    pub(super) fn take_from_siblings<'a>(
        &'a self,
        ledger: MutexGuard<'a, Ledger<Pinned<B>>>,
        len: usize,
    ) -> MutexGuard<'a, Ledger<Pinned<B>>> {
        let (ours, limit) = (ledger.cached_bytes(), self.config.limits.bytes);
        let excess = (ours + ledger.siblings_bytes() + len).saturating_sub(limit);
        if excess == 0 || len > limit {
            return ledger;
        }
        drop(ledger);
        self.process.evict_from_pool(excess, ours);
        self.ledger()
    }
}

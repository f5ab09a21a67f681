//! Calls the backend, and finds it memory when it has none.
//!
//! Idle entries must never be the reason that a registration fails. So they go first, in this cache
//! and then in the process's others, and only then does the error stand.

use super::plan::{Caching, Want};
use crate::{
    cache::{core::Core, setup::limits},
    memory, Backend,
};
use std::{io, thread, time::Duration};

/// How often one get waits for memory that is on its way back.
const MOST_WAITS: usize = 200;

/// # Safety
///
/// As for [`Backend::register`].
#[inline]
pub(super) unsafe fn pin<B: Backend>(core: &Core<B>, want: &Want) -> io::Result<B::Region> {
    let must_check = core.config.is_own_memory && !core.backend().rejects_unmapped();
    if must_check && !memory::is_mapped(&want.range) {
        return Err(io::Error::from_raw_os_error(libc::EFAULT));
    }
    // SAFETY: Our caller makes the same promise.
    let register = || unsafe { core.backend().register(want.range.clone(), want.access) };
    register().or_else(|error| retry(core, want, error, &register))
}

#[cold]
fn retry<B: Backend>(
    core: &Core<B>,
    want: &Want,
    mut error: io::Error,
    register: &dyn Fn() -> io::Result<B::Region>,
) -> io::Result<B::Region> {
    let (len, mut waits, mut may_retry) = (want.range.len(), 0..MOST_WAITS, true);
    while error.kind() == io::ErrorKind::OutOfMemory && may_retry {
        let pinned = {
            let mut table = core.table();
            // Memory is short, so this is no time for bets.
            table.credit = 0;
            table.stats.pinned_bytes
        };
        if error.raw_os_error().is_some() && limits::exceeds_memlock(len, pinned) {
            break;
        }
        let has_hope = core.edit(|table, retired| table.evict_bytes(len, retired))
            || core.config.is_own_memory && core.process.evict(len)
            || want.caching != Caching::OrFail && waits.next().is_some() && wait(core);
        // Even without hope there is one last try, since another thread may just have evicted.
        may_retry = has_hope && want.caching != Caching::OrFail;
        error = match register() {
            Ok(registration) => return Ok(registration),
            Err(error) => error,
        };
    }
    Err(error)
}

/// Waits a moment, if memory may be on its way back. Returns whether it did.
fn wait<B: Backend>(core: &Core<B>) -> bool {
    core.release_leftovers();
    let is_releasing = core.table().is_releasing() || core.process.is_releasing();
    if is_releasing {
        thread::sleep(Duration::from_millis(1));
    }
    is_releasing || core.backend().await_releases()
}

/// Makes room for `len` bytes in the limit that caches share, at the cost of larger ones.
#[inline]
pub(super) fn take_from_siblings<B: Backend>(core: &Core<B>, len: usize) {
    let limits = &core.config.limits;
    let Some(pool) = limits.pool else { return };
    pool.recount_if_due(len);
    let excess = (pool.bytes() + len).saturating_sub(limits.bytes());
    if excess > 0 && len <= limits.bytes() {
        let ours = core.table().charged_bytes();
        if pool.bytes() > ours {
            core.process.evict_from_pool(excess, ours);
        }
    }
}

//! Allows for kernels that unpin a replaced buffer late.
//!
//! Linux 6.1 does it a second after the table's last change, and 6.12 once all older requests
//! with fixed buffers or files have completed. Until then the pages count against the memlock
//! limit, so evicting makes no room.

use ::io_uring::opcode;
use std::{
    os::fd::BorrowedFd,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

/// How long after a release its pages are waited for.
const PATIENCE: Duration = Duration::from_secs(3);

/// When a buffer was last released.
pub(super) struct LateReleases(Mutex<Option<Instant>>);

impl LateReleases {
    /// Returns `None` if this kernel is known to unpin at once.
    pub(super) fn on(ring: BorrowedFd<'_>) -> Option<Self> {
        // No flag says so, but this operation is younger than the change, in backports too.
        let is_prompt = super::table::has_operation(ring, opcode::ReadvFixed::CODE);
        (!is_prompt).then(|| Self(Mutex::new(None)))
    }

    pub(super) fn note_release(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    /// Sleeps for a moment, if a release may still be on its way. Returns whether it did.
    pub(super) fn wait(&self) -> bool {
        let last = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = last.is_some_and(|last| last.elapsed() < PATIENCE);
        if is_due {
            std::thread::sleep(Duration::from_millis(20));
        }
        is_due
    }
}

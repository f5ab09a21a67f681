//! Allows for kernels that unpin a replaced buffer late.
//!
//! Linux 6.1 does it a second after the table's last change, and 6.12 once all older requests
//! with fixed buffers or files have completed. Until then the pages count against the memlock
//! limit, so evicting makes no room. All rings share that limit, so each waits for the others' too.

use ::io_uring::opcode;
use std::{
    os::fd::BorrowedFd,
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        OnceLock,
    },
    time::{Duration, Instant},
};

/// How long after a release its pages are waited for.
const PATIENCE_MS: u64 = 3000;

/// Until when the process's latest release is waited for, in milliseconds from [`EPOCH`].
static DEADLINE_MS: AtomicU64 = AtomicU64::new(0);
static EPOCH: OnceLock<Instant> = OnceLock::new();

pub(super) struct LateReleases(Instant);

impl LateReleases {
    /// Returns `None` if this kernel is known to unpin at once.
    pub(super) fn on(ring: BorrowedFd<'_>) -> Option<Self> {
        // No flag says so, but this operation is younger than the change, in backports too.
        let is_prompt = super::table::has_operation(ring, opcode::ReadvFixed::CODE);
        (!is_prompt).then(|| Self(*EPOCH.get_or_init(Instant::now)))
    }

    fn now_ms(&self) -> u64 {
        self.0.elapsed().as_millis() as u64
    }

    pub(super) fn note_release(&self) {
        DEADLINE_MS.store(self.now_ms() + PATIENCE_MS, Relaxed);
    }

    /// Sleeps for a moment, if a release may still be on its way. Returns whether it did.
    pub(super) fn wait(&self) -> bool {
        let is_due = self.now_ms() < DEADLINE_MS.load(Relaxed);
        if is_due {
            std::thread::sleep(Duration::from_millis(20));
        }
        is_due
    }
}

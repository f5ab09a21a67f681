// SPDX-License-Identifier: GPL-2.0

//! Who caused a region's strikes, for a region that asks. It is kept as the bits of its event's flags.
//!
//! It never names another process: that is only "another".

use crate::{
    filter::Reason,
    sys::{self, Tables},
    uapi::{self, EVENT_CAUSE_SHIFT, EVENT_THREAD_SHIFT},
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Blame(pub(crate) u32);

impl Blame {
    const NOBODY: Self = Self(0);
    const KERNEL: Self = Self::new(uapi::CAUSE_KERNEL);
    pub(crate) const UNKNOWN: Self = Self::new(uapi::CAUSE_UNKNOWN);

    const fn new(cause: u32) -> Self {
        Self(cause << EVENT_CAUSE_SHIFT)
    }

    /// Blames the calling task for a strike at `address`, and signals it if `may_signal`.
    #[inline]
    pub(crate) fn of(tables: Tables<'_>, reason: Reason, address: usize, may_signal: bool) -> Self {
        if sys::is_housekeeping() {
            return Self::KERNEL;
        } else if tables.are_foreign() {
            return Self::new(uapi::CAUSE_OTHER_PROCESS);
        }
        match sys::own_cause(address) {
            // Such a call is only splitting a mapping. Any unmap is still to come.
            uapi::CAUSE_RELEASE | uapi::CAUSE_MAPPED_OVER | uapi::CAUSE_MOVED_OVER
                if reason == Reason::Replaced =>
            {
                Self::NOBODY
            }
            // A signal could cut any other call short.
            cause if may_signal && cause != uapi::CAUSE_OTHER_CALL => {
                Self(Self::new(cause).0 | (sys::interrupt() << EVENT_THREAD_SHIFT))
            }
            cause => Self::new(cause),
        }
    }

    /// The blame for both strikes. The kernel cannot move a pinned page, so it yields to anyone.
    pub(crate) fn and(self, next: Self) -> Self {
        match (self, next) {
            (only, Self::NOBODY) | (Self::NOBODY, only) => only,
            (only, Self::KERNEL) | (Self::KERNEL, only) => only,
            _ if self == next => self,
            _ => Self::UNKNOWN,
        }
    }
}

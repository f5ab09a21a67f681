// SPDX-License-Identifier: GPL-2.0

//! What caused a region's invalidations, for a region that asks. It is kept as the bits of its event's
//! flags.
//!
//! It never names another process: that is only "another".

use crate::{
    filter::Reason,
    span::Span,
    sys::{self, PageTables},
    uapi::{self, EVENT_CAUSE_SHIFT, EVENT_THREAD_SHIFT},
};

/// An invalidation whose cause may be asked for.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub(crate) tables: PageTables<'a>,
    pub(crate) span: Span,
    pub(crate) reason: Reason,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cause(pub(crate) u32);

impl Cause {
    /// The flags that it takes up.
    pub(crate) const BITS: u32 = u32::MAX << EVENT_CAUSE_SHIFT;
    pub(crate) const UNKNOWN: Self = Self::new(uapi::CAUSE_UNKNOWN);
    const NONE: Self = Self(0);
    const KERNEL: Self = Self::new(uapi::CAUSE_KERNEL);

    const fn new(cause: u32) -> Self {
        Self(cause << EVENT_CAUSE_SHIFT)
    }

    /// What the calling task is doing to the page at `address`. It signals that task if `may_signal`.
    #[inline]
    pub(crate) fn of(origin: Origin<'_>, address: usize, may_signal: bool) -> Self {
        if sys::is_housekeeping() {
            return Self::KERNEL;
        } else if origin.tables.are_foreign() {
            return Self::new(uapi::CAUSE_OTHER_PROCESS);
        }
        match sys::own_cause(address, origin.span) {
            0 => Self::NONE,
            // Such a call is only splitting a mapping. Any unmap is still to come.
            uapi::CAUSE_RELEASE | uapi::CAUSE_MAPPED_OVER | uapi::CAUSE_MOVED_OVER
                if origin.reason == Reason::Replaced =>
            {
                Self::NONE
            }
            // A signal could cut any other call short.
            cause if may_signal && cause != uapi::CAUSE_OTHER_CALL => {
                Self(Self::new(cause).0 | (sys::signal_caller() << EVENT_THREAD_SHIFT))
            }
            cause => Self::new(cause),
        }
    }

    /// The cause of both invalidations. The kernel cannot move a pinned page, so any other wins.
    pub(crate) fn and(self, next: Self) -> Self {
        match (self, next) {
            (only, Self::NONE) | (Self::NONE, only) => only,
            (only, Self::KERNEL) | (Self::KERNEL, only) => only,
            _ if self == next => self,
            _ => Self::UNKNOWN,
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for `helpers.c`, which both of the kernel's builds link.

use super::Caller;
use core::{ffi::c_void, marker::PhantomData, num::NonZeroU64};

extern "C" {
    fn umn_cpu_count() -> u32;
    fn umn_this_cpu() -> u32;
    fn umn_tick() -> u64;
    fn umn_await_notifiers();
    fn umn_is_current(mm: *mut c_void) -> bool;
    fn umn_is_housekeeping() -> bool;
    fn umn_own_cause(address: usize) -> u32;
    fn umn_interrupt() -> u32;
    fn umn_disguise(salt: usize, secret: u64) -> u32;
    fn umn_digest(mm: *mut c_void, start: usize, pages: usize) -> u64;
    fn umn_map_again(start: usize, pages: usize);
    fn umn_has_hugetlb(first: usize, last: usize) -> bool;
}

/// One more than the highest number that a CPU can have.
pub(crate) fn cpu_count() -> usize {
    // SAFETY: It has no preconditions.
    unsafe { umn_cpu_count() as usize }
}

/// The CPU that the caller was on a moment ago.
#[inline]
pub(crate) fn this_cpu() -> usize {
    // SAFETY: It has no preconditions.
    unsafe { umn_this_cpu() as usize }
}

/// A count that rises every few milliseconds.
pub(crate) fn tick() -> u64 {
    // SAFETY: It has no preconditions.
    unsafe { umn_tick() }
}

/// Whether the caller is reclaim, compaction or a thread of the kernel's.
pub(crate) fn is_housekeeping() -> bool {
    // SAFETY: It has no preconditions.
    unsafe { umn_is_housekeeping() }
}

/// The `CAUSE_` value for what the calling task is doing to its own page at `address`.
pub(crate) fn own_cause(address: usize) -> u32 {
    // SAFETY: It only reads the registers that the calling task has saved.
    unsafe { umn_own_cause(address) }
}

/// Sends SIGURG to the calling task, unless it blocks that. Returns its id as it knows it, or 0.
pub(crate) fn interrupt() -> u32 {
    // SAFETY: It never sleeps, and no caller of a notifier holds a lock of the signals'.
    unsafe { umn_interrupt() }
}

/// A hash of both, under a key that never leaves the kernel.
pub(crate) fn disguise(salt: usize, secret: u64) -> u32 {
    // SAFETY: It has no preconditions.
    unsafe { umn_disguise(salt, secret) }
}

/// Sleeps until every call of a notifier that is under way has returned.
pub(crate) fn await_notifiers() {
    // SAFETY: It has no preconditions.
    unsafe { umn_await_notifiers() }
}

/// The page tables of an address space.
///
/// # Invariants
///
/// During `'a` the calling task is a user of the `mm`, or is inside one of its notifiers.
#[derive(Clone, Copy)]
pub(crate) struct Tables<'a>(*mut c_void, PhantomData<&'a ()>);

impl Tables<'_> {
    /// # Safety
    ///
    /// The type's invariant must hold for the `struct mm_struct` at `mm`.
    #[inline]
    pub(super) unsafe fn new(mm: *mut c_void) -> Self {
        Self(mm, PhantomData)
    }

    /// Whether they are another process's than the calling task's.
    pub(crate) fn are_foreign(self) -> bool {
        // SAFETY: It only compares the pointer.
        !unsafe { umn_is_current(self.0) }
    }

    /// A digest of the frames behind some pages, which must not cross a multiple of 512. It is the
    /// same for a huge page and for its parts, and `None` unless all are mapped and ordinary.
    pub(crate) fn digest(self, start: usize, pages: usize) -> Option<NonZeroU64> {
        // SAFETY: The `mm` is alive, by the type invariant, and the walk checks its range.
        NonZeroU64::new(unsafe { umn_digest(self.0, start, pages) })
    }
}

impl Caller<'_> {
    /// Maps those of some pages that exist but have no entry, as after reclaim has passed over a pin.
    /// It stops at the first that would have to be made.
    pub(crate) fn map_again(&self, start: usize, pages: usize) {
        // SAFETY: A caller has an `mm`, and may sleep.
        unsafe { umn_map_again(start, pages) }
    }

    /// Whether any address from `first` to `last` is in a hugetlb mapping.
    pub(crate) fn has_hugetlb(&self, first: usize, last: usize) -> bool {
        // SAFETY: A caller has an `mm`, and may sleep.
        unsafe { umn_has_hugetlb(first, last) }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for `helpers.c` and `frames.c`, which both of the kernel's builds link.

use super::Caller;
use crate::span::Span;
use core::{ffi::c_void, marker::PhantomData};

extern "C" {
    fn umn_cpu_count() -> u32;
    fn umn_this_cpu() -> u32;
    fn umn_budget_period() -> u64;
    fn umn_is_current(mm: *mut c_void) -> bool;
    fn umn_is_housekeeping() -> bool;
    fn umn_own_cause(address: usize, start: usize, end: usize) -> u32;
    fn umn_signal_caller() -> u32;
    fn umn_new_key(key: &mut Key);
    fn umn_digest(mm: *mut c_void, key: &Key, start: usize, pages: usize, digest: &mut u64)
        -> bool;
    fn umn_hash_pages(key: &Key, start: usize, pages: usize, hashes: *mut u64) -> usize;
    fn umn_find_absent_page(start: usize, pages: usize) -> bool;
    fn umn_is_copy_on_write(start: usize, pages: usize) -> bool;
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

/// A count that rises about every 20 ms.
pub(crate) fn budget_period() -> u64 {
    // SAFETY: It has no preconditions.
    unsafe { umn_budget_period() }
}

/// Whether the caller is reclaim, compaction or a thread of the kernel's.
pub(crate) fn is_housekeeping() -> bool {
    // SAFETY: It has no preconditions.
    unsafe { umn_is_housekeeping() }
}

/// The `CAUSE_` value for what the calling task is doing to its own page at `address`, in an
/// invalidation of `span`. It is 0 if the task is only splitting a mapping.
pub(crate) fn own_cause(address: usize, span: Span) -> u32 {
    // SAFETY: It only reads the registers that the calling task has saved.
    unsafe { umn_own_cause(address, span.first, span.end()) }
}

/// Sends SIGURG to the calling task, unless it blocks that. Returns its id as it knows it, or 0.
pub(crate) fn signal_caller() -> u32 {
    // SAFETY: It never sleeps, and no caller of a notifier holds a lock of the signals'.
    unsafe { umn_signal_caller() }
}

/// A `siphash_key_t`, which never leaves the kernel.
#[repr(C)]
pub(crate) struct Key([u64; 2]);

impl Key {
    /// This may sleep.
    pub(crate) fn random() -> Self {
        let mut key = Self([0; 2]);
        // SAFETY: It only fills in the key.
        unsafe { umn_new_key(&mut key) };
        key
    }
}

/// The page tables of an address space.
///
/// # Invariants
///
/// During `'a` the calling task is a user of the `mm`, or is inside one of its notifiers. The walk
/// in `frames.c` says why either keeps the tables alive.
#[derive(Clone, Copy)]
pub(crate) struct PageTables<'a>(*mut c_void, PhantomData<&'a ()>);

impl PageTables<'_> {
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
    ///
    /// In another process's tables, one of those 512 must be in the range that is being invalidated.
    #[inline]
    pub(crate) fn digest(self, key: &Key, start: usize, pages: usize) -> Option<u64> {
        let mut digest = 0;
        // SAFETY: The `mm` is alive, by the type invariant, and the walk checks its range.
        unsafe { umn_digest(self.0, key, start, pages, &mut digest) }.then_some(digest)
    }
}

impl Caller<'_> {
    /// Gives some pages from `start` a hash of their address and frame, and returns how many. It stops
    /// at one that is not mapped and ordinary, and may stop earlier.
    pub(crate) fn hash_pages(&self, key: &Key, start: usize, hashes: &mut [u64]) -> usize {
        // SAFETY: A caller has an `mm`, and there is room for that many.
        unsafe { umn_hash_pages(key, start, hashes.len(), hashes.as_mut_ptr()) }
    }

    /// Returns whether one of these addresses surely has no ordinary page. On its way it maps those
    /// pages that exist but have no entry, as after reclaim has passed over a pin.
    pub(crate) fn find_absent_page(&self, start: usize, pages: usize) -> bool {
        // SAFETY: A caller has an `mm`, and may sleep.
        unsafe { umn_find_absent_page(start, pages) }
    }

    /// Whether any of these pages, which must be as for a digest, may be private and write-protected.
    pub(crate) fn is_copy_on_write(&self, start: usize, pages: usize) -> bool {
        // SAFETY: A caller has an `mm`, and may sleep.
        unsafe { umn_is_copy_on_write(start, pages) }
    }

    /// Whether any address from `first` to `last` is in a hugetlb mapping.
    pub(crate) fn has_hugetlb(&self, first: usize, last: usize) -> bool {
        // SAFETY: A caller has an `mm`, and may sleep.
        unsafe { umn_has_hugetlb(first, last) }
    }
}

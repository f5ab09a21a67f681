// SPDX-License-Identifier: GPL-2.0

//! The page that shows a file's counter, and those who wait for it to move.

use super::{sync::Waiters, Arc};
use crate::sys::{Error, Result, Sleep};
use core::ptr;
use kernel::{
    alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_ZERO},
    bindings,
    ffi::c_int,
    init::InPlaceInit,
    page::Page,
    sync::atomic::{Atomic, Release},
    types::Opaque,
};
use pin_init::{pin_data, pin_init};

/// The page that shows the counter, and those who wait in `read`, in `poll` or for SIGIO.
///
/// # Invariants
///
/// - `counter` is the address of `page`, which the kernel writes only with atomic stores, and
///   userspace cannot write.
/// - `fasync` is a list head that only `fasync_helper` changes. Nothing points back to it.
#[pin_data]
pub(crate) struct CounterPage {
    pub(super) page: Page,
    counter: *mut u64,
    #[pin]
    pub(super) readers: Waiters,
    pub(super) fasync: Opaque<*mut bindings::fasync_struct>,
}

// SAFETY: Neither the page nor the fasync list belongs to a thread.
unsafe impl Send for CounterPage {}
// SAFETY: Every write through `counter` is atomic, and the fasync functions do their own locking.
unsafe impl Sync for CounterPage {}

kernel::static_assert!(!cfg!(CONFIG_HIGHMEM));

impl CounterPage {
    pub(in crate::sys) fn new() -> Result<Arc<Self>> {
        let page = Page::alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO).or(Err(Error::ENOMEM))?;
        // SAFETY: We own the page. Without high memory, this only computes its lasting address.
        let counter = unsafe { bindings::kmap_local_page(page.as_ptr()) }.cast();
        let init = pin_init!(Self {
            page,
            counter,
            readers <- Waiters::new(),
            fasync: Opaque::new(ptr::null_mut()),
        });
        Arc::pin_init(init, GFP_KERNEL_ACCOUNT).or(Err(Error::ENOMEM))
    }

    /// Stores the counter, with release ordering.
    #[inline]
    pub(crate) fn publish(&self, value: u64) {
        // SAFETY: By the type invariant it is aligned and valid, and every write is atomic.
        unsafe { Atomic::<u64>::from_ptr(self.counter) }.store(value, Release);
    }

    /// Stores the count of closed descriptors, in the word after the counter.
    pub(crate) fn publish_closes(&self, value: u64) {
        // SAFETY: By the type invariant it is in our page, and every write is atomic.
        unsafe { Atomic::<u64>::from_ptr(self.counter.add(1)) }.store(value, Release);
    }

    /// Sleeps, interruptibly, until `readable` returns true.
    pub(crate) fn wait_until(&self, readable: impl Fn() -> bool) -> Result {
        self.readers.wait_until(Sleep::Interruptible, readable)
    }

    /// Wakes those in `read` and `poll`. Never sleeps.
    #[inline]
    pub(crate) fn wake_waiters(&self) {
        self.readers.wake_all();
    }

    /// Sends SIGIO. Never sleeps.
    #[inline]
    pub(crate) fn signal(&self) {
        let (signal, band) = (bindings::SIGIO as c_int, bindings::POLL_IN as c_int);
        // SAFETY: It is a fasync list, by the type invariant.
        unsafe { bindings::kill_fasync(self.fasync.get(), signal, band) };
    }
}

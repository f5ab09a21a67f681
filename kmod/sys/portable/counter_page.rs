// SPDX-License-Identifier: GPL-2.0

//! The page that shows a file's counter, and those who wait for it to move.

use super::{ffi, shared, Arc, WaitQueue};
use crate::sys::{Error, Result, Sleep};
use core::{
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering},
};

/// # Invariants
///
/// We own `raw`, which points to `readers`. `counter` is in its page, which only we write.
pub(crate) struct CounterPage {
    raw: NonNull<ffi::umn_counter_page>,
    counter: NonNull<AtomicU64>,
    readers: WaitQueue,
}

// SAFETY: Neither the page nor the fasync list belongs to a thread.
unsafe impl Send for CounterPage {}
// SAFETY: Every write through `counter` is atomic, and the fasync functions do their own locking.
unsafe impl Sync for CounterPage {}

impl CounterPage {
    pub(in crate::sys) fn new() -> Result<Arc<Self>> {
        let readers = WaitQueue::new()?;
        // SAFETY: `readers` is a field, so it is freed after our destructor has freed the page.
        let raw = unsafe { ffi::umn_counter_page_new(readers.raw()) }.ok_or(Error::ENOMEM)?;
        shared(Self {
            raw,
            // SAFETY: The counter is alive.
            counter: unsafe { ffi::umn_counter_page_words(raw) }.cast(),
            readers,
        })
    }

    #[inline]
    pub(crate) fn publish(&self, value: u64) {
        // SAFETY: By the type invariant it starts a page that we own.
        unsafe { self.counter.as_ref() }.store(value, Ordering::Release);
    }

    pub(crate) fn publish_closes(&self, value: u64) {
        // SAFETY: By the type invariant it is the second word of a page that we own.
        unsafe { self.counter.add(1).as_ref() }.store(value, Ordering::Release);
    }

    pub(crate) fn wait_until(&self, readable: impl Fn() -> bool) -> Result {
        self.readers.wait_until(Sleep::Interruptible, readable)
    }

    #[inline]
    pub(crate) fn wake_waiters(&self) {
        self.readers.wake_all();
    }

    #[inline]
    pub(crate) fn signal(&self) {
        // SAFETY: We own the page, by the type invariant.
        unsafe { ffi::umn_counter_page_signal(self.raw) }
    }

    pub(super) fn raw(&self) -> NonNull<ffi::umn_counter_page> {
        self.raw
    }
}

impl Drop for CounterPage {
    fn drop(&mut self) {
        // SAFETY: We own the page, by the type invariant, and do not use it again.
        unsafe { ffi::umn_counter_page_free(self.raw) }
    }
}

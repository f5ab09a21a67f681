// SPDX-License-Identifier: GPL-2.0

//! The page that userspace maps to see the counter.

use super::GFP_CHARGED;
use kernel::{
    alloc::flags::__GFP_ZERO,
    bindings,
    page::Page,
    prelude::*,
    sync::atomic::{Atomic, Release},
};

/// A page that holds a `u64` at offset 0, and zeros.
///
/// # Invariants
///
/// `word` is the page's address. The kernel writes it only with atomic stores, and userspace
/// cannot write it.
pub(crate) struct CounterPage {
    page: Page,
    word: *mut u64,
}

// SAFETY: A `Page` may move between threads, and `word` only points into it.
unsafe impl Send for CounterPage {}
// SAFETY: Every write through `word` is atomic, by the type invariant.
unsafe impl Sync for CounterPage {}

kernel::static_assert!(!cfg!(CONFIG_HIGHMEM));

impl CounterPage {
    pub(crate) fn new() -> Result<Self> {
        let page = Page::alloc_page(GFP_CHARGED | __GFP_ZERO)?;
        // SAFETY: We own the page. Without high memory, this only computes its lasting address.
        let word = unsafe { bindings::kmap_local_page(page.as_ptr()) }.cast();
        Ok(Self { page, word })
    }

    /// Stores `value`, with release ordering.
    #[inline]
    pub(crate) fn publish(&self, value: u64) {
        // SAFETY: By the type invariant it is aligned and valid, and every write is atomic.
        unsafe { Atomic::<u64>::from_ptr(self.word) }.store(value, Release);
    }

    pub(super) fn page(&self) -> &Page {
        &self.page
    }
}

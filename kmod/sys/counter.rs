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
/// The kernel writes the page only with atomic stores, and userspace cannot write it.
pub(crate) struct CounterPage(Page);

impl CounterPage {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Page::alloc_page(GFP_CHARGED | __GFP_ZERO)?))
    }

    /// Stores `value`, with release ordering. Never sleeps.
    pub(crate) fn publish(&self, value: u64) {
        // SAFETY: We own the page.
        let address = unsafe { bindings::kmap_local_page(self.0.as_ptr()) };
        // SAFETY: The address is page-aligned and stays mapped until the call below. By the type
        // invariant, every write to it is atomic.
        unsafe { Atomic::<u64>::from_ptr(address.cast()) }.store(value, Release);
        // SAFETY: This undoes the mapping above, on the same thread.
        unsafe { bindings::kunmap_local(address) };
    }

    pub(super) fn page(&self) -> &Page {
        &self.0
    }
}

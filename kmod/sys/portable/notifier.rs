// SPDX-License-Identifier: GPL-2.0

//! An address space, and a subscription to its invalidations.

use super::{ffi, heap::Allocation, Arc};
use crate::{
    sys::{Error, Result},
    watcher::Watcher,
};
use core::{marker::PhantomData, ptr::NonNull};

/// # Invariants
///
/// We hold a reference to the `mm`.
pub(crate) struct AddressSpace(NonNull<ffi::mm_struct>);

// SAFETY: Any thread may drop a reference to an `mm`.
unsafe impl Send for AddressSpace {}
// SAFETY: A shared one is only compared with the caller's.
unsafe impl Sync for AddressSpace {}

impl AddressSpace {
    pub(crate) fn current() -> Option<Self> {
        // SAFETY: It has no preconditions.
        unsafe { ffi::umn_mm_grab() }.map(Self)
    }

    #[inline]
    pub(crate) fn caller(&self) -> Option<Caller<'_>> {
        // SAFETY: The `mm` is alive, by the type invariant.
        let end = unsafe { ffi::umn_mm_end_if_current(self.0) };
        (end != 0).then_some(Caller(end, PhantomData))
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        // SAFETY: We hold a reference, by the type invariant.
        unsafe { ffi::umn_mm_drop(self.0) }
    }
}

/// # Invariants
///
/// The calling task has an `mm`. The raw pointer in the marker keeps this from leaving that task.
pub(crate) struct Caller<'a>(usize, PhantomData<&'a *mut ()>);

impl Caller<'_> {
    pub(crate) fn address_space_end(&self) -> usize {
        self.0
    }
}

/// # Invariants
///
/// `link` is registered, and points to `_watcher`.
pub(crate) struct Subscription {
    link: Allocation<ffi::umn_link>,
    _watcher: Arc<Watcher>,
}

// SAFETY: Any thread may unregister a notifier, and a `Watcher` is `Send` and `Sync`.
unsafe impl Send for Subscription {}

impl Subscription {
    #[cold]
    pub(crate) fn new(_caller: &Caller<'_>, watcher: Arc<Watcher>) -> Result<Self> {
        // SAFETY: The call returns a new link from `kmalloc`, and we keep `watcher` for longer.
        let link = unsafe { Allocation::adopt(ffi::umn_link_new(&raw const *watcher)) }?;
        // SAFETY: The link is new, and a `Caller` shows that this task has an `mm`.
        Error::check(unsafe { ffi::umn_link_register(link.get()) }).map_err(Error::restarting)?;
        Ok(Self {
            link,
            _watcher: watcher,
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant. The call waits for running callbacks,
        // so both fields can be freed afterwards.
        unsafe { ffi::umn_link_unregister(self.link.get()) }
    }
}

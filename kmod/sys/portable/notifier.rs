// SPDX-License-Identifier: GPL-2.0

//! An address space, and a subscription to its invalidations.

use super::{ffi, heap::Allocation, Arc};
use crate::{
    sys::{Error, PageTables, Result},
    watcher::Watcher,
};
use core::{marker::PhantomData, mem::ManuallyDrop, ptr::NonNull};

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

    pub(crate) fn id(&self) -> usize {
        self.0.as_ptr().addr()
    }

    #[inline]
    pub(crate) fn caller(&self) -> Option<Caller<'_>> {
        // SAFETY: The `mm` is alive, by the type invariant.
        let end = unsafe { ffi::umn_mm_end_if_current(self.0) };
        (end != 0).then_some(Caller(end, self, PhantomData))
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
/// The calling task runs in that address space. The raw pointer in the marker keeps this from leaving that task.
pub(crate) struct Caller<'a>(usize, &'a AddressSpace, PhantomData<*mut ()>);

impl Caller<'_> {
    pub(crate) fn address_space_end(&self) -> usize {
        self.0
    }

    #[inline]
    pub(crate) fn untagged(&self, address: usize) -> usize {
        if address < self.0 {
            return address;
        }
        // SAFETY: This task has an `mm`, by the type invariant.
        unsafe { ffi::umn_untagged(address) }
    }

    pub(crate) fn is_ordinary(&self, address: usize) -> bool {
        // SAFETY: This task has an `mm`, by the type invariant.
        let mapping = unsafe { ffi::umn_mapping_at(address) };
        mapping.is_accessible && !mapping.is_a_drivers
    }

    pub(crate) fn tables(&self) -> PageTables<'_> {
        // SAFETY: The calling task is a user of the `mm`, by the type invariant.
        unsafe { PageTables::new(self.1 .0.as_ptr().cast()) }
    }

    pub(crate) fn has_signal(&self) -> bool {
        // SAFETY: It has no preconditions.
        unsafe { ffi::umn_has_signal() }
    }
}

/// # Invariants
///
/// The link is registered, and owns a reference to its watcher.
pub(crate) struct Subscription(NonNull<ffi::umn_link>);

// SAFETY: Any thread may unregister a notifier, and a `Watcher` is `Send` and `Sync`.
unsafe impl Send for Subscription {}

impl Subscription {
    #[cold]
    pub(crate) fn new(_caller: &Caller<'_>, watcher: Arc<Watcher>) -> Result<Self> {
        let raw = Arc::into_raw(watcher);
        // SAFETY: It came from `into_raw`. Only one of us and the link will drop it.
        let watcher = unsafe { Arc::from_raw(raw) };
        // SAFETY: The call returns a new link from `kmalloc`.
        let link = unsafe { Allocation::adopt(ffi::umn_link_new(raw)) }?;
        // SAFETY: The link is new, and a `Caller` shows that this task has an `mm`.
        Error::check(unsafe { ffi::umn_link_register(link.get()) })?;
        // INVARIANT: It is registered, and the kernel frees both from now on.
        Ok(Self(ManuallyDrop::new((link, watcher)).0.get()))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant, and we do not use it again.
        unsafe { ffi::umn_link_put(self.0) }
    }
}

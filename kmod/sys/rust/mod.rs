// SPDX-License-Identifier: GPL-2.0

//! The backend over the Rust-for-Linux `kernel` crate, with safe wrappers for what that lacks.

mod counter_page;
mod device;
#[allow(dead_code)] // `module!` defines items that are only of use in the crate's root.
mod module;
mod notifier;
mod sync;

use super::{Error, Result};
use kernel::{
    alloc::{flags::GFP_KERNEL_ACCOUNT, KVec},
    bindings,
    page::{PAGE_SHIFT, PAGE_SIZE},
};

pub(crate) use counter_page::CounterPage;
pub(crate) use kernel::{alloc::KBox as Box, sync::Arc, task::might_sleep as reschedule};
pub(crate) use notifier::{AddressSpace, Caller, Subscription};
pub(crate) use sync::{Mutex, SpinGuard, SpinLock, WaitQueue};

/// The real user of the calling task, as the whole machine knows them.
pub(crate) fn current_user() -> u32 {
    kernel::current!().uid().into_raw().val
}

/// Whether the calling task has a fatal signal, as `fatal_signal_pending` says.
pub(crate) fn is_being_killed() -> bool {
    // SAFETY: The calling task is alive. A signal that races with this read is seen by the next.
    let pending = unsafe {
        (&raw const (*kernel::current!().as_ptr()).pending.signal.sig[0]).read_volatile()
    };
    pending & (1 << (bindings::SIGKILL - 1)) != 0
}

pub(crate) fn page_size() -> usize {
    PAGE_SIZE
}

/// An array of a length that is chosen at run time.
pub(crate) type Slice<T> = KVec<T>;

pub(crate) fn boxed<T>(value: T) -> Result<Box<T>> {
    Box::new(value, GFP_KERNEL_ACCOUNT).or(Err(Error::ENOMEM))
}

/// For a value that is too large for the stack.
///
/// # Safety
///
/// `fill` must initialise the value.
pub(crate) unsafe fn boxed_in_place<T>(fill: impl FnOnce(*mut T)) -> Result<Box<T>> {
    let mut room = Box::<T>::new_uninit(GFP_KERNEL_ACCOUNT).or(Err(Error::ENOMEM))?;
    fill(room.as_mut_ptr());
    // SAFETY: Our caller promises that `fill` has initialised it.
    Ok(unsafe { room.assume_init() })
}

pub(crate) fn shared<T>(value: T) -> Result<Arc<T>> {
    Arc::new(value, GFP_KERNEL_ACCOUNT).or(Err(Error::ENOMEM))
}

pub(crate) fn defaults<T: Default>(len: usize) -> Result<Slice<T>> {
    let mut slice = KVec::with_capacity(len, GFP_KERNEL_ACCOUNT).or(Err(Error::ENOMEM))?;
    for _ in 0..len {
        slice
            .push_within_capacity(T::default())
            .or(Err(Error::ENOMEM))?;
    }
    Ok(slice)
}

/// What one page of PMD entries maps: the unit in which hugetlb shares page tables.
///
/// The bindings lack `PUD_SHIFT` where it is computed. It is two levels of 8-byte entries above a
/// page on x86-64, arm64 and RISC-V, the architectures that share such tables.
pub(crate) fn pud_size() -> usize {
    PAGE_SIZE << (2 * (PAGE_SHIFT - 3))
}

/// Whether a store to a write-protected page copies it even though it is pinned.
pub(crate) fn copies_protected_pins() -> bool {
    false
}

/// Returns whether all of the bytes were copied.
///
/// # Safety
///
/// `to` must be valid for writing `len` bytes.
#[inline]
pub(crate) unsafe fn copy_in(to: *mut u8, from: usize, len: usize) -> bool {
    // SAFETY: The caller answers for `to`, and the kernel checks the user's address.
    unsafe { bindings::_copy_from_user(to.cast(), from as *const _, len) == 0 }
}

/// Returns whether all of the bytes were copied.
///
/// # Safety
///
/// `from` must be valid for reading `len` initialised bytes.
#[inline]
pub(crate) unsafe fn copy_out(to: usize, from: *const u8, len: usize) -> bool {
    // SAFETY: The caller answers for `from`, and the kernel checks the user's address.
    unsafe { bindings::_copy_to_user(to as *mut _, from.cast(), len) == 0 }
}

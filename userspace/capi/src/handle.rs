//! Handles. The C pointer is the Rust handle itself, so a hit allocates nothing.

use crate::{
    backend::Callbacks,
    boundary::{destroy, required, status},
};
use std::{
    ffi::{c_int, c_void},
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};
use ummunotify::Handle;

/// A counted reference to a registration. Hold it until the device is done with the memory.
///
/// The region stays registered while a reference lives, even after it is invalidated or the cache
/// is destroyed. It then still points to the old pages: only a new get is sure to be fresh.
pub struct CHandle(());

/// # Safety
///
/// `handle` must be null, or come from a get and still hold a reference.
#[inline]
unsafe fn borrow(handle: *const CHandle) -> Option<ManuallyDrop<Handle<Callbacks>>> {
    let raw = NonNull::new(handle.cast_mut())?.cast();
    // SAFETY: A get made it with `into_raw`, and `ManuallyDrop` leaves the reference unused.
    Some(ManuallyDrop::new(unsafe { Handle::from_raw(raw) }))
}

/// What `register_region` stored for this registration, or null for a null handle.
///
/// # Safety
///
/// You must hold a reference.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_handle_region(handle: *const CHandle) -> *mut c_void {
    // SAFETY: Our caller holds a reference.
    unsafe { borrow(handle) }.map_or(std::ptr::null_mut(), |handle| handle.value.get())
}

/// Stores the registered range: whole pages, and perhaps more than were asked for.
///
/// # Safety
///
/// You must hold a reference.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_handle_range(
    handle: *const CHandle,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    status(|| {
        // SAFETY: Our caller holds a reference.
        let range = required(unsafe { borrow(handle) }, "handle")?.registered_range();
        required(address, "address")?.write(range.start as *mut c_void);
        required(length, "length")?.write(range.len());
        Ok(())
    })
}

/// Adds a reference, which needs a put of its own.
///
/// # Safety
///
/// You must hold a reference.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_handle_retain(handle: *mut CHandle) -> c_int {
    status(|| {
        // SAFETY: Our caller holds a reference.
        let handle = required(unsafe { borrow(handle) }, "handle")?;
        Handle::into_raw(Handle::clone(&handle));
        Ok(())
    })
}

/// Gives up a reference. Null is allowed.
///
/// # Safety
///
/// You must hold that reference.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_handle_put(handle: *mut CHandle) {
    // SAFETY: Our caller gives its reference to us.
    destroy(unsafe { borrow(handle) }.map(ManuallyDrop::into_inner));
}

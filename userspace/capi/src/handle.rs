//! Handles. The C pointer is the Rust handle itself, so a hit allocates nothing.
//!
//! That of a cache for one thread has its lowest bit set, and the header's inline code knows where
//! its count and its registration are.

use crate::{
    backend::Pinner,
    boundary::{required, status},
};
use std::{
    ffi::{c_int, c_void},
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};
use ummunotify::{Handle, LocalHandle};

const LOCAL: usize = 1;

// The header has these numbers, less `LOCAL`. Programs have them compiled in.
const _: () = assert!(matches!(LocalHandle::<Pinner>::OFFSETS, [8, 40]));

/// A counted reference to a registration. Hold it until the device is done with the memory.
///
/// The registration lasts while a reference lives, even after it is invalidated or the cache
/// is destroyed. It then still points to the old pages: only a new get is sure to be fresh.
pub struct CHandle(());

#[inline(always)]
pub(crate) fn shared(handle: Handle<Pinner>) -> *mut CHandle {
    Handle::into_raw(handle).as_ptr().cast()
}

#[inline(always)]
pub(crate) fn local(handle: LocalHandle<Pinner>) -> *mut CHandle {
    Handle::into_raw(handle).as_ptr().wrapping_byte_add(LOCAL).cast()
}

/// Evaluates `$body` with `$handle` as a `ManuallyDrop` of either kind, or gives `None` for null.
/// It is unsafe: the pointer must be null, or come from a get and still hold a reference.
macro_rules! with {
    ($raw:expr, |$handle:ident| $body:expr) => {
        NonNull::new($raw as *mut ()).map(|raw| {
            if raw.addr().get() & LOCAL == 0 {
                let $handle = ManuallyDrop::new(Handle::<Pinner>::from_raw(raw));
                $body
            } else {
                let $handle =
                    ManuallyDrop::new(LocalHandle::<Pinner>::from_raw(raw.byte_sub(LOCAL)));
                $body
            }
        })
    };
}

/// What `register_region` stored for this registration, or its `struct ibv_mr *`. It is null for a
/// null handle.
///
/// # Safety
///
/// You must hold a reference.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_handle_region(handle: *const CHandle) -> *mut c_void {
    // SAFETY: Our caller holds a reference.
    unsafe { with!(handle, |handle| handle.value.get()) }.unwrap_or(std::ptr::null_mut())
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
        let range = unsafe { with!(handle, |handle| handle.registered_range()) };
        let range = required(range, "handle")?;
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
    // SAFETY: Our caller holds a reference.
    let cloned = unsafe { with!(handle, |handle| std::mem::forget(Handle::clone(&handle))) };
    cloned.map_or_else(|| status(|| required(None, "handle")), |()| 0)
}

/// Gives up a reference. Null is allowed.
///
/// # Safety
///
/// You must hold that reference.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_handle_put(handle: *mut CHandle) {
    // SAFETY: Our caller gives its reference to us.
    unsafe { with!(handle, |handle| drop(ManuallyDrop::into_inner(handle))) };
}

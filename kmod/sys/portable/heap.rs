// SPDX-License-Identifier: GPL-2.0

//! Owning pointers over `kmalloc`. Those of the `alloc` crate cannot fail without a panic.

use super::ffi;
use crate::sys::{Error, Result};
use core::{
    mem::{offset_of, ManuallyDrop},
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::atomic::{fence, AtomicUsize, Ordering},
};

/// Memory from `kmalloc`, which is freed without running a destructor.
pub(super) struct Allocation<T: ?Sized>(NonNull<T>);

impl<T: ?Sized> Allocation<T> {
    /// # Safety
    ///
    /// A pointer must come from `kmalloc`, and have no other owner.
    pub(super) unsafe fn adopt(memory: Option<NonNull<T>>) -> Result<Self> {
        memory.map(Self).ok_or(Error::ENOMEM)
    }

    #[inline]
    pub(super) fn get(&self) -> NonNull<T> {
        self.0
    }
}

impl<T: ?Sized> Drop for Allocation<T> {
    fn drop(&mut self) {
        // SAFETY: It came from `kmalloc`, and we own it.
        unsafe { ffi::umn_free(self.0.as_ptr().cast()) }
    }
}

/// Uninitialised room for `len` values.
fn allocate<T>(len: usize) -> Result<NonNull<T>> {
    const { assert!(align_of::<T>() <= align_of::<u64>()) };
    let size = size_of::<T>().checked_mul(len).ok_or(Error::ENOMEM)?;
    // SAFETY: It has no preconditions.
    let memory = unsafe { ffi::umn_alloc(size) };
    memory.map(NonNull::cast).ok_or(Error::ENOMEM)
}

/// # Invariants
///
/// The allocation holds an initialised `T`.
pub(crate) struct Box<T: ?Sized>(Allocation<T>);

pub(crate) type Slice<T> = Box<[T]>;

// SAFETY: It owns its `T`, and the memory belongs to no thread.
unsafe impl<T: ?Sized + Send> Send for Box<T> {}
// SAFETY: A shared box gives only shared access to its `T`.
unsafe impl<T: ?Sized + Sync> Sync for Box<T> {}

pub(crate) fn boxed<T>(value: T) -> Result<Box<T>> {
    // SAFETY: It gets aligned room for one `T`, and fills that.
    unsafe { boxed_in_place(|place: *mut T| place.write(value)) }
}

/// # Safety
///
/// `fill` must initialise the value.
pub(crate) unsafe fn boxed_in_place<T>(fill: impl FnOnce(*mut T)) -> Result<Box<T>> {
    let memory = allocate::<T>(1)?;
    fill(memory.as_ptr());
    Ok(Box(Allocation(memory)))
}

pub(crate) fn defaults<T: Default>(len: usize) -> Result<Slice<T>> {
    let memory = allocate::<T>(len)?;
    for index in 0..len {
        // SAFETY: There is aligned room for `len` of them.
        unsafe { memory.add(index).write(T::default()) };
    }
    Ok(Box(Allocation(NonNull::slice_from_raw_parts(memory, len))))
}

impl<T> Box<T> {
    pub(crate) fn into_raw(this: Self) -> *mut T {
        ManuallyDrop::new(this).0.get().as_ptr()
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::into_raw`], and must not be used again.
    pub(crate) unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: `into_raw` never returns null.
        Self(Allocation(unsafe { NonNull::new_unchecked(raw) }))
    }
}

impl<T: ?Sized> Deref for Box<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: It is initialised, by the type invariant, and we own it.
        unsafe { self.0.get().as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Box<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: It is initialised, by the type invariant, and we are borrowed exclusively.
        unsafe { self.0.get().as_mut() }
    }
}

impl<T: ?Sized> Drop for Box<T> {
    fn drop(&mut self) {
        // SAFETY: It is initialised, by the type invariant, and is not used again.
        unsafe { self.0.get().drop_in_place() }
    }
}

/// # Invariants
///
/// The pointer came from a [`Box`], and the count is the number of `Arc`s that hold it.
pub(crate) struct Arc<T>(NonNull<(AtomicUsize, T)>);

// SAFETY: Any holder can reach the `T`, and the last one drops it.
unsafe impl<T: Send + Sync> Send for Arc<T> {}
// SAFETY: A shared `Arc` can be cloned, and so needs the same.
unsafe impl<T: Send + Sync> Sync for Arc<T> {}

pub(crate) fn shared<T>(value: T) -> Result<Arc<T>> {
    boxed((AtomicUsize::new(1), value)).map(|inner| Arc(ManuallyDrop::new(inner).0.get()))
}

impl<T> Arc<T> {
    /// Gives up this reference, as a pointer to the value.
    pub(super) fn into_raw(this: Self) -> *const T {
        // SAFETY: The pair is alive, by the type invariant.
        unsafe { &raw const (*ManuallyDrop::new(this).0.as_ptr()).1 }
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::into_raw`], and must not be used again.
    pub(super) unsafe fn from_raw(raw: *const T) -> Self {
        // SAFETY: It points to that field of a pair.
        let value = unsafe { NonNull::new_unchecked(raw.cast_mut()) };
        // SAFETY: As above.
        Self(unsafe { value.byte_sub(offset_of!((AtomicUsize, T), 1)) }.cast())
    }

    fn inner(&self) -> &(AtomicUsize, T) {
        // SAFETY: Our share of the count keeps it alive, by the type invariant.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Arc<T> {
    fn clone(&self) -> Self {
        // Nothing can make 2⁶⁴ clones, so the count cannot overflow.
        self.inner().0.fetch_add(1, Ordering::Relaxed);
        Self(self.0)
    }
}

impl<T> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner().1
    }
}

impl<T> Drop for Arc<T> {
    fn drop(&mut self) {
        if self.inner().0.fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            // SAFETY: It came from a box, and we were its last holder.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

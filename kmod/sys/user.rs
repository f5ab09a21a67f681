// SPDX-License-Identifier: GPL-2.0

//! Copies to and from the caller's memory. They can fault, and so sleep.

use super::{copy_in, copy_out, Error, Result};
use crate::uapi;
use core::ptr;

/// # Safety
///
/// The type must hold only integers, with no padding between or after them.
pub(crate) unsafe trait Plain: Default {}

// SAFETY: It is an integer.
unsafe impl Plain for u32 {}
// SAFETY: It is an integer.
unsafe impl Plain for u64 {}
// SAFETY: It is `repr(C)`, with three 8-byte integers and then two 4-byte ones.
unsafe impl Plain for uapi::RegisterIoctl {}
// SAFETY: It is `repr(C)`, with one of those and an 8-byte integer.
unsafe impl Plain for uapi::ReplaceIoctl {}
// SAFETY: It is `repr(C)`, with three 8-byte integers.
unsafe impl Plain for uapi::IdentifyIoctl {}
// SAFETY: It is `repr(C)`, with two 4-byte integers and then three 8-byte ones.
unsafe impl Plain for uapi::Event {}

#[inline]
pub(crate) fn read<T: Plain>(address: usize) -> Result<T> {
    let mut value = T::default();
    // SAFETY: `value` has that many bytes, and any bytes are a valid `Plain` value.
    let copied = unsafe { copy_in(ptr::from_mut(&mut value).cast(), address, size_of::<T>()) };
    copied.then_some(value).ok_or(Error::EFAULT)
}

/// The part of the caller's buffer that has not been written yet.
pub(crate) struct Writer {
    address: usize,
    len: usize,
}

impl Writer {
    pub(crate) fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Appends `value`. A failure leaves the position where it was.
    #[inline]
    pub(crate) fn write<T: Plain>(&mut self, value: &T) -> Result {
        self.write_all(core::slice::from_ref(value))
    }

    #[inline]
    pub(crate) fn write_all<T: Plain>(&mut self, values: &[T]) -> Result {
        let size = size_of_val(values);
        let rest = self.len.checked_sub(size).ok_or(Error::EFAULT)?;
        // SAFETY: `values` has that many bytes, and a `Plain` value has no uninitialised ones.
        if !unsafe { copy_out(self.address, values.as_ptr().cast(), size) } {
            return Err(Error::EFAULT);
        }
        *self = Self::new(self.address.wrapping_add(size), rest);
        Ok(())
    }
}

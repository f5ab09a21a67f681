// SPDX-License-Identifier: GPL-2.0

//! The kernel's error numbers.

use core::num::NonZeroI32;

/// A negative errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Error(NonZeroI32);

pub(crate) type Result<T = ()> = core::result::Result<T, Error>;

/// These numbers are the same on every architecture but Alpha.
impl Error {
    pub(crate) const EINTR: Self = Self::known(4);
    pub(crate) const ENXIO: Self = Self::known(6);
    pub(crate) const EBADF: Self = Self::known(9);
    pub(crate) const EAGAIN: Self = Self::known(11);
    #[cfg(not(test))]
    pub(crate) const ENOMEM: Self = Self::known(12);
    pub(crate) const EFAULT: Self = Self::known(14);
    pub(crate) const EINVAL: Self = Self::known(22);
    pub(crate) const ENOTTY: Self = Self::known(25);
    pub(crate) const ENOSPC: Self = Self::known(28);
    pub(crate) const ERESTARTSYS: Self = Self::known(512);
    pub(crate) const ERESTARTNOINTR: Self = Self::known(513);

    const fn known(errno: i32) -> Self {
        match NonZeroI32::new(-errno) {
            Some(status) => Self(status),
            None => Self(NonZeroI32::MIN),
        }
    }

    /// The result of a C function that returns zero or a negative errno.
    #[cfg(not(test))]
    pub(super) fn check(status: i32) -> Result {
        NonZeroI32::new(status).map_or(Ok(()), |status| Err(Self(status)))
    }

    /// What a C function returns for `result`.
    #[cfg(not(test))]
    #[inline]
    pub(super) fn status(result: Result<usize>) -> isize {
        // The VFS caps a length, and so a result, below `isize::MAX`.
        result.map_or_else(|error| error.0.get() as isize, |count| count as isize)
    }
}

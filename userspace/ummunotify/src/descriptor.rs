//! A descriptor that the program may close behind our back, as `close_range` does.
//!
//! Its number can then be reused, and using or closing it would harm whoever has it now.

use crate::{Error, Result};
use nix::sys::stat::fstat;
use std::{
    os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd},
    sync::atomic::{AtomicI32, Ordering},
};

#[doc(hidden)]
pub struct Descriptor {
    number: AtomicI32,
    inode: (libc::dev_t, libc::ino_t),
    is_given_up: bool,
}

impl Descriptor {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let stat = fstat(&fd).map_err(|errno| Error::os("examine a descriptor", errno))?;
        Ok(Self {
            number: fd.into_raw_fd().into(),
            inode: (stat.st_dev, stat.st_ino),
            is_given_up: false,
        })
    }

    /// Whether the number still stands for some open file of the same inode.
    pub fn has_its_inode(&self) -> bool {
        fstat(self).is_ok_and(|stat| (stat.st_dev, stat.st_ino) == self.inode)
    }

    /// Takes another descriptor of the same inode, and leaves the old number to its new owner.
    pub(crate) fn replace(&self, fd: OwnedFd) {
        self.number.store(fd.into_raw_fd(), Ordering::SeqCst);
    }

    /// Leaves the number alone when this is dropped.
    pub(crate) fn give_up(&mut self) {
        self.is_given_up = true;
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: It is open unless the program has broken the rules of ownership itself.
        unsafe { BorrowedFd::borrow_raw(self.number.load(Ordering::Relaxed)) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.is_given_up && self.has_its_inode() {
            // SAFETY: It is ours. Unlike `close`, the raw call is no point of `pthread_cancel`.
            unsafe { libc::syscall(libc::SYS_close, *self.number.get_mut()) };
        }
    }
}

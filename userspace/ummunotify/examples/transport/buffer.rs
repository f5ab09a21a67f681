//! Send buffers whose pages go back to the system when they are dropped.

use crate::link::Result;
use std::{io, ops::Range, ptr};

pub const SIZE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Source {
    Heap,
    Mmap,
    /// The buffer at this address in the segment.
    Segment(usize),
}

pub struct Buffer {
    source: Source,
    address: *mut libc::c_void,
}

impl Buffer {
    pub fn new(source: Source) -> Result<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let address = match source {
            // SAFETY: It has no preconditions. At this size, glibc unmaps it again in `free`.
            Source::Heap => unsafe { libc::malloc(64 << 20) },
            // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
            Source::Mmap => unsafe { libc::mmap(ptr::null_mut(), SIZE, protection, flags, -1, 0) },
            Source::Segment(address) => address as *mut _,
        };
        if address.is_null() || address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error().into());
        }
        Ok(Self { source, address })
    }

    /// Copies `message` in, and returns where it is.
    pub fn fill(&mut self, message: &[u8]) -> Range<usize> {
        assert!(message.len() <= SIZE);
        // SAFETY: The buffer is ours, and has room.
        unsafe { ptr::copy_nonoverlapping(message.as_ptr(), self.address.cast(), message.len()) };
        self.address.addr()..self.address.addr() + message.len()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: Each call undoes what `new` did, and nothing uses the memory afterwards.
        unsafe {
            match self.source {
                Source::Heap => libc::free(self.address),
                Source::Mmap => _ = libc::munmap(self.address, SIZE),
                Source::Segment(_) => _ = libc::madvise(self.address, SIZE, libc::MADV_REMOVE),
            }
        }
    }
}

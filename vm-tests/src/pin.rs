//! The oracle: real pins, read back through io_uring.

use crate::memory;
use io_uring::{opcode, types::Fd, IoUring};
use std::{
    fs::File,
    io::Read,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex},
};

/// A ring that can read through its fixed buffers.
pub struct Ring {
    pub ring: Arc<IoUring>,
    pipe: Mutex<(File, OwnedFd)>,
}

impl Default for Ring {
    fn default() -> Self {
        let (reader, writer) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC).unwrap();
        Self { ring: Arc::new(IoUring::new(2).unwrap()), pipe: Mutex::new((reader.into(), writer)) }
    }
}

impl Ring {
    /// The word at `address`, as the fixed buffer `index` sees it.
    pub fn load(&self, index: u16, address: usize) -> u64 {
        let mut pipe = self.pipe.lock().unwrap();
        let write = opcode::WriteFixed::new(Fd(pipe.1.as_raw_fd()), address as *const u8, 8, index);
        // SAFETY: The lock makes us the queue's only user, and the write reads only pinned pages.
        unsafe { self.ring.submission_shared().push(&write.build()).unwrap() };
        while self.ring.submit_and_wait(1).is_err() {}
        // SAFETY: The lock makes us the queue's only user.
        assert_eq!(unsafe { self.ring.completion_shared() }.next().unwrap().result(), 8);
        let mut word = [0; 8];
        pipe.0.read_exact(&mut word).unwrap();
        u64::from_ne_bytes(word)
    }

    /// Stores through the CPU, and says whether the fixed buffer saw it.
    pub fn is_fresh(&self, index: u16, address: usize) -> bool {
        memory::stamp(address) == self.load(index, address)
    }
}

/// One pin at a time.
pub struct Pin(Ring);

impl Default for Pin {
    fn default() -> Self {
        let ring = Ring::default();
        ring.ring.submitter().register_buffers_sparse(1).unwrap();
        Self(ring)
    }
}

impl Pin {
    pub fn new(range: Range<usize>) -> Self {
        let pin = Self::default();
        pin.set(range);
        pin
    }

    pub fn set(&self, range: Range<usize>) {
        let buffer = libc::iovec { iov_base: range.start as *mut _, iov_len: range.len() };
        // SAFETY: The ring only reads the pinned pages.
        unsafe { self.0.ring.submitter().register_buffers_update(0, &[buffer], None) }.unwrap();
    }

    pub fn is_fresh(&self, address: usize) -> bool {
        self.0.is_fresh(0, address)
    }
}

/// Closing a ring unpins in the background, which the next test would notice.
impl Drop for Pin {
    fn drop(&mut self) {
        let _ = self.0.ring.submitter().unregister_buffers();
    }
}

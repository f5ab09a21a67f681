//! Fixed buffers of an io_uring.

use super::{Access, Backend};
pub use ::io_uring::IoUring;
use std::{
    fmt, io,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// The most fixed buffers that the kernel allows on a ring.
pub const MAX_SLOTS: usize = 16_384;

/// Registers memory in the slots of a ring's buffer table.
///
/// io_uring always pins for writing, whatever the [`Access`], and takes at most 1 GiB per buffer.
/// On a `SINGLE_ISSUER` ring only the issuing thread may use the cache or drop its handles.
pub struct FixedBuffers(Arc<Table>);

struct Table {
    ring: Arc<IoUring>,
    free: Mutex<Vec<u16>>,
}

impl FixedBuffers {
    /// Gives `ring`, which must have no buffer table yet, a sparse one with `slots` slots.
    ///
    /// The table is removed when the backend and all its buffers have been dropped.
    pub fn new(ring: Arc<IoUring>, slots: usize) -> io::Result<Self> {
        if !(1..=MAX_SLOTS).contains(&slots) {
            let message = format!("a buffer table has 1 to {MAX_SLOTS} slots, not {slots}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        ring.submitter().register_buffers_sparse(slots as u32)?;
        let free = Mutex::new((0..slots as u16).rev().collect());
        Ok(Self(Arc::new(Table { ring, free })))
    }

    /// The ring.
    pub fn ring(&self) -> &Arc<IoUring> {
        &self.0.ring
    }
}

impl Table {
    fn free(&self) -> MutexGuard<'_, Vec<u16>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Points a slot at `range`, or empties it if that is `0..0`.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    unsafe fn set(&self, index: u16, range: Range<usize>) -> io::Result<()> {
        let buffer = libc::iovec { iov_base: range.start as *mut _, iov_len: range.len() };
        // SAFETY: The kernel pins the pages, and the caller answers for how they are used.
        unsafe { self.ring.submitter().register_buffers_update(index.into(), &[buffer], None) }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let _ = self.ring.submitter().unregister_buffers();
    }
}

impl Backend for FixedBuffers {
    type Region = FixedBuffer;

    unsafe fn register(&self, range: Range<usize>, _access: Access) -> io::Result<FixedBuffer> {
        let full = || io::Error::new(io::ErrorKind::OutOfMemory, "the ring's buffer table is full");
        let index = self.0.free().pop().ok_or_else(full)?;
        let buffer = FixedBuffer { table: self.0.clone(), index };
        // SAFETY: Our caller makes the same promise.
        unsafe { self.0.set(index, range) }.map(|()| buffer)
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

/// One slot of the table.
pub struct FixedBuffer {
    table: Arc<Table>,
    index: u16,
}

impl FixedBuffer {
    /// The `buf_index` for `ReadFixed`, `WriteFixed` and their kin.
    pub fn index(&self) -> u16 {
        self.index
    }
}

impl Drop for FixedBuffer {
    fn drop(&mut self) {
        // If this fails, the slot's next use releases the pages instead.
        // SAFETY: An empty slot exposes no memory.
        let _ = unsafe { self.table.set(self.index, 0..0) };
        self.table.free().push(self.index);
    }
}

impl fmt::Debug for FixedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FixedBuffer").field(&self.index).finish()
    }
}

//! Fixed buffers of an io_uring.

mod late;

use super::{Access, Backend};
pub use ::io_uring::IoUring;
use late::LateReleases;
use std::{
    fmt, io,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// The most fixed buffers that the kernel allows on a ring.
pub const MAX_SLOTS: usize = 16_384;

const NO_UPDATES: &str = "this io_uring cannot change a buffer table: use Linux 5.13 or later";
const NO_FILES: &str = "this kernel's io_uring cannot pin a mapped file, unless it is a memfd or \
                        is on tmpfs or hugetlbfs: copy the bytes to other memory";

/// Registers memory in the slots of a ring's buffer table.
///
/// io_uring always pins for writing, whatever the [`Access`], and takes at most 1 GiB per buffer.
/// On a `SINGLE_ISSUER` ring only the issuing thread may use the cache or drop its handles.
pub struct FixedBuffers(Arc<Table>);

struct Table {
    ring: Arc<IoUring>,
    free: Mutex<Vec<u16>>,
    late: Option<LateReleases>,
}

impl FixedBuffers {
    /// Gives `ring`, which must have no buffer table yet, one with `slots` empty slots.
    ///
    /// The table is removed when the backend and all its buffers have been dropped.
    pub fn new(ring: Arc<IoUring>, slots: usize) -> io::Result<Self> {
        if !(1..=MAX_SLOTS).contains(&slots) {
            let message = format!("a buffer table has 1 to {MAX_SLOTS} slots, not {slots}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // Empty entries work from Linux 5.13, and the flag for a sparse table only from 5.19.
        let empty = vec![libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; slots];
        // SAFETY: An empty slot exposes no memory.
        let created = unsafe { ring.submitter().register_buffers(&empty) };
        created.map_err(|error| explain(error, libc::EFAULT, NO_UPDATES))?;
        let free = Mutex::new((0..slots as u16).rev().collect());
        let late = LateReleases::on(&ring);
        Ok(Self(Arc::new(Table { ring, free, late })))
    }

    /// The ring.
    pub fn ring(&self) -> &Arc<IoUring> {
        &self.0.ring
    }
}

/// Gives `error` a `reason`, if it is `errno`.
fn explain(error: io::Error, errno: i32, reason: &str) -> io::Error {
    if error.raw_os_error() == Some(errno) {
        return io::Error::new(io::ErrorKind::Unsupported, reason);
    }
    error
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
        // SAFETY: Our caller makes the same promise.
        match unsafe { self.0.set(index, range) } {
            Ok(()) => Ok(FixedBuffer { table: self.0.clone(), index }),
            Err(error) => {
                self.0.free().push(index);
                Err(explain(error, libc::EOPNOTSUPP, NO_FILES))
            }
        }
    }

    fn await_releases(&self) -> bool {
        let has_slots = !self.0.free().is_empty();
        has_slots && self.0.late.as_ref().is_some_and(LateReleases::wait)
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
        if let Some(late) = &self.table.late {
            late.note_release();
        }
    }
}

impl fmt::Debug for FixedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FixedBuffer").field(&self.index).finish()
    }
}

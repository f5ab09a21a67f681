//! Fixed buffers of an io_uring.
//!
//! io_uring always pins for writing, whatever the [`Access`]. A buffer is at most 1 GiB, or 1 TiB
//! on Linux 7.3. On a `SINGLE_ISSUER` ring only the issuing thread can have a miss. Any thread may
//! drop a handle, and the issuer's next call on the cache then empties the slot.

mod late;
mod table;

use super::{Access, Backend};
pub use ::io_uring::IoUring;
use late::LateReleases;
use std::{
    fmt, io,
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// The most fixed buffers that the kernel allows on a ring.
pub const MAX_SLOTS: usize = 16_384;

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Whether a `SINGLE_ISSUER` ring has refused the call, as it does on any other thread.
fn is_for_the_issuer(result: io::Result<()>) -> bool {
    result.is_err_and(|error| error.raw_os_error() == Some(libc::EEXIST))
}

/// Registers memory in some slots of any ring's buffer table.
///
/// It keeps a descriptor of its own, and not the ring. So the ring can be a runtime's, have entries
/// of any size, and stay yours to borrow mutably.
pub struct RingSlots(Arc<Slots>);

struct Slots {
    ring: OwnedFd,
    free: Mutex<Vec<u16>>,
    late: Option<LateReleases>,
    /// Whether we made the table, and so remove it.
    owns_table: bool,
    has_one_issuer: bool,
}

impl RingSlots {
    /// Uses these `slots` of the table of `ring`, which nothing else may use meanwhile.
    ///
    /// If the ring has no table, it gets one that ends with them. That one is removed when the
    /// backend and all its buffers have been dropped.
    pub fn new(ring: &impl AsRawFd, slots: Range<usize>) -> io::Result<Self> {
        Self::over(ring, slots, true)
    }

    fn over(ring: &impl AsRawFd, slots: Range<usize>, may_have_table: bool) -> io::Result<Self> {
        if slots.is_empty() || slots.end > MAX_SLOTS {
            return Err(invalid(format!(
                "a buffer table has 1 to {MAX_SLOTS} slots, so not {slots:?}"
            )));
        }
        if ring.as_raw_fd() < 0 {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        // SAFETY: It is not -1, and is only duplicated, which fails if it is not open.
        let ring = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }.try_clone_to_owned()?;
        let owns_table = match table::create(ring.as_fd(), slots.end) {
            Err(error) if may_have_table && error.raw_os_error() == Some(libc::EBUSY) => false,
            result => result.map(|()| true)?,
        };
        if !owns_table {
            table::clear(ring.as_fd(), slots.end as u16 - 1).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::InvalidInput => invalid(format!(
                        "the ring's buffer table has fewer than {} slots",
                        slots.end
                    )),
                    _ => error,
                }
            })?;
        }
        // Nothing but a refusal on another thread tells a `SINGLE_ISSUER` ring.
        let is_refused = || is_for_the_issuer(table::clear(ring.as_fd(), slots.start as u16));
        let has_one_issuer = std::thread::scope(|scope| {
            let asker =
                std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, is_refused);
            asker.map_or(true, |asker| asker.join().unwrap_or(true))
        });
        let free = Mutex::new(slots.rev().map(|slot| slot as u16).collect());
        let late = LateReleases::on(ring.as_fd());
        Ok(Self(Arc::new(Slots { ring, free, late, owns_table, has_one_issuer })))
    }
}

impl Slots {
    fn free(&self) -> MutexGuard<'_, Vec<u16>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if self.owns_table {
            table::remove(self.ring.as_fd());
        }
    }
}

impl Backend for RingSlots {
    type Region = FixedBuffer;

    unsafe fn register(&self, range: Range<usize>, _access: Access) -> io::Result<FixedBuffer> {
        const FULL: &str = "every slot of the ring's buffer table is in use: \
                            drop some handles, or give the backend more slots";
        const FILE: &str = "up to Linux 6.1, io_uring cannot pin a mapped file outside tmpfs and \
                            hugetlbfs: copy the bytes to other memory";
        let index =
            self.0.free().pop().ok_or_else(|| io::Error::new(io::ErrorKind::OutOfMemory, FULL))?;
        // SAFETY: Our caller makes the same promise.
        unsafe { table::set(self.0.ring.as_fd(), index, range) }
            .inspect_err(|_| self.0.free().push(index))
            .map_err(|error| match error.raw_os_error() {
                Some(libc::EOPNOTSUPP) => io::Error::new(io::ErrorKind::Unsupported, FILE),
                _ => error,
            })?;
        Ok(FixedBuffer { slots: self.0.clone(), index, is_cleared: false })
    }

    fn release(&self, mut buffer: FixedBuffer) -> Option<FixedBuffer> {
        buffer.is_cleared =
            !is_for_the_issuer(table::clear(buffer.slots.ring.as_fd(), buffer.index));
        (!buffer.is_cleared).then_some(buffer)
    }

    fn releases_on_any_thread(&self) -> bool {
        !self.0.has_one_issuer
    }

    fn takes_any_bytes(&self) -> bool {
        true
    }

    fn is_limited_per_user(&self) -> bool {
        true
    }

    fn await_releases(&self) -> bool {
        let has_slots = !self.0.free().is_empty();
        has_slots && self.0.late.as_ref().is_some_and(LateReleases::wait)
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

/// Like [`RingSlots`], for a shared ring whose whole table it makes and uses.
pub struct FixedBuffers {
    slots: RingSlots,
    ring: Arc<IoUring>,
}

impl FixedBuffers {
    /// Gives `ring`, which must have no buffer table yet, one with `slots` empty slots.
    ///
    /// The table is removed when the backend and all its buffers have been dropped.
    pub fn new(ring: Arc<IoUring>, slots: usize) -> io::Result<Self> {
        Ok(Self { slots: RingSlots::over(&*ring, 0..slots, false)?, ring })
    }

    /// The ring.
    pub fn ring(&self) -> &Arc<IoUring> {
        &self.ring
    }
}

impl Backend for FixedBuffers {
    type Region = FixedBuffer;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<FixedBuffer> {
        // SAFETY: Our caller makes the same promise.
        unsafe { self.slots.register(range, access) }
    }

    fn release(&self, buffer: FixedBuffer) -> Option<FixedBuffer> {
        self.slots.release(buffer)
    }

    fn releases_on_any_thread(&self) -> bool {
        self.slots.releases_on_any_thread()
    }

    fn takes_any_bytes(&self) -> bool {
        self.slots.takes_any_bytes()
    }

    fn is_limited_per_user(&self) -> bool {
        self.slots.is_limited_per_user()
    }

    fn await_releases(&self) -> bool {
        self.slots.await_releases()
    }

    fn rejects_unmapped(&self) -> bool {
        self.slots.rejects_unmapped()
    }
}

/// One slot of the table.
pub struct FixedBuffer {
    slots: Arc<Slots>,
    index: u16,
    is_cleared: bool,
}

impl FixedBuffer {
    /// The `buf_index` for `ReadFixed`, `WriteFixed` and their kin.
    pub fn index(&self) -> u16 {
        self.index
    }
}

impl Drop for FixedBuffer {
    fn drop(&mut self) {
        if !self.is_cleared {
            // If this fails, the slot's next use releases the pages instead.
            let _ = table::clear(self.slots.ring.as_fd(), self.index);
        }
        self.slots.free().push(self.index);
        if let Some(late) = &self.slots.late {
            late.note_release();
        }
    }
}

impl fmt::Debug for FixedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FixedBuffer").field(&self.index).finish()
    }
}

//! What a cache registers memory with.

#[cfg(feature = "io-uring")]
pub mod io_uring;
pub mod raw_verbs;
#[cfg(feature = "verbs")]
pub mod verbs;

use std::{io, ops::Range};

bitflags::bitflags! {
    /// What a registration must allow. No flag implies another.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// The local device reads the memory, as for a send.
        const READ = 1 << 0;
        /// The local device writes the memory, as for a receive.
        const WRITE = 1 << 1;
        /// A peer reads the memory.
        const REMOTE_READ = 1 << 2;
        /// A peer writes the memory.
        const REMOTE_WRITE = 1 << 3;
        /// A peer performs atomic operations on the memory.
        const REMOTE_ATOMIC = 1 << 4;
    }
}

impl Access {
    /// The rights that it gives to peers.
    pub(crate) fn remote(self) -> Self {
        self - Self::READ - Self::WRITE
    }
}

/// Pins memory for a device.
///
/// The cache holds none of its locks when it calls `register` or drops a registration. Both can happen
/// on any thread that uses the cache or drops a handle, and at the same time. A registration can also be
/// dropped by the reaper, or by another cache's miss: see [`releases_on_any_thread`](Self::releases_on_any_thread).
pub trait Backend: Send + Sync {
    /// A registration. Dropping it deregisters.
    type Region: Send + Sync;

    /// Registers `range`, which is page-aligned and may be wider than what was asked for.
    ///
    /// An error of kind [`OutOfMemory`](io::ErrorKind::OutOfMemory) makes the cache evict idle
    /// entries and try again.
    ///
    /// # Safety
    ///
    /// The registration can outlive the memory's owner, and cover its neighbours. The caller must let
    /// the device touch only bytes that the caller itself may, at that time.
    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<Self::Region>;

    /// Deregisters `registration`, or returns it if the calling thread cannot.
    ///
    /// The cache then keeps it, counts it as pinned, and tries again in each later call.
    fn release(&self, registration: Self::Region) -> Option<Self::Region> {
        drop(registration);
        None
    }

    /// The longest range that `register` takes. The cache widens nothing beyond it, and refuses a
    /// longer get.
    fn max_len(&self) -> usize {
        usize::MAX
    }

    /// Whether the reaper, and another cache that needs memory, may release idle registrations from
    /// any thread. If not, only the thread that had this cache's latest miss may, and the cache's
    /// default size is smaller.
    ///
    /// Dropping the cache waits for such a release. So return false if a release takes a lock that the
    /// cache's owner may hold then, such as Python's GIL.
    fn releases_on_any_thread(&self) -> bool {
        true
    }

    /// Whether all of a user's processes share one memlock allowance, as they do for io_uring. The
    /// cache's default size is then smaller.
    fn is_limited_per_user(&self) -> bool {
        false
    }

    /// Waits a little for the memory of dropped registrations, where that comes back late. Returns
    /// whether `register` is worth another try. One get asks at most 200 times.
    ///
    /// The cache calls it when `register` is out of memory, and nothing is left to evict.
    fn await_releases(&self) -> bool {
        false
    }

    /// Whether `register` also takes a range that is not page-aligned. It gets one only after it has
    /// refused the whole pages, which may be just over a limit.
    fn takes_any_bytes(&self) -> bool {
        false
    }

    /// Whether a forked child may lack the pages of a registration. Idle entries then go before each `fork`.
    #[doc(hidden)]
    fn hides_pages_from_children(&self) -> bool {
        raw_verbs::hides_pages_from_children()
    }

    /// Whether `register` always fails on a range that is not wholly mapped, as pinning does.
    ///
    /// Saying so spares each miss the system call with which the cache would check.
    fn rejects_unmapped(&self) -> bool {
        false
    }
}

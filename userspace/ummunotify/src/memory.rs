//! Pages: their size, whether they are mapped, and those that we map ourselves.

use crate::{
    sync::atomic::{AtomicU64, Ordering},
    Error, Result,
};
use nix::sys::mman::{self, MRemapFlags, MapFlags, MmapAdvise, ProtFlags};
use std::{
    ffi::c_void,
    mem::{ManuallyDrop, MaybeUninit},
    num::NonZeroUsize,
    ops::{Deref, Range},
    os::fd::BorrowedFd,
    ptr::NonNull,
};

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions, and always knows the page size.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Widens `range` to multiples of `alignment`, a power of two, unless that overflows.
#[inline]
pub(crate) fn align_out(range: &Range<usize>, alignment: usize) -> Option<Range<usize>> {
    let mask = alignment - 1;
    Some(range.start & !mask..range.end.checked_add(mask)? & !mask)
}

#[inline]
pub(crate) fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

#[inline]
pub(crate) fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Whether the kernel is sure to be unable to pin `address` by itself, as with a GPU's memory.
#[doc(hidden)]
pub fn is_device_memory(address: usize) -> bool {
    use nix::errno::Errno;
    let (mut byte, errno) = (0u8, Errno::last_raw());
    let [to, from] =
        [(&raw mut byte).addr(), address].map(|at| libc::iovec { iov_base: at as _, iov_len: 1 });
    // SAFETY: It writes only our byte, and fails where it cannot read.
    let read = unsafe {
        libc::process_vm_readv(libc::syscall(libc::SYS_gettid) as _, &to, 1, &from, 1, 0)
    };
    let is_unreadable = Errno::result(read) == Err(Errno::EFAULT);
    Errno::set_raw(errno);
    is_unreadable
}

/// Whether all of `range` is mapped.
///
/// `msync` would be cheaper, but valgrind takes it for a read of every byte.
pub(crate) fn is_mapped(range: &Range<usize>) -> bool {
    const PAGES: usize = 4096;
    let (mut residency, step) = (MaybeUninit::<[u8; PAGES]>::uninit(), PAGES * page_size());
    (range.start & !(page_size() - 1)..range.end).step_by(step).all(|start| {
        let len = step.min(range.end - start);
        // SAFETY: It writes one byte for each page, and there is room for that many.
        let status =
            unsafe { libc::mincore(start as *mut c_void, len, residency.as_mut_ptr().cast()) };
        status == 0 || nix::errno::Errno::last_raw() != libc::ENOMEM
    })
}

/// A mapping that holds one `T`.
pub(crate) struct Mapped<T>(NonNull<T>);

// SAFETY: The mapping belongs to the process, and is reached only through shared references.
unsafe impl<T: Sync> Send for Mapped<T> {}
// SAFETY: As above.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T> Mapped<T> {
    const LEN: NonZeroUsize = NonZeroUsize::new(size_of::<T>()).unwrap();

    /// Under `mlockall`, a new mapping is filled at once and counts against the memlock limit. So
    /// this maps one page, unlocks it, and then makes it grow.
    ///
    /// # Safety
    ///
    /// Zero bytes must be a valid `T`.
    unsafe fn zeroed() -> Result<Self> {
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing. The other
        // calls act only on that.
        let map = || unsafe {
            let first =
                mman::mmap_anonymous(None, NonZeroUsize::MIN, protection, MapFlags::MAP_PRIVATE)?;
            let _ = mman::munlock(first, 1);
            mman::mremap(first, 1, Self::LEN.get(), MRemapFlags::MREMAP_MAYMOVE, None)
                .inspect_err(|_| _ = mman::munmap(first, 1))
        };
        map().map(|pages| Self(pages.cast())).map_err(|errno| Error::os("map a page", errno))
    }
}

impl Mapped<[AtomicU64; 2]> {
    /// Maps the device's page, which is read-only: use only relaxed loads on it.
    pub(crate) fn device_page(device: BorrowedFd<'_>) -> Result<Self> {
        let (protection, flags) = (ProtFlags::PROT_READ, MapFlags::MAP_SHARED);
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
        let page = unsafe { mman::mmap(None, Self::LEN, protection, flags, device, 0) };
        page.map(|page| Self(page.cast())).map_err(|errno| Error::os("map the counter", errno))
    }

    /// Puts the page of another file of the device in its place.
    pub(crate) fn replace(&self, device: BorrowedFd<'_>) -> Result<()> {
        let (at, flags) = (Some(self.0.addr()), MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
        // SAFETY: The old page is ours. To a reader, this is a store to both words.
        let page = unsafe { mman::mmap(at, Self::LEN, ProtFlags::PROT_READ, flags, device, 0) };
        page.map(drop).map_err(|errno| Error::os("map the counter", errno))
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: It is aligned and valid, and mapped for as long as `self` lives.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and nothing borrows it any more.
        let _ = unsafe { mman::munmap(self.0.cast(), Self::LEN.get()) };
    }
}

/// Maps a page for good, and returns its addresses.
pub(crate) fn leak_page() -> Result<Range<usize>> {
    // SAFETY: Zero is a byte.
    let start = ManuallyDrop::new(unsafe { Mapped::<u8>::zeroed() }?).0.as_ptr() as usize;
    Ok(start..start + page_size())
}

/// A value that starts as zero bytes, and is that again in a forked child.
pub(crate) struct WipedOnFork<T>(#[cfg(not(loom))] Mapped<T>, #[cfg(loom)] std::sync::Arc<T>);

impl<T> WipedOnFork<T> {
    /// Only the model checker calls `zero`, since its atomics are not plain words.
    ///
    /// # Safety
    ///
    /// Zero bytes must be a valid `T`, and it must hold only atomics.
    #[allow(unused_variables)] // Each configuration uses only one of `zero` and the pages.
    pub(crate) unsafe fn new(zero: impl FnOnce() -> T) -> Result<Self> {
        // SAFETY: Our caller makes the same promise. To a reader, the wipe is a store of zero.
        let pages = unsafe {
            let pages = Mapped::<T>::zeroed()?;
            mman::madvise(pages.0.cast(), size_of::<T>(), MmapAdvise::MADV_WIPEONFORK)
                .map_err(|errno| Error::os("mark a page to detect fork", errno))?;
            // Most of a large value is never touched. A kernel with no huge pages refuses this.
            let _ = mman::madvise(pages.0.cast(), size_of::<T>(), MmapAdvise::MADV_NOHUGEPAGE);
            pages
        };
        #[cfg(loom)]
        let pages = std::sync::Arc::new(zero());
        Ok(Self(pages))
    }
}

impl<T> Deref for WipedOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// A word that starts at 1, and is 0 only in a forked child.
///
/// A child shares the parent's counter page, so all that it inherited would look valid. It may
/// also have inherited locked mutexes: check this before taking any.
#[doc(hidden)]
pub struct ForkWord(WipedOnFork<AtomicU64>);

impl ForkWord {
    /// Maps a page for it.
    pub fn new() -> Result<Self> {
        // SAFETY: It is an atomic integer.
        let word = unsafe { WipedOnFork::new(|| AtomicU64::new(0)) }?;
        word.store(1, Ordering::Relaxed);
        Ok(Self(word))
    }

    /// The word itself.
    #[inline]
    pub fn word(&self) -> &AtomicU64 {
        &self.0
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self.0.load(Ordering::Relaxed) {
            0 => Err(Error::Forked),
            _ => Ok(()),
        }
    }
}

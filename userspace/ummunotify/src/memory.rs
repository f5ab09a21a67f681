//! Pages: their size, whether they are mapped, and the two that a monitor maps.

use crate::{
    sync::atomic::{AtomicU64, Ordering},
    Error, Result,
};
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use std::{
    ffi::c_void,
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
pub(crate) fn align_out(range: &Range<usize>, alignment: usize) -> Option<Range<usize>> {
    let mask = alignment - 1;
    Some(range.start & !mask..range.end.checked_add(mask)? & !mask)
}

/// Whether all of the page-aligned `range` is mapped.
pub(crate) fn is_mapped(range: &Range<usize>) -> bool {
    // SAFETY: On Linux, `MS_ASYNC` only checks the range.
    let status = unsafe { libc::msync(range.start as *mut c_void, range.len(), libc::MS_ASYNC) };
    status == 0 || nix::errno::Errno::last_raw() != libc::ENOMEM
}

/// Gives the whole pages inside `words` back to the system. They may read as zero afterwards.
pub(crate) fn discard(words: &[AtomicU64]) {
    let Range { start, end } = words.as_ptr_range();
    let first = start.addr().next_multiple_of(page_size());
    let len = end.addr().saturating_sub(first) / page_size() * page_size();
    if len > 0 && !cfg!(loom) {
        // SAFETY: The pages hold only these atomics, and to a reader this is a store of zero.
        unsafe {
            libc::madvise(start.with_addr(first).cast_mut().cast(), len, libc::MADV_DONTNEED)
        };
    }
}

const WORD: NonZeroUsize = NonZeroUsize::new(size_of::<u64>()).unwrap();

/// A mapped page that starts with an atomic word.
pub(crate) struct MappedWord(NonNull<c_void>);

// SAFETY: The mapping belongs to the process, and is reached only through an atomic.
unsafe impl Send for MappedWord {}
// SAFETY: As above.
unsafe impl Sync for MappedWord {}

impl MappedWord {
    /// Maps the device's counter. The page is read-only: use only relaxed loads on it.
    pub(crate) fn counter(device: BorrowedFd<'_>) -> Result<Self> {
        let (protection, flags) = (ProtFlags::PROT_READ, MapFlags::MAP_SHARED);
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
        let page = unsafe { mman::mmap(None, WORD, protection, flags, device, 0) };
        page.map(Self).map_err(|errno| Error::os("map the counter", errno))
    }

    fn wiped_on_fork() -> Result<Self> {
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
        let page = unsafe { mman::mmap_anonymous(None, WORD, protection, MapFlags::MAP_PRIVATE) };
        let word = page.map(Self).map_err(|errno| Error::os("map a page", errno))?;
        // SAFETY: The page is ours, and zero is a valid value for it.
        unsafe { mman::madvise(word.0, WORD.get(), MmapAdvise::MADV_WIPEONFORK) }
            .map_err(|errno| Error::os("mark a page to detect fork", errno))?;
        Ok(word)
    }
}

impl Deref for MappedWord {
    type Target = AtomicU64;

    #[inline]
    fn deref(&self) -> &AtomicU64 {
        // SAFETY: The page is aligned, and mapped for as long as `self` lives.
        unsafe { self.0.cast().as_ref() }
    }
}

impl Drop for MappedWord {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and nothing borrows it any more.
        let _ = unsafe { mman::munmap(self.0, WORD.get()) };
    }
}

/// A word that starts at 1, and is 0 only in a forked child.
///
/// A child shares the parent's counter page, so all that it inherited would look valid. It may
/// also have inherited locked mutexes: check this before taking any.
pub(crate) struct ForkWord(#[cfg(not(loom))] MappedWord, #[cfg(loom)] AtomicU64);

impl ForkWord {
    pub(crate) fn new() -> Result<Self> {
        #[cfg(not(loom))]
        let word = MappedWord::wiped_on_fork()?;
        #[cfg(loom)]
        let word = MappedWord::wiped_on_fork().map(|_| AtomicU64::new(0))?;
        word.store(1, Ordering::Relaxed);
        Ok(Self(word))
    }

    #[inline]
    pub(crate) fn word(&self) -> &AtomicU64 {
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

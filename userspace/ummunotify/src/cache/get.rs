//! The ways to get a registration.

use super::{
    core::Pinned,
    gpu,
    lookup::entry::{Entry, Reference},
    miss::{miss, Got},
    Cache, Handle, Sharing,
};
use crate::{memory, Access, Backend, Error, Result};
use std::ops::Range;

impl<B: Backend, S: Sharing> Cache<B, S> {
    /// Returns a registration that covers `range` with at least `access`.
    ///
    /// A hit makes no system call, and takes no lock unless a newer entry overlaps a large one there.
    /// If the range cannot be cached, because the device is absent or the limits are filled with
    /// entries in use, the handle is to a registration of its own. So is one with remote access, unless
    /// [`remote_keys`](crate::Builder::remote_keys) is on.
    ///
    /// # Errors
    ///
    /// Chiefly [`Error::BadRange`], [`Error::Unmapped`], [`Error::Backend`] and [`Error::Forked`].
    ///
    /// # Safety
    ///
    /// The registration outlives any borrow of the memory, and can cover its neighbours. Let the
    /// device, or a peer, touch only bytes of `range`, only while you hold the handle, and only as
    /// Rust's rules would let you touch them yourself at that time.
    ///
    /// Another cache or the reaper may release the entry. So if the backend borrows anything, do not leak the cache
    /// beyond that borrow, as with [`std::mem::forget`].
    #[inline(always)]
    pub unsafe fn get(&self, range: Range<usize>, access: Access) -> Result<Handle<B, S>> {
        // SAFETY: Our caller makes the same promise.
        unsafe {
            match self.quick_hit(range.clone(), access.bits().into()) {
                Some(handle) => Ok(handle),
                None => self.get_slowly(range, access).map(Handle::new),
            }
        }
    }

    /// Like [`get`](Self::get), for `len` bytes at `start`.
    ///
    /// An empty buffer is no error. Its handle is to its own page where that is possible and no peer
    /// gets access, and otherwise to a spare one.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    #[inline(always)]
    pub unsafe fn get_at<T>(
        &self,
        start: *const T,
        len: usize,
        access: Access,
    ) -> Result<Handle<B, S>> {
        let start = start as usize;
        // SAFETY: Our caller makes the same promise.
        unsafe {
            match self.quick_hit(start..start.wrapping_add(len), access.bits().into()) {
                Some(handle) => Ok(handle),
                None if len == 0 => self.get_empty(start, access).map(Handle::new),
                None => self.get_slowly(start..start.saturating_add(len), access).map(Handle::new),
            }
        }
    }

    /// Like [`get_at`](Self::get_at), for the bytes of a slice.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get). The borrow ends with this call, and protects nothing after it.
    #[inline(always)]
    pub unsafe fn get_slice<T>(&self, slice: &[T], access: Access) -> Result<Handle<B, S>> {
        // SAFETY: Our caller makes the same promise.
        unsafe { self.get_at(slice.as_ptr(), size_of_val(slice), access) }
    }

    /// Like [`get`](Self::get), but it returns `None` where that would register.
    ///
    /// It is for async code, which can then hand the miss to a thread that may block. After a change to
    /// cached memory it still reads the device's events, and may deregister.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    #[inline]
    pub unsafe fn try_get(
        &self,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Handle<B, S>>> {
        // SAFETY: Our caller makes the same promise.
        if let Some(handle) = unsafe { self.quick_hit(range.clone(), access.bits().into()) } {
            return Ok(Some(handle));
        }
        self.prepare(&range)?;
        if let Some(entry) = self.core.gpu.hit(&range, access) {
            return Ok(Some(Handle::new(entry)));
        }
        let search = |pages: Range<usize>| {
            let table = self.core.table();
            table.overlapping(&pages).into_iter().find_map(|id| table.serve(id, &pages, access))
        };
        let found = self
            .find(&range, access)
            .or_else(|| search(memory::align_out(&range, self.core.page_size)?));
        found.map(|entry| self.check(&entry).map(|()| Handle::new(entry))).transpose()
    }

    /// Makes a registration of its own, which ends with its last handle.
    ///
    /// Use it for a buffer that will not come back.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    pub unsafe fn get_uncached(&self, range: Range<usize>, access: Access) -> Result<Handle<B, S>> {
        self.prepare(&range)?;
        // SAFETY: Our caller makes the same promise.
        let got = unsafe { miss(&self.core, range, access, false) }?;
        let (Got::Found(entry) | Got::Made(entry)) = got;
        Ok(Handle::new(entry))
    }

    /// Most hits, and nothing else. The C library calls it before it checks its arguments.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn quick_hit(&self, range: Range<usize>, access: u32) -> Option<Handle<B, S>> {
        if range.start >= range.end {
            return None;
        }
        let entry = if S::IS_LOCAL {
            // SAFETY: Neither such a cache nor its handles can leave their thread.
            unsafe { self.reader.hit_alone(&range, access) }
        } else {
            self.reader.hit(&range, access)
        };
        entry.map(Handle::new)
    }

    /// The same for GPU memory.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    #[doc(hidden)]
    #[inline]
    pub unsafe fn quick_gpu_hit(&self, range: Range<usize>, access: u32) -> Option<Handle<B, S>> {
        let core = &*self.core;
        if core.gpu.is_empty() || range.is_empty() || core.fork.check().is_err() {
            return None;
        }
        core.is_caught_up().then(|| core.gpu.find(&range, access))??.ok().map(Handle::new)
    }

    /// Tries each entry that the map has for the start of `range`. The caller must have drained.
    #[inline(always)]
    fn find(&self, range: &Range<usize>, access: Access) -> Option<Reference<Pinned<B>>> {
        let fit = |entry: &Entry<Pinned<B>>| {
            self.core.config.limits.allows_partial_hits
                || memory::align_out(range, self.core.page_size) == Some(entry.range())
        };
        // The counts of a cache for one thread are sure only while no other thread can evict.
        let _table = S::IS_LOCAL.then(|| self.core.table());
        self.reader.find(range, access.bits().into(), fit)
    }

    #[inline]
    fn prepare(&self, range: &Range<usize>) -> Result<()> {
        self.drain()?;
        if range.is_empty() {
            return Err(Error::BadRange(range.clone()));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::get`].
    #[cold]
    #[inline(never)]
    unsafe fn get_slowly(
        &self,
        range: Range<usize>,
        access: Access,
    ) -> Result<Reference<Pinned<B>>> {
        self.prepare(&range)?;
        if let Some(entry) = self.core.gpu.hit(&range, access) {
            return Ok(entry);
        }
        let got = match self.find(&range, access) {
            Some(entry) => Got::Found(entry),
            // SAFETY: Our caller makes the same promise.
            None => unsafe {
                match self
                    .core
                    .config
                    .caches_gpu_memory
                    .then(|| gpu::register(&self.core, &range, access))
                {
                    Some(Some(result)) => return result,
                    _ => miss(&self.core, range, access, true)?,
                }
            },
        };
        match got {
            Got::Found(entry) => self.check(&entry).map(|()| entry),
            Got::Made(entry) => Ok(entry),
        }
    }

    /// # Safety
    ///
    /// As for [`Self::get`].
    #[cold]
    #[inline(never)]
    unsafe fn get_empty(&self, start: usize, access: Access) -> Result<Reference<Pinned<B>>> {
        // SAFETY: The device touches no bytes at all.
        let get = |range| unsafe { self.get_slowly(range, access) };
        if !self.core.config.is_own_memory {
            let start = start.min(self.core.config.max_end - 1);
            return get(start..start + 1);
        }
        // io_uring wants even an empty transfer to lie in its buffer.
        let may_be_real = start >= self.core.page_size && access.remote().is_empty();
        let own = may_be_real.then(|| get(start..start.saturating_add(1)).ok()).flatten();
        own.map_or_else(|| get(self.core.process.spare_page()?), Ok)
    }

    /// In checking mode, fails if the entry's pages have changed with no event.
    fn check(&self, entry: &Reference<Pinned<B>>) -> Result<()> {
        let Some(frames) = &self.core.config.frames else { return Ok(()) };
        if frames.are_unchanged(entry.id(), &entry.range())? {
            return Ok(());
        }
        // A change that began after this get did is no fault, and has its event by now.
        self.core.catch_up()?;
        if entry.is_live() {
            return Err(Error::Stale(entry.range()));
        }
        Ok(())
    }
}

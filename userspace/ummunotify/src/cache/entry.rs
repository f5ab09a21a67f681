//! An entry, and the handles that count references to it.
//!
//! Entries are reused but never freed while the cache lives, so a lookup may touch any of them at
//! any time. The count is split in two, so that neither side needs a compare-and-swap:
//!
//! - `taken` counts lookups. One that finds [`LIVE`] set has a reference; any other is ignored.
//! - `balance` goes down with each drop. While the entry is live it carries [`BIAS`], and so
//!   cannot reach zero. Retiring clears `LIVE`, and trades the bias for the references taken.
//!   From then on it is an ordinary reference count.

use super::{shared::Shared, slab::Id};
use crate::{
    sync::{
        atomic::{self, AtomicBool, AtomicU64, AtomicU8, AtomicUsize, Ordering::*},
        UnsafeCell,
    },
    Access, Backend,
};
use std::{fmt, ops::Deref, ops::Range, ptr::NonNull, sync::Arc};

const LIVE: u64 = 1 << 63;
/// More than there can ever be hits: at one a nanosecond, they would take a century.
const BIAS: u64 = 1 << 62;

struct Payload<B: Backend> {
    region: B::Region,
    /// Keeps the entry itself, and the backend, alive for the handles.
    shared: Arc<Shared<B>>,
}

/// # Invariants
///
/// While there are references, `payload` is `Some`, and only the counts change.
#[repr(C, align(64))]
pub(super) struct Entry<B: Backend> {
    taken: AtomicU64,
    balance: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
    access: AtomicU8,
    /// Set from `fill` until the last handle has taken the payload out.
    occupied: AtomicBool,
    id: Id,
    payload: UnsafeCell<Option<Payload<B>>>,
}

// SAFETY: The payload is written only by the thread that has the entry to itself, as the counts
// and `occupied` decide, and regions are `Send` and `Sync`.
unsafe impl<B: Backend> Sync for Entry<B> {}

impl<B: Backend> Entry<B> {
    pub(super) fn new(id: Id) -> Self {
        Self {
            taken: AtomicU64::new(0),
            balance: AtomicU64::new(0),
            occupied: AtomicBool::new(false),
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            access: AtomicU8::new(0),
            id,
            payload: UnsafeCell::new(None),
        }
    }

    /// Says what a vacant entry is going to hold.
    pub(super) fn describe(&self, range: &Range<usize>, access: Access) {
        self.start.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
        self.access.store(access.bits(), Relaxed);
    }

    #[inline]
    pub(super) fn range(&self) -> Range<usize> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }

    #[inline]
    pub(super) fn access(&self) -> Access {
        Access::from_bits_retain(self.access.load(Relaxed))
    }

    #[inline]
    pub(super) fn serves(&self, range: &Range<usize>, access: Access) -> bool {
        let ours = self.range();
        ours.start <= range.start && range.end <= ours.end && self.access().contains(access)
    }

    /// Puts `region` in the vacant entry `id`. If `live`, lookups can now take references.
    pub(super) fn fill(
        shared: &Arc<Shared<B>>,
        id: Id,
        region: B::Region,
        live: bool,
    ) -> Handle<B> {
        let entry = shared.entry(id);
        assert!(!entry.occupied.swap(true, Acquire), "the ledger hands out only vacant entries");
        let payload = Some(Payload { region, shared: shared.clone() });
        // SAFETY: We won the entry above, and it has no references yet.
        entry.payload.with_mut(|cell| unsafe { *cell = payload });
        entry.balance.store(if live { BIAS + 1 } else { 1 }, Relaxed);
        entry.taken.swap(if live { LIVE } else { 0 }, Release);
        Handle(entry.into())
    }

    /// Counts a hit and takes a reference, if the entry is live and serves the request.
    #[inline(always)]
    pub(super) fn acquire(&self, range: &Range<usize>, access: Access) -> Option<Handle<B>> {
        if self.taken.fetch_add(1, Acquire) & LIVE == 0 {
            return None;
        }
        // Only now does the entry hold still. Until here it could be retired and reused.
        let handle = Handle(self.into());
        if self.serves(range, access) {
            return Some(handle);
        }
        handle.give_back();
        None
    }

    /// Meaningful only while it is live.
    pub(super) fn hits(&self) -> u64 {
        self.taken.load(Relaxed) & !LIVE
    }

    /// Stops lookups from taking references. Returns a reference for the index to drop, and the
    /// final count of hits. With `only_if_idle`, it does nothing while there is a handle.
    pub(super) fn retire(&self, only_if_idle: bool) -> Option<(Handle<B>, u64)> {
        let is_idle = |taken: u64| self.balance.load(Relaxed) + (taken - LIVE) == BIAS;
        let allowed = |taken: u64| taken & LIVE != 0 && (!only_if_idle || is_idle(taken));
        let taken = self.taken.fetch_update(AcqRel, Acquire, |taken| allowed(taken).then_some(0));
        let hits = taken.ok()? - LIVE;
        self.balance.fetch_sub(BIAS - hits - 1, Relaxed);
        Some((Handle(self.into()), hits))
    }
}

/// A counted reference to a registration. It derefs to the backend's region.
///
/// Keep it until the device is done with the memory. The region stays registered while any handle
/// to it lives, even after it is invalidated or the cache is dropped. It then still points to the
/// old pages: only a new [`get`](super::Cache::get) is sure to be fresh.
pub struct Handle<B: Backend>(NonNull<Entry<B>>);

// SAFETY: A handle is in effect an `Arc` of the payload, which is `Send` and `Sync`.
unsafe impl<B: Backend> Send for Handle<B> {}
// SAFETY: As above.
unsafe impl<B: Backend> Sync for Handle<B> {}

impl<B: Backend> Handle<B> {
    #[inline]
    fn entry(&self) -> &Entry<B> {
        // SAFETY: Our reference keeps the payload, whose `shared` owns the entry.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn payload(&self) -> &Payload<B> {
        // SAFETY: We hold a reference, so by the entry's invariant it is there, and unchanging.
        self.entry().payload.with(|cell| unsafe { (*cell).as_ref().unwrap_unchecked() })
    }

    /// The registered range: whole pages, and perhaps more than were asked for.
    #[inline]
    pub fn registered_range(&self) -> Range<usize> {
        self.entry().range()
    }

    /// The registered access, which may be more than was asked for.
    #[inline]
    pub fn registered_access(&self) -> Access {
        self.entry().access()
    }

    /// Whether a `get` could still return this registration, as of the last drain.
    pub fn is_cached(&self) -> bool {
        self.entry().taken.load(Relaxed) & LIVE != 0
    }

    /// Turns the handle into a pointer, which keeps its reference.
    pub fn into_raw(this: Self) -> NonNull<()> {
        std::mem::ManuallyDrop::new(this).0.cast()
    }

    /// Turns a pointer back into its handle.
    ///
    /// # Safety
    ///
    /// It must come from [`into_raw`](Self::into_raw) with the same `B`, and be used up only once.
    pub unsafe fn from_raw(raw: NonNull<()>) -> Self {
        Self(raw.cast())
    }

    /// Undoes an `acquire` of the wrong entry.
    #[cold]
    fn give_back(self) {
        let uncount = |taken: u64| (taken > LIVE).then(|| taken - 1);
        // If it has been retired, our reference is in the balance, and must be dropped.
        if self.entry().taken.fetch_update(Release, Relaxed, uncount).is_ok() {
            std::mem::forget(self);
        }
    }

    /// Deregisters, after the last reference has gone.
    ///
    /// # Safety
    ///
    /// The caller must just have dropped that reference.
    #[cold]
    unsafe fn finish(entry: NonNull<Entry<B>>) {
        atomic::fence(Acquire);
        // SAFETY: The payload keeps the entry alive, until we drop it at the end.
        let entry = unsafe { entry.as_ref() };
        // SAFETY: No reference is left, none can be taken, and `fill` waits for the store below.
        let payload = entry.payload.with_mut(|cell| unsafe { (*cell).take() });
        entry.occupied.store(false, Release);
        if let Some(Payload { region, shared }) = payload {
            shared.release(entry.id, region);
        }
    }
}

impl<B: Backend> Deref for Handle<B> {
    type Target = B::Region;

    #[inline]
    fn deref(&self) -> &B::Region {
        &self.payload().region
    }
}

impl<B: Backend> Clone for Handle<B> {
    fn clone(&self) -> Self {
        self.entry().balance.fetch_add(1, Relaxed);
        Self(self.0)
    }
}

impl<B: Backend> Drop for Handle<B> {
    #[inline]
    fn drop(&mut self) {
        if self.entry().balance.fetch_sub(1, Release) == 1 {
            // SAFETY: Ours was the last.
            unsafe { Self::finish(self.0) };
        }
    }
}

impl<B: Backend> fmt::Debug for Handle<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({:#x?}, {:?})", self.registered_range(), self.registered_access())
    }
}

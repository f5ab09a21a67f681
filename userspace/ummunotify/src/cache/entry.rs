//! An entry, and the handles that count references to it. The cache's unsafe code is here.
//!
//! Entries are reused but never freed while the cache lives, so a lookup may read any of them at
//! any time. One word says whether it is live, and counts both its references and its hits: a
//! hit writes that word and nothing else.

use super::{shared::Shared, slab::Id};
use crate::{
    sync::{
        atomic::{self, AtomicU64, AtomicU8, AtomicUsize, Ordering::*},
        UnsafeCell,
    },
    Access, Backend,
};
use std::{fmt, ops::Deref, ops::Range, ptr::NonNull, sync::Arc};

// The state is | hits: 38 | occupied | live | references: 24 |.
const REFERENCE: u64 = 1;
const REFERENCES: u64 = LIVE - 1;
/// Lookups may take references. The index holds one of its own meanwhile.
const LIVE: u64 = 1 << 24;
/// The payload is in use: from `fill` until the last handle has taken it out.
const OCCUPIED: u64 = 1 << 25;
const HIT: u64 = 1 << 26;
/// The top bit of each count. A lookup passes over a full entry, and a new one replaces it.
const FULL: u64 = (LIVE >> 1) | (1 << 63);

struct Payload<B: Backend> {
    region: B::Region,
    /// Keeps the entry itself, and the backend, alive for the handles.
    shared: Arc<Shared<B>>,
}

/// # Invariants
///
/// While there are references, `payload` is `Some`, and only `state` changes.
#[repr(C, align(64))]
pub(super) struct Entry<B: Backend> {
    state: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
    access: AtomicU8,
    id: Id,
    payload: UnsafeCell<Option<Payload<B>>>,
}

// SAFETY: The payload is written only by the thread that has the entry to itself, as `state`
// decides, and regions are `Send` and `Sync`.
unsafe impl<B: Backend> Sync for Entry<B> {}

impl<B: Backend> Entry<B> {
    pub(super) fn new(id: Id) -> Self {
        Self {
            state: AtomicU64::new(0),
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
    fn serves(&self, range: &Range<usize>, access: Access) -> bool {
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
        let vacant = entry.state.compare_exchange(0, OCCUPIED, Acquire, Relaxed);
        assert!(vacant.is_ok(), "the ledger hands out only vacant entries");
        let payload = Some(Payload { region, shared: shared.clone() });
        // SAFETY: We won the entry above, and it has no references yet.
        entry.payload.with_mut(|cell| unsafe { *cell = payload });
        let index = if live { LIVE + REFERENCE } else { 0 };
        entry.state.store(OCCUPIED + REFERENCE + index, Release);
        Handle(entry.into())
    }

    /// Counts a hit and takes a reference, if the entry is live and serves the request.
    #[inline(always)]
    pub(super) fn acquire(&self, range: &Range<usize>, access: Access) -> Option<Handle<B>> {
        let mut state = self.state.load(Acquire);
        loop {
            if state & (LIVE | FULL) != LIVE || !self.serves(range, access) {
                return None;
            }
            match self.state.compare_exchange_weak(state, state + HIT + REFERENCE, Acquire, Acquire)
            {
                Ok(_) => break,
                Err(newer) => state = newer,
            }
        }
        // It may have been retired and reused, back to the same state, since we looked.
        Some(Handle(self.into())).filter(|_| self.serves(range, access))
    }

    pub(super) fn hits(&self) -> u64 {
        self.state.load(Relaxed) / HIT
    }

    /// Stops lookups from taking references, and returns the index's own. With `only_if_idle`,
    /// it does nothing while there is a handle.
    pub(super) fn retire(&self, only_if_idle: bool) -> Option<Handle<B>> {
        let allowed = |state: u64| state & LIVE != 0 && (!only_if_idle || state & REFERENCES == 1);
        let retired = self.state.fetch_update(AcqRel, Relaxed, |s| allowed(s).then(|| s - LIVE));
        retired.ok().map(|_| Handle(self.into()))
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
        self.entry().state.load(Relaxed) & LIVE != 0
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

    /// Deregisters, after the last reference has gone.
    #[cold]
    fn finish(&mut self) {
        atomic::fence(Acquire);
        let entry = self.entry();
        // SAFETY: No reference is left, none can be taken, and `fill` waits for the store below.
        let payload = entry.payload.with_mut(|cell| unsafe { (*cell).take() });
        entry.state.store(0, Release);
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
        // Only leaked handles come near the limit. Half the margin is left for racing threads.
        if self.entry().state.fetch_add(REFERENCE, Relaxed) & REFERENCES > REFERENCES / 4 * 3 {
            std::process::abort();
        }
        Self(self.0)
    }
}

impl<B: Backend> Drop for Handle<B> {
    #[inline]
    fn drop(&mut self) {
        if self.entry().state.fetch_sub(REFERENCE, Release) & REFERENCES == 1 {
            self.finish();
        }
    }
}

impl<B: Backend> fmt::Debug for Handle<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({:#x?}, {:?})", self.registered_range(), self.registered_access())
    }
}

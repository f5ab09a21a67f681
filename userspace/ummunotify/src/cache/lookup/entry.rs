//! An entry, and the references that keep its registration.
//!
//! Entries are reused but never freed while the cache lives, so a lookup may touch any of them at
//! any time. The count is split in two, so that neither side needs a compare-and-swap:
//!
//! - `taken` counts lookups. One that finds [`LIVE`] set has a reference; any other is ignored.
//! - `balance` goes down with each drop. While the entry is live it carries [`BIAS`], and so
//!   cannot reach zero. Retiring clears `LIVE`, and trades the bias for the references taken.
//!   From then on it is an ordinary reference count.

use crate::{
    sync::{
        atomic::{self, AtomicU32, AtomicU64, AtomicUsize, Ordering::*},
        UnsafeCell, Unshared,
    },
    Access,
};
use std::{
    mem::{offset_of, ManuallyDrop, MaybeUninit},
    ops::{Deref, Range},
    ptr::NonNull,
};

const LIVE: u64 = 1 << 63;
/// More than there can ever be hits: at one a nanosecond, they would take a century.
const BIAS: u64 = 1 << 62;

/// An entry's number within its cache.
pub(crate) type Id = u32;

/// What an entry holds while it has references.
pub(crate) trait Payload: Send + Sync + Sized {
    /// Is called once the last reference to the entry `id` has gone.
    fn release(self, id: Id);
}

/// Each has a pair of cache lines to itself. Intel's processors fetch lines in pairs, so threads
/// that hit closer neighbours would slow each other.
///
/// # Invariants
///
/// While there are references, `payload` is initialised and keeps the entry itself alive, and only
/// the counts change.
#[repr(C, align(128))]
pub(crate) struct Entry<P> {
    taken: AtomicU64,
    balance: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
    /// The complement of its access bits, so that one test checks a request.
    lacking: AtomicU32,
    id: Id,
    payload: UnsafeCell<MaybeUninit<P>>,
}

// SAFETY: The payload is written only by the thread that has the entry to itself, as the counts
// and the table decide, and it is `Send` and `Sync`.
unsafe impl<P: Payload> Sync for Entry<P> {}

impl<P: Payload> Entry<P> {
    /// Where the count that a drop lowers and the payload are, in bytes.
    pub(crate) const OFFSETS: [usize; 2] = [offset_of!(Self, balance), offset_of!(Self, payload)];

    pub(crate) fn new(id: Id) -> Self {
        Self {
            taken: AtomicU64::new(0),
            balance: AtomicU64::new(0),
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            lacking: AtomicU32::new(u32::MAX),
            id,
            payload: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> Id {
        self.id
    }

    /// Says what a vacant entry is going to hold.
    #[inline]
    pub(crate) fn describe(&self, range: &Range<usize>, access: Access) {
        self.start.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
        self.lacking.store(!u32::from(access.bits()), Relaxed);
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<usize> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }

    #[inline]
    pub(crate) fn access(&self) -> Access {
        Access::from_bits_retain(!self.lacking.load(Relaxed) as u8)
    }

    #[inline(always)]
    pub(crate) fn serves(&self, range: &Range<usize>, access: u32) -> bool {
        self.start.load(Relaxed) <= range.start
            && range.end <= self.end.load(Relaxed)
            && self.lacking.load(Relaxed) & access == 0
    }

    /// Puts `payload` in. If `live`, lookups can now take references.
    ///
    /// # Safety
    ///
    /// The entry must be new or released, and `payload` must keep it alive.
    #[inline]
    pub(crate) unsafe fn fill(&self, payload: P, live: bool) -> Reference<P> {
        // SAFETY: It has no references, and none can be taken before the store below.
        self.payload.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(payload)) });
        self.balance.store(if live { BIAS + 1 } else { 1 }, Relaxed);
        self.taken.swap(if live { LIVE } else { 0 }, Release);
        Reference(self.into())
    }

    /// Counts a hit and takes a reference, if the entry is live and serves the request.
    #[inline(always)]
    pub(crate) fn acquire(&self, range: &Range<usize>, access: u32) -> Option<Reference<P>> {
        if self.taken.fetch_add(1, Acquire) & LIVE == 0 {
            return None;
        }
        // Only now does the entry hold still. Until here it could be retired and reused.
        let reference = Reference(self.into());
        if self.serves(range, access) {
            return Some(reference);
        }
        reference.give_back();
        None
    }

    /// The same, with no atomic update. `is_open` is asked once the reference has been counted, so
    /// that an evictor either sees the count, or has closed the fast path.
    ///
    /// # Safety
    ///
    /// No other thread may describe the entry, or change its counts while `is_open` holds. It must then
    /// be live, or serve nothing.
    #[inline(always)]
    pub(crate) unsafe fn acquire_alone(
        &self,
        range: &Range<usize>,
        access: u32,
        is_open: impl FnOnce() -> bool,
    ) -> Option<Reference<P>> {
        // SAFETY: Our caller promises that nobody else writes these.
        let serves = unsafe {
            self.start.peek() <= range.start
                && range.end <= self.end.peek()
                && self.lacking.peek() & access == 0
        };
        if !serves {
            return None;
        }
        self.taken.store(self.taken.load(Relaxed).wrapping_add(1), Relaxed);
        std::sync::atomic::compiler_fence(SeqCst);
        if is_open() {
            return Some(Reference(self.into()));
        }
        // If an evictor has retired it meanwhile, nothing reads this before the next `fill`.
        self.taken.store(self.taken.load(Relaxed).wrapping_sub(1), Relaxed);
        None
    }

    /// Whether lookups can take references.
    pub(crate) fn is_live(&self) -> bool {
        self.taken.load(Relaxed) & LIVE != 0
    }

    /// It is meaningful only while the entry is live.
    #[inline]
    pub(crate) fn hits(&self) -> u64 {
        self.taken.load(Relaxed) & !LIVE
    }

    /// Whether a live entry has no references. Another thread may take one at any time.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.balance.load(Relaxed) + self.hits() == BIAS
    }

    /// Stops lookups from taking references to a live entry. It returns one more reference, whose drop
    /// releases an idle entry, the final count of hits, and whether there are other references.
    #[inline]
    pub(crate) fn retire(&self) -> Option<(Reference<P>, u64, bool)> {
        let hits = self.taken.swap(0, Relaxed).checked_sub(LIVE)?;
        let is_held = self.balance.fetch_sub(BIAS - hits - 1, Relaxed) + hits != BIAS;
        Some((Reference(self.into()), hits, is_held))
    }

    /// The same for an evictor, who must leave the counts of an entry in use alone.
    ///
    /// # Safety
    ///
    /// It must be live, and no lookup may be able to get a reference to it any more.
    pub(crate) unsafe fn retire_if_idle(&self) -> Option<(Reference<P>, u64, bool)> {
        let hits = self.hits();
        if self.balance.load(Acquire) + hits != BIAS {
            return None;
        }
        self.taken.store(0, Relaxed);
        self.balance.store(1, Relaxed);
        Some((Reference(self.into()), hits, false))
    }
}

/// Keeps an entry's payload, and derefs to the entry.
pub(crate) struct Reference<P: Payload>(NonNull<Entry<P>>);

// SAFETY: It is in effect an `Arc` of the payload, which is `Send` and `Sync`.
unsafe impl<P: Payload> Send for Reference<P> {}
// SAFETY: As above.
unsafe impl<P: Payload> Sync for Reference<P> {}

impl<P: Payload> Reference<P> {
    #[inline]
    pub(crate) fn payload(&self) -> &P {
        // SAFETY: We hold a reference, so by the entry's invariant it is there, and unchanging.
        self.payload.with(|cell| unsafe { (*cell).assume_init_ref() })
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> NonNull<()> {
        self.0.cast()
    }

    /// # Safety
    ///
    /// `raw` must come from a reference that was never dropped, and be used up only once.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> Self {
        Self(raw.cast())
    }

    /// Undoes an `acquire` of the wrong entry.
    #[cold]
    fn give_back(self) {
        // If it has been retired, our reference is in the balance, and must be dropped. We have not
        // touched the payload, so nothing needs ordering.
        let uncount = |taken: u64| (taken > LIVE).then(|| taken - 1);
        if self.taken.fetch_update(Relaxed, Relaxed, uncount).is_ok() {
            std::mem::forget(self);
        }
    }

    /// Drops it with no atomic update.
    ///
    /// # Safety
    ///
    /// No other thread may change the entry's counts while this reference lives.
    #[inline(always)]
    pub(crate) unsafe fn drop_alone(self) {
        let this = ManuallyDrop::new(self);
        // SAFETY: Our caller promises that nobody else writes it. Looking first makes the
        // subtraction one instruction.
        if unsafe { this.balance.peek() } == 1 {
            // SAFETY: Ours was the last. Nothing reads the count before the next `fill`.
            return unsafe { Self::release(this.0) };
        }
        this.balance.store(this.balance.load(Relaxed) - 1, Release);
    }

    /// # Safety
    ///
    /// The caller must just have dropped the last reference.
    #[cold]
    #[inline(never)]
    unsafe fn release(entry: NonNull<Entry<P>>) {
        atomic::fence(Acquire);
        // SAFETY: The payload keeps the entry alive, and we are done with it before that goes.
        let entry = unsafe { entry.as_ref() };
        // SAFETY: No reference is left, and the entry is not filled again before it is released.
        let payload = entry.payload.with_mut(|cell| unsafe { (*cell).assume_init_read() });
        payload.release(entry.id);
    }
}

impl<P: Payload> Deref for Reference<P> {
    type Target = Entry<P>;

    #[inline(always)]
    fn deref(&self) -> &Entry<P> {
        // SAFETY: Our reference keeps the payload, which keeps the entry.
        unsafe { self.0.as_ref() }
    }
}

impl<P: Payload> Reference<P> {
    /// Whether there is no other. It is for an entry that has never been live.
    pub(crate) fn is_the_last(&self) -> bool {
        self.balance.load(Acquire) == 1
    }
}

impl<P: Payload> Clone for Reference<P> {
    fn clone(&self) -> Self {
        self.balance.fetch_add(1, Relaxed);
        Self(self.0)
    }
}

impl<P: Payload> Drop for Reference<P> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.balance.fetch_sub(1, Release) == 1 {
            // SAFETY: Ours was the last.
            unsafe { Self::release(self.0) };
        }
    }
}

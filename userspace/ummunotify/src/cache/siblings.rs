//! The caches of this process. They pin against one memlock limit and one cgroup, so they share the
//! default budget, and each may evict another's idle entries.

use crate::{memory, Result};
use std::{
    ops::Range,
    ptr,
    sync::{
        atomic::{AtomicPtr, AtomicUsize, Ordering},
        Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, RwLock,
    },
};

/// A cache, as the others see it.
pub(super) trait Sibling: Send + Sync {
    /// How many bytes it caches, or 0 if the calling thread may not evict them.
    fn bytes_within_reach(&self) -> usize;
    /// Whether those count against the default budget.
    fn is_pooled(&self) -> bool;
    /// Evicts up to `wanted` bytes. Returns whether there was anything to evict.
    fn evict(&self, wanted: usize) -> bool;
    /// Prints its counts, if it was asked to.
    fn report(&self);
}

/// A cache's place in the list. Visitors hold the lock, so that the cache's drop waits for them.
type Seat = RwLock<Option<Arc<dyn Sibling>>>;

pub(super) struct Process {
    id: u32,
    seats: Mutex<Vec<Arc<Seat>>>,
    /// The bytes of the caches that have the default limit.
    pub(super) pool: AtomicUsize,
    spare_page: OnceLock<Range<usize>>,
}

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

impl Process {
    fn existing() -> Option<&'static Self> {
        // SAFETY: It is null, or comes from a box that is never freed.
        unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
    }

    /// A forked child gets a new one, since its parent's locks may be held for ever.
    pub(super) fn current() -> &'static Self {
        loop {
            let (old, id) = (Self::existing(), std::process::id());
            if let Some(process) = old.filter(|old| old.id == id) {
                return process;
            }
            let (seats, pool, spare_page) = Default::default();
            let new = Box::into_raw(Box::new(Self { id, seats, pool, spare_page }));
            let old = old.map_or(ptr::null_mut(), |old| ptr::from_ref(old).cast_mut());
            if CURRENT.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: Nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn seats(&self) -> MutexGuard<'_, Vec<Arc<Seat>>> {
        self.seats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// If `cache` borrows anything, then it must have no entries once that borrow has ended, or
    /// else the membership must have been ended.
    pub(super) unsafe fn join<'a>(&self, cache: Arc<dyn Sibling + 'a>) -> Membership {
        // SAFETY: Only an eviction reaches the backend, and the caller answers for that.
        let cache =
            unsafe { std::mem::transmute::<Arc<dyn Sibling + 'a>, Arc<dyn Sibling>>(cache) };
        let seat = Arc::new(RwLock::new(Some(cache)));
        self.seats().push(seat.clone());
        Membership(seat)
    }

    /// Once this returns, no other cache is using that one, and none will.
    pub(super) fn leave(&self, Membership(seat): &Membership) {
        self.seats().retain(|other| !Arc::ptr_eq(other, seat));
        seat.write().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// Evicts up to `wanted` bytes from the largest cache that has any idle. Returns whether there
    /// was one.
    pub(super) fn evict(&self, wanted: usize) -> bool {
        self.evict_among(wanted, |cache| {
            Some(cache.bytes_within_reach()).filter(|&bytes| bytes > 0)
        })
    }

    /// The same, among the caches that hold more than `ours` of the default budget.
    pub(super) fn evict_from_pool(&self, wanted: usize, ours: usize) {
        self.evict_among(wanted, |cache| {
            Some(cache.bytes_within_reach()).filter(|&bytes| cache.is_pooled() && bytes > ours)
        });
    }

    /// `size` gives `None` for a cache that is to be spared.
    fn evict_among(&self, wanted: usize, size: impl Fn(&dyn Sibling) -> Option<usize>) -> bool {
        let seats = self.seats().clone();
        let mut sized =
            Vec::from_iter(seats.iter().filter_map(|seat| Some((visit(seat, &size)??, seat))));
        sized.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        sized.iter().any(|(_, seat)| visit(seat, |cache| cache.evict(wanted)) == Some(true))
    }

    /// A page that holds nothing, to register for a buffer that has no address.
    pub(super) fn spare_page(&self) -> Result<Range<usize>> {
        if let Some(page) = self.spare_page.get() {
            return Ok(page.clone());
        }
        let page = memory::leak_page()?;
        Ok(self.spare_page.get_or_init(|| page).clone())
    }
}

/// A cache that is being dropped is passed over.
fn visit<R>(seat: &Arc<Seat>, action: impl FnOnce(&dyn Sibling) -> R) -> Option<R> {
    seat.try_read().ok()?.as_deref().map(action)
}

pub(super) struct Membership(Arc<Seat>);

/// Has the caches that are never dropped report at exit.
pub(super) fn report_at_exit() {
    extern "C" fn report() {
        let ours = Process::existing().filter(|process| process.id == std::process::id());
        let seats = ours.map(|process| process.seats().clone()).unwrap_or_default();
        seats.iter().for_each(|seat| _ = visit(seat, |cache| cache.report()));
    }
    static ONCE: Once = Once::new();
    // SAFETY: The function takes nothing, and may run on any thread.
    ONCE.call_once(|| _ = unsafe { libc::atexit(report) });
}

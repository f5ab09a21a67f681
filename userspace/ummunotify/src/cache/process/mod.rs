//! The caches of this process. They pin against one memlock limit and one cgroup, so they share the
//! default budget and one reaper, and each may evict another's idle entries.

mod eviction;
mod pool;
mod reaping;

use crate::{memory, Result};
pub use eviction::is_an_evictor;
pub(super) use eviction::{expect_evictors, has_barriers, Evictors};
pub(super) use pool::Pool;
use reaping::Reaping;
use std::{
    ops::Range,
    ptr,
    sync::{
        atomic::{AtomicPtr, Ordering},
        Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, RwLock,
    },
    thread,
    time::{Duration, Instant},
};

/// A cache, as the others see it.
pub(super) trait Sibling: Send + Sync {
    /// How many bytes it caches, or 0 if the calling thread may not evict them.
    fn bytes_within_reach(&self) -> usize;
    /// Whether those count against the default budget.
    fn is_pooled(&self) -> bool;
    /// Evicts up to `wanted` bytes. Returns whether there was anything to evict.
    fn evict(&self, wanted: usize) -> bool;
    /// Whether memory that the calling thread could have evicted is on its way back.
    fn is_releasing(&self) -> bool;
    /// Releases the pins of freed memory. Returns whether some must wait for a later call.
    fn reap(&self) -> bool;
    /// The same for a GPU's memory, of which no event tells. Returns whether it has any.
    fn reap_gpu_memory(&self) -> bool;
    /// Evicts the entries whose pages a child would lack.
    fn prepare_for_a_fork(&self);
    /// Prints its counts, if it was asked to.
    fn report(&self);
}

/// A cache's place in the list. Evictors hold the lock, so that the cache's drop waits for them.
type Slot = RwLock<Option<Arc<dyn Sibling>>>;

pub(super) struct Process {
    id: u32,
    slots: Mutex<Vec<Arc<Slot>>>,
    pub(super) pool: Pool,
    reaping: Reaping,
    spare_page: OnceLock<Range<usize>>,
}

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

impl Process {
    fn existing() -> Option<&'static Self> {
        // SAFETY: It is null, or comes from a box that is never freed.
        unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
    }

    fn ours() -> Option<&'static Self> {
        Self::existing().filter(|process| process.id == std::process::id())
    }

    /// A forked child gets a new one, since its parent's locks may be held for ever.
    pub(super) fn current() -> &'static Self {
        loop {
            let (old, id) = (Self::existing(), std::process::id());
            if let Some(process) = old.filter(|old| old.id == id) {
                return process;
            }
            let (slots, reaping, spare_page) = Default::default();
            let new =
                Box::into_raw(Box::new(Self { id, slots, pool: Pool::new(), reaping, spare_page }));
            let old = old.map_or(ptr::null_mut(), |old| ptr::from_ref(old).cast_mut());
            if CURRENT.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: Nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Arc<Slot>>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// If `cache` borrows anything, then it must have no entries once that borrow has ended, or
    /// else the membership must have been ended.
    pub(super) unsafe fn join<'a>(&self, cache: Arc<dyn Sibling + 'a>) -> Membership {
        // SAFETY: Only the release of an entry reaches the backend, and the caller answers for that.
        let cache =
            unsafe { std::mem::transmute::<Arc<dyn Sibling + 'a>, Arc<dyn Sibling>>(cache) };
        let slot = Arc::new(RwLock::new(Some(cache)));
        self.slots().push(slot.clone());
        Membership(slot)
    }

    /// Once this returns, no other cache is using that one, and none will.
    pub(super) fn leave(&self, Membership(slot): &Membership) {
        self.slots().retain(|other| !Arc::ptr_eq(other, slot));
        slot.write().unwrap_or_else(PoisonError::into_inner).take();
        self.reaping.stop_if(|| self.slots().is_empty());
    }

    fn each(&self, mut action: impl FnMut(&dyn Sibling)) {
        let slots = self.slots().clone();
        slots.iter().for_each(|slot| _ = with_cache(slot, &mut action));
    }

    pub(super) fn is_releasing(&self) -> bool {
        let mut is_any = false;
        self.each(|cache| is_any |= cache.is_releasing());
        is_any
    }

    /// Evicts up to `wanted` bytes from the largest cache that has any idle. Returns whether there
    /// was one.
    pub(super) fn evict(&self, wanted: usize) -> bool {
        self.evict_among(wanted, |cache| {
            Some(cache.bytes_within_reach()).filter(|&bytes| bytes > 0)
        })
    }

    /// The same, among the caches that hold more than `ours` of the default budget.
    pub(super) fn evict_from_pool(&self, wanted: usize, ours: usize) -> bool {
        let size = |cache: &dyn Sibling| {
            cache.is_pooled().then(|| cache.bytes_within_reach()).filter(|&bytes| bytes > ours)
        };
        wanted > 0 && self.evict_among(wanted, size)
    }

    /// `size` gives `None` for a cache that is to be spared.
    fn evict_among(&self, wanted: usize, size: impl Fn(&dyn Sibling) -> Option<usize>) -> bool {
        let slots = self.slots().clone();
        let mut sized =
            Vec::from_iter(slots.iter().filter_map(|slot| Some((with_cache(slot, &size)??, slot))));
        sized.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        sized.iter().any(|(_, slot)| with_cache(slot, |cache| cache.evict(wanted)) == Some(true))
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
fn with_cache<R>(slot: &Arc<Slot>, action: impl FnOnce(&dyn Sibling) -> R) -> Option<R> {
    slot.try_read().ok()?.as_deref().map(action)
}

/// Waits until `is_done`, but not for long: whoever we wait for may be waiting for a lock of our caller's.
fn await_a_moment(is_done: impl Fn() -> bool) {
    const PATIENCE: Duration = Duration::from_millis(200);
    let mut began = None;
    for tries in (0u32..).take_while(|_| !is_done()) {
        match tries {
            0..50 => thread::yield_now(),
            _ if began.get_or_insert_with(Instant::now).elapsed() > PATIENCE => return,
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }
}

pub(super) struct Membership(Arc<Slot>);

/// Has the caches that are never dropped report at exit.
pub(super) fn report_at_exit() {
    extern "C" fn report() {
        Process::ours().inspect(|process| process.each(|cache| cache.report()));
    }
    static ONCE: Once = Once::new();
    // SAFETY: The function takes nothing, and may run on any thread.
    ONCE.call_once(|| _ = unsafe { libc::atexit(report) });
}

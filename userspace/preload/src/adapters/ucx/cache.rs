//! One of UCX's registration caches, with a watch around each region's life.

use super::{
    fields::{self, HEAD},
    libucs::*,
};
use crate::{
    adapters::registry::{Record, Registry},
    host::{preserving_thread_state, uncancelled},
    pins::{GenerationCheck, HookLog, Kind, Tracker},
};
use std::{
    ffi::{c_int, c_void},
    mem::transmute,
    ops::Range,
    sync::{
        atomic::{AtomicUsize, Ordering},
        Arc, OnceLock,
    },
};

/// `Cache::rcache` once UCX has destroyed it.
const FREE: Rcache = usize::MAX - HEAD;

pub(super) struct Cache {
    rcache: AtomicUsize,
    /// With none, the cache is made to forget each range of ordinary memory before it is asked for it.
    tracker: Option<&'static Tracker>,
    generation: GenerationCheck,
    pub(super) libucs: Libucs,
    tools: Tools,
    /// The user's operations, and those that take their place if it is watched.
    real_operations: Vec<usize>,
    pub(super) operations: Vec<usize>,
    /// Where its regions have their reference counts, once one has been pinned.
    count_at: Arc<OnceLock<Option<usize>>>,
}

pub(super) static CACHES: Registry<Cache> = Registry::new();

static HOOKS: HookLog = HookLog::new();

impl Record for Cache {
    /// The address is its own, or that of its page table.
    #[inline(always)]
    fn is_at(&self, address: usize) -> bool {
        address.wrapping_sub(self.rcache.load(Ordering::Acquire)) < HEAD
    }
}

/// Has the log hear what the hooks of this copy of libucm see.
fn listen(tools: &Tools) {
    static HEARD: boxcar::Vec<usize> = boxcar::Vec::new();
    let set_event_handler = tools.set_event_handler;
    if HEARD.iter().all(|(_, heard)| *heard != set_event_handler as usize) {
        HEARD.push(set_event_handler as usize);
        let events = EVENT_VM_UNMAPPED | EVENT_FLAG_NO_INSTALL;
        // SAFETY: The handler takes this event, and we are never unloaded.
        unsafe { set_event_handler(events, 0, hear_hook, std::ptr::null_mut()) };
    }
}

impl Cache {
    /// Takes charge of a new cache. `watched` has its name and the user's operations, if it is to be watched.
    /// If that fails, the cache is safe all the same.
    pub(super) fn adopt(
        rcache: Rcache,
        libucs: Libucs,
        tools: Tools,
        watched: Option<(&str, &[usize])>,
    ) -> (&'static Self, ummunotify::Result<()>) {
        let (name, real_operations) = (watched.map(|it| it.0), watched.map_or(&[][..], |it| it.1));
        let take = |spare: &Self| {
            let suits = match (spare.tracker, name) {
                (Some(tracker), Some(name)) => tracker.suits(name),
                (tracker, name) => tracker.is_none() && name.is_none(),
            };
            let (success, failure) = (Ordering::AcqRel, Ordering::Acquire);
            suits
                && (spare.libucs.get as usize, &*spare.real_operations)
                    == (libucs.get as usize, real_operations)
                && spare.rcache.compare_exchange(FREE, rcache, success, failure).is_ok()
        };
        if let Some(spare) = CACHES.iter().find(|spare| take(spare)) {
            return (spare, Ok(()));
        }
        let count_at = Arc::<OnceLock<Option<usize>>>::default();
        let made = name.map(|name| {
            let count_at = count_at.clone();
            // The page table has one reference, until the cache has been told to drop the region.
            let is_in_use = move |region: usize, is_told: bool| {
                // SAFETY: A region's watch ends before the region is freed.
                let words = unsafe { fields::words(region) };
                let count =
                    count_at.get().copied().flatten().map(|at| words[at].load(Ordering::Relaxed));
                count > Some(u32::from(!is_told))
            };
            listen(&tools);
            Tracker::new(
                name,
                Kind {
                    hooks: Some(&HOOKS),
                    is_in_use: Some(Box::new(is_in_use)),
                    watches_device_memory: true,
                },
            )
        });
        let tracker = made.as_ref().and_then(|it| it.as_ref().ok().copied());
        let ours = [mem_reg as MemReg as usize, mem_dereg as MemDereg as usize];
        let new = Self {
            rcache: rcache.into(),
            tracker,
            generation: tracker
                .map_or_else(GenerationCheck::never_current, |tracker| tracker.generation),
            libucs,
            tools,
            operations: ours.iter().chain(real_operations.iter().skip(2)).copied().collect(),
            real_operations: real_operations.into(),
            count_at,
        };
        (CACHES.add(new), made.transpose().map(drop))
    }

    /// The record then serves the next cache of its kind.
    pub(super) fn end(&self) {
        self.tracker.inspect(|tracker| tracker.clear());
        self.rcache.store(FREE, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn is_current(&self) -> bool {
        self.generation.is_current()
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.tracker.is_some_and(|tracker| {
            tracker.is_current() || preserving_thread_state(|| tracker.is_fresh())
        })
    }

    /// Tells UCX of each stale region, and then runs its `get` of `request`.
    ///
    /// UCX may only queue what it is told, and UCP looks at that queue before it looks up. So the
    /// regions stay marked until a `get` has emptied the queue, or another thread could hit one.
    #[cold]
    pub(super) fn refresh(&self, request: Range<usize>, get: impl FnOnce() -> Status) -> Status {
        let forget = |range: &Range<usize>| {
            // SAFETY: UCX only compares the addresses.
            unsafe { (self.tools.vm_munmap)(range.start, range.len()) }
        };
        uncancelled(|| {
            let tell = || {
                let known = self.tracker.and_then(|tracker| Some((tracker, tracker.stale().ok()?)));
                match &known {
                    Some((tracker, stale)) => tracker.cover(stale, forget),
                    // UCX hears of a GPU's memory from its driver.
                    None if ummunotify::is_device_memory(request.start) => {}
                    // If we cannot know, as in a forked child, nothing may be reused.
                    None => forget(&request),
                }
                known
            };
            let (told, status) = (preserving_thread_state(tell), get());
            told.inspect(|(tracker, stale)| preserving_thread_state(|| tracker.retire(stale)));
            status
        })
    }
}

/// # Safety
///
/// Only for UCX to call, as the `mem_reg` of a cache that has our operations.
unsafe extern "C" fn mem_reg(
    context: usize,
    rcache: Rcache,
    arg: usize,
    region: *mut Region,
    flags: usize,
    more: usize,
) -> Status {
    let Some(cache) = CACHES.find(rcache) else { return ERR_UNSUPPORTED };
    // SAFETY: The first operation is the user's `mem_reg`, and we pass on what UCX gave us.
    let pin = || unsafe {
        transmute::<usize, MemReg>(cache.real_operations[0])(
            context, rcache, arg, region, flags, more,
        )
    };
    let Some(tracker) = cache.tracker.filter(|it| !it.is_inherited()) else { return pin() };
    // SAFETY: This is the region's `mem_reg`.
    cache.count_at.get_or_init(|| unsafe { fields::find_the_count(&cache.tools, rcache, region) });
    // SAFETY: UCX has filled in the region's addresses.
    let range = unsafe { (*region).start..(*region).end };
    tracker.around_pin(region.addr(), range, pin, |&status| status == OK)
}

/// # Safety
///
/// Only for UCX to call, as the `mem_dereg` of a cache that has our operations.
unsafe extern "C" fn mem_dereg(context: usize, rcache: Rcache, region: *mut Region, more: usize) {
    let Some(cache) = CACHES.find(rcache) else { return };
    // SAFETY: The second operation is the user's `mem_dereg`, and we pass on what UCX gave us.
    uncancelled(|| unsafe {
        transmute::<usize, MemDereg>(cache.real_operations[1])(context, rcache, region, more)
    });
    cache.tracker.inspect(|tracker| preserving_thread_state(|| tracker.unpinned(region.addr())));
}

/// # Safety
///
/// Only for libucm to call, with an unmap.
unsafe extern "C" fn hear_hook(_kind: c_int, event: *const [usize; 2], _arg: *mut c_void) {
    // SAFETY: libucm lends us the event.
    let [start, len] = unsafe { *event };
    HOOKS.note(start..start.saturating_add(len));
}

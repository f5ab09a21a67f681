//! One of UCX's registration caches, with a watch around each region's life.

use super::libucs::*;
use crate::{
    adapters::registry::{Record, Registry},
    claims::Claim,
    host::{keeping_errno, lock, politely, uncancelled},
    watch::{Gate, Guard, HookLog},
};
use std::{
    ffi::{c_int, c_void},
    mem::transmute,
    ops::Range,
    sync::{
        atomic::{AtomicUsize, Ordering},
        Mutex,
    },
};
use ummunotify_stacks::verdict;

/// In every known release a cache is longer than this, and its page table starts within it.
const HEAD: usize = 256;

/// `Cache::rcache` once UCX has destroyed it.
const FREE: Rcache = usize::MAX - HEAD;

pub(super) struct Cache {
    rcache: AtomicUsize,
    /// With none, the cache is made to forget each range before it is asked for it.
    guard: Option<&'static Guard>,
    gate: Gate,
    pub(super) libucs: Libucs,
    vm_munmap: VmMunmap,
    /// The user's operations, if ours have taken their place.
    real_ops: Vec<usize>,
    /// A claim that it is replaced, until that has been tried.
    unproven: Mutex<Option<&'static Claim>>,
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

/// What UCX should use in place of the user's operations. It keeps the pointer.
pub(super) fn wrap(real_ops: &[usize]) -> *const usize {
    static ALL: boxcar::Vec<Vec<usize>> = boxcar::Vec::new();
    let ours = [mem_reg as MemReg as usize, mem_dereg as MemDereg as usize];
    let ops = [&ours, &real_ops[2..]].concat();
    let known = ALL.iter().map(|(_, known)| known).find(|known| **known == ops);
    known.unwrap_or_else(|| &ALL[ALL.push(ops)]).as_ptr()
}

/// Has the log hear what the hooks of this copy of libucm see.
pub(super) fn listen(release: &Release) {
    static HEARD: boxcar::Vec<usize> = boxcar::Vec::new();
    let set_event_handler = release.set_event_handler;
    if HEARD.iter().all(|(_, heard)| *heard != set_event_handler as usize) {
        HEARD.push(set_event_handler as usize);
        let events = EVENT_VM_UNMAPPED | EVENT_FLAG_NO_INSTALL;
        // SAFETY: The handler takes this event, and we are never unloaded.
        unsafe { set_event_handler(events, 0, hear_hook, std::ptr::null_mut()) };
    }
}

impl Cache {
    /// Takes charge of a new cache. `watched` has its name and the user's operations, if it has ours.
    /// If that fails, the cache is safe all the same.
    pub(super) fn adopt(
        rcache: Rcache,
        libucs: Libucs,
        vm_munmap: VmMunmap,
        watched: Option<(&str, &[usize])>,
    ) -> (&'static Self, ummunotify::Result<()>) {
        let (name, real_ops) = (watched.map(|it| it.0), watched.map_or(&[][..], |it| it.1));
        let take = |spare: &Self| {
            let suits = match (spare.guard, name) {
                (Some(guard), Some(name)) => guard.suits(name),
                (guard, name) => guard.is_none() && name.is_none(),
            };
            let (success, failure) = (Ordering::AcqRel, Ordering::Acquire);
            suits
                && (spare.libucs.get as usize, &*spare.real_ops) == (libucs.get as usize, real_ops)
                && spare.rcache.compare_exchange(FREE, rcache, success, failure).is_ok()
        };
        if let Some(spare) = CACHES.iter().find(|spare| take(spare)) {
            return (spare, Ok(()));
        }
        let made = name.map(|name| Guard::new(name, Some(&HOOKS))).transpose();
        let (guard, real_ops) = (made.as_ref().ok().copied().flatten(), real_ops.into());
        let (rcache, unproven) = (rcache.into(), Mutex::default());
        let gate = guard.map_or_else(Gate::shut, |guard| guard.gate);
        (
            CACHES.add(Self { rcache, guard, gate, libucs, vm_munmap, real_ops, unproven }),
            made.map(drop),
        )
    }

    /// Its first miss will show whether it pins through libibverbs.
    pub(super) fn expect_our_cache_under(&self, claim: &'static Claim) {
        *lock(&self.unproven) = Some(claim);
    }

    /// The record then serves the next cache of its kind.
    pub(super) fn end(&self) {
        self.guard.inspect(|guard| guard.clear());
        self.rcache.store(FREE, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.gate.is_open()
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.guard.is_some_and(|guard| guard.is_open() || politely(|| guard.is_fresh()))
    }

    /// Tells UCX of each stale region, and then runs its `get` of `request`.
    ///
    /// UCX may only queue what it is told, and UCP looks at that queue before it looks up. So the
    /// regions stay marked until a `get` has emptied the queue, or another thread could hit one.
    #[cold]
    pub(super) fn refresh(&self, request: Range<usize>, get: impl FnOnce() -> Status) -> Status {
        // SAFETY: UCX only compares the addresses.
        let forget = |range: &Range<usize>| unsafe { (self.vm_munmap)(range.start, range.len()) };
        uncancelled(|| {
            let known = self.guard.and_then(|guard| Some((guard, guard.stale().ok()?)));
            // If we cannot know, as in a forked child, nothing may be reused.
            let Some((guard, stale)) = known else {
                forget(&request);
                let status = get();
                let claim = lock(&self.unproven).take_if(|_| status == OK);
                claim.filter(|it| !verdict::is_replaced(&it.name)).inspect(|it| it.announce());
                return status;
            };
            guard.cover(&stale, forget);
            let status = get();
            keeping_errno(|| guard.retire(&stale));
            status
        })
    }
}

/// # Safety
///
/// Only for UCX to call, as the `mem_reg` of a cache that has our operations.
unsafe extern "C" fn mem_reg(
    context: *mut c_void,
    rcache: Rcache,
    arg: *mut c_void,
    region: *mut Region,
    flags: u16,
) -> Status {
    let Some(cache) = CACHES.find(rcache) else { return ERR_UNSUPPORTED };
    // SAFETY: The first operation is the user's `mem_reg`, and we pass on what UCX gave us.
    let pin = || unsafe {
        transmute::<usize, MemReg>(cache.real_ops[0])(context, rcache, arg, region, flags)
    };
    let Some(guard) = cache.guard else { return pin() };
    // SAFETY: UCX has filled in the region's addresses.
    let range = unsafe { (*region).start..(*region).end };
    guard.around_pin(region.addr(), range, pin, |&status| status == OK)
}

/// # Safety
///
/// Only for UCX to call, as the `mem_dereg` of a cache that has our operations.
unsafe extern "C" fn mem_dereg(context: *mut c_void, rcache: Rcache, region: *mut Region) {
    let Some(cache) = CACHES.find(rcache) else { return };
    politely(|| {
        // SAFETY: The second operation is the user's `mem_dereg`, and we pass on what UCX gave us.
        unsafe { transmute::<usize, MemDereg>(cache.real_ops[1])(context, rcache, region) };
        cache.guard.inspect(|guard| guard.unpinned(region.addr()));
    });
}

/// # Safety
///
/// Only for libucm to call, with an unmap.
unsafe extern "C" fn hear_hook(_kind: c_int, event: *const [usize; 2], _arg: *mut c_void) {
    // SAFETY: libucm lends us the event.
    let [start, len] = unsafe { *event };
    HOOKS.note(start..start.saturating_add(len));
}

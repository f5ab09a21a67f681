//! One of UCX's registration caches, with a watch around each region's life.

use super::{libucs::*, WATCHES};
use crate::{
    guest::{politely, uncancelled},
    verdict::{self, Counts},
    watches::{Owner, Watches},
};
use std::{
    ffi::{c_int, c_void},
    mem::transmute,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

/// In every known release a cache is longer than this, and its page table starts within it.
const HEAD: usize = 256;

/// `Cache::rcache` while UCX is creating it, and once UCX has destroyed it.
const CREATING: Rcache = usize::MAX - HEAD;
const FREE: Rcache = usize::MAX - 2 * HEAD;

pub(super) struct Cache {
    rcache: AtomicUsize,
    /// The user's operations, and then ours, which UCX keeps a pointer to.
    real_ops: Vec<usize>,
    ops: Vec<usize>,
    vm_munmap: unsafe extern "C" fn(usize, usize),
    watches: &'static Watches,
    counts: &'static Counts,
}

/// An entry is never freed, so that lookups need no lock. It serves the next cache of its kind.
static CACHES: boxcar::Vec<Cache> = boxcar::Vec::new();

/// The copies of libucm whose hooks we listen to.
static HEARD: boxcar::Vec<usize> = boxcar::Vec::new();

impl Cache {
    /// Finds a cache by its own address, or by that of its page table.
    #[inline]
    pub(super) fn at(address: usize) -> Option<&'static Self> {
        let mut all = CACHES.iter().map(|(_, cache)| cache);
        all.find(|cache| address.wrapping_sub(cache.rcache.load(Ordering::Acquire)) < HEAD)
    }

    /// An entry for a cache with these operations, which is about to be created.
    pub(super) fn claim(
        name: String,
        release: &Release,
        real_ops: &[usize],
    ) -> ummunotify::Result<&'static Self> {
        let watches = WATCHES.open()?;
        let counts = verdict::protected(name);
        let spare = CACHES.iter().map(|(_, cache)| cache).find(|cache| {
            let claim = || {
                cache.rcache.compare_exchange(FREE, CREATING, Ordering::AcqRel, Ordering::Acquire)
            };
            std::ptr::eq(cache.counts, counts) && cache.real_ops == real_ops && claim().is_ok()
        });
        if HEARD.iter().all(|(_, heard)| *heard != release.vm_munmap as usize) {
            HEARD.push(release.vm_munmap as usize);
            let events = EVENT_VM_UNMAPPED | EVENT_FLAG_NO_INSTALL;
            // SAFETY: The handler takes this event, and we are never unloaded.
            unsafe { (release.set_event_handler)(events, 0, hear_hook, std::ptr::null_mut()) };
        }
        Ok(spare.unwrap_or_else(|| {
            let ops =
                [&[mem_reg as MemReg as usize, mem_dereg as MemDereg as usize], &real_ops[2..]]
                    .concat();
            let (rcache, real_ops, vm_munmap) =
                (CREATING.into(), real_ops.into(), release.vm_munmap);
            &CACHES[CACHES.push(Self { rcache, real_ops, ops, vm_munmap, watches, counts })]
        }))
    }

    /// What UCX should use in place of the user's operations.
    pub(super) fn ops(&self) -> usize {
        self.ops.as_ptr() as usize
    }

    /// Records the outcome of the creation, or the cache's end.
    pub(super) fn set(&self, rcache: Option<Rcache>) {
        self.rcache.store(rcache.unwrap_or(FREE), Ordering::Release);
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.watches.is_quiet()
    }

    /// Whether a hit could be stale. Another cache's stale regions are no reason to miss.
    pub(super) fn may_be_stale(&self) -> bool {
        !self.is_quiet() && self.watches.may_be_stale(self.id())
    }

    /// Tells UCX of each stale region, and then runs its `get` of `request`.
    ///
    /// UCX may only queue what it is told, and UCP looks at that queue before it looks up. So the
    /// regions stay marked until a `get` has emptied the queue, or another thread could hit one.
    #[cold]
    pub(super) fn refresh(&self, request: Range<usize>, get: impl FnOnce() -> Status) -> Status {
        // SAFETY: UCX only compares the addresses.
        let forget = |range: &Range<usize>| unsafe { (self.vm_munmap)(range.start, range.len()) };
        let stale = politely(|| {
            let stale = self.watches.stale(|watch| watch.owner.cache == self.id());
            // If we can no longer know, as in a forked child, nothing may be reused.
            let stale = stale.inspect_err(|_| forget(&request)).unwrap_or_default();
            stale.iter().for_each(|watch| forget(&watch.range));
            stale
        });
        let status = uncancelled(get);
        politely(|| self.watches.retire(&stale));
        status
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
    let Some(cache) = Cache::at(rcache) else { return ERR_UNSUPPORTED };
    // SAFETY: UCX has filled in the region's addresses.
    let (id, range) = (region as u64, unsafe { (*region).start..(*region).end });
    uncancelled(|| {
        politely(|| {
            cache.watches.add(id, range.clone(), Owner { cache: cache.id(), counts: cache.counts })
        });
        // SAFETY: The first operation is the user's `mem_reg`, and we pass on what UCX gave us.
        let status = unsafe {
            transmute::<usize, MemReg>(cache.real_ops[0])(context, rcache, arg, region, flags)
        };
        politely(|| {
            if status == OK {
                cache.watches.after_pin(range)
            } else {
                cache.watches.remove(id)
            }
        });
        status
    })
}

/// # Safety
///
/// Only for UCX to call, as the `mem_dereg` of a cache that has our operations.
unsafe extern "C" fn mem_dereg(context: *mut c_void, rcache: Rcache, region: *mut Region) {
    let Some(cache) = Cache::at(rcache) else { return };
    politely(|| {
        // SAFETY: The second operation is the user's `mem_dereg`, and we pass on what UCX gave us.
        unsafe { transmute::<usize, MemDereg>(cache.real_ops[1])(context, rcache, region) };
        cache.watches.remove(region as u64);
    });
}

/// # Safety
///
/// Only for libucm to call, with an unmap.
unsafe extern "C" fn hear_hook(_kind: c_int, event: *const [usize; 2], _arg: *mut c_void) {
    // SAFETY: libucm lends us the event.
    let [start, len] = unsafe { *event };
    if let Some(watches) = WATCHES.get() {
        watches.note_hook(start..start.saturating_add(len));
    }
}

//! One `grdma` cache, with a watch around each registration's life.

use super::{ffi::*, WATCHES};
use crate::{
    guest::{politely, uncancelled},
    verdict::Counts,
    watches::{Owner, Watches},
};
use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        atomic::{AtomicBool, AtomicPtr, Ordering},
        OnceLock, PoisonError, RwLock,
    },
};

/// What all of its caches share.
struct Grdma {
    real: Methods,
    /// `opal_uses_threads`
    has_threads: &'static AtomicBool,
}

static GRDMA: OnceLock<Grdma> = OnceLock::new();

/// With threads, lookups and puts hold this shared, and we hold it alone to invalidate. grdma's
/// invalidation races with both, and would miss a registration that is pinned and not yet indexed.
static TURNS: RwLock<()> = RwLock::new(());

static CACHES: boxcar::Vec<&'static Cache> = boxcar::Vec::new();

pub(super) struct Cache {
    real: Resources,
    /// Null until it has been created, and once it has been finalized.
    module: AtomicPtr<Module>,
    watches: &'static Watches,
    counts: &'static Counts,
}

// SAFETY: The pointers in `real` are only handed back to Open MPI, on the threads that it chooses.
unsafe impl Sync for Cache {}

impl Cache {
    /// Whether these are resources that we have made.
    pub(super) fn has_wrapped(resources: &Resources) -> bool {
        resources.register_mem as usize == register_mem as RegisterMem as usize
    }

    /// Returns the cache, and the resources to create its module with.
    pub(super) fn new(
        real: Resources,
        watches: &'static Watches,
        counts: &'static Counts,
    ) -> (&'static Self, Resources) {
        let cache =
            &*Box::leak(Box::new(Self { real, module: AtomicPtr::default(), watches, counts }));
        CACHES.push(cache);
        let data = ptr::from_ref(cache).cast_mut().cast();
        (cache, Resources { data, register_mem, deregister_mem, ..real })
    }

    /// Takes over the methods of the module that was created for it.
    pub(super) fn attach(
        &self,
        module: &mut Module,
        has_threads: &'static AtomicBool,
    ) -> Result<(), String> {
        let grdma = GRDMA.get_or_init(|| Grdma { real: module.methods, has_threads });
        if grdma.real != module.methods {
            return Err("it belongs to a second copy of Open MPI in this process".into());
        }
        module.methods = Methods { get, put, invalidate, finalize, ..grdma.real };
        self.module.store(module, Ordering::Release);
        Ok(())
    }

    fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

/// # Safety
///
/// Only for grdma to call, with the resources from [`Cache::new`].
unsafe extern "C" fn register_mem(
    data: *mut c_void,
    start: usize,
    len: usize,
    registration: Registration,
) -> c_int {
    // SAFETY: The data of our resources is a cache, which is never freed.
    let cache = unsafe { &*data.cast::<Cache>() };
    let (id, range) = (registration as u64, start..start.saturating_add(len));
    let owner = Owner { cache: cache.id(), counts: cache.counts };
    uncancelled(|| {
        politely(|| cache.watches.add(id, range.clone(), owner));
        // SAFETY: We pass on what grdma gave us, with the user's own data.
        let status =
            unsafe { (cache.real.register_mem)(cache.real.data, start, len, registration) };
        politely(|| {
            if status == SUCCESS {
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
/// Only for grdma to call, with the resources from [`Cache::new`].
unsafe extern "C" fn deregister_mem(data: *mut c_void, registration: Registration) -> c_int {
    // SAFETY: The data of our resources is a cache, which is never freed.
    let cache = unsafe { &*data.cast::<Cache>() };
    politely(|| cache.watches.remove(registration as u64));
    // SAFETY: We pass on what grdma gave us, with the user's own data.
    unsafe { (cache.real.deregister_mem)(cache.real.data, registration) }
}

/// Runs `work` while no invalidation of ours can. A forked child has none, and may find the lock held.
fn beside_other_threads<R>(grdma: &Grdma, work: impl FnOnce() -> R) -> R {
    let is_parent = || WATCHES.get().is_some_and(|watches| watches.monitor.check_process().is_ok());
    let needs_turn = grdma.has_threads.load(Ordering::Relaxed) && is_parent();
    let _turn = needs_turn.then(|| TURNS.read().unwrap_or_else(PoisonError::into_inner));
    work()
}

/// Invalidates the stale registrations of every cache. It fails if we can no longer know them.
fn refresh(grdma: &Grdma, watches: &Watches) -> ummunotify::Result<()> {
    watches.monitor.check_process()?;
    let _alone = TURNS.write().unwrap_or_else(PoisonError::into_inner);
    let stale = watches.stale(|_| true)?;
    for watch in &stale {
        // SAFETY: The owner of each of our watches is a cache, which is never freed.
        let cache = unsafe { &*(watch.owner.cache as *const Cache) };
        let module = cache.module.load(Ordering::Acquire);
        if !module.is_null() {
            // grdma refuses to invalidate a registration in use if the range starts at its base,
            // and Open MPI's release hook then ends the job. From one byte further it marks it,
            // and lets it go after its last use.
            // SAFETY: `finalize` cannot run while we hold the lock, so the module is alive.
            unsafe { (grdma.real.invalidate)(module, watch.range.start + 1, 1) };
        }
    }
    watches.retire(&stale);
    Ok(())
}

/// # Safety
///
/// Only for Open MPI to call, as a method of a module that we have attached to.
unsafe extern "C" fn get(
    module: *mut Module,
    start: usize,
    len: usize,
    flags: u32,
    access: i32,
    out: *mut Registration,
) -> c_int {
    match (GRDMA.get(), WATCHES.get()) {
        (Some(grdma), Some(watches))
            if watches.is_quiet() && !grdma.has_threads.load(Ordering::Relaxed) =>
        {
            // SAFETY: We pass on what our caller gave us.
            unsafe { (grdma.real.get)(module, start, len, flags, access, out) }
        }
        // SAFETY: As above.
        _ => unsafe { get_carefully(module, start, len, flags, access, out) },
    }
}

/// # Safety
///
/// As for [`get`].
#[inline(never)]
unsafe extern "C" fn get_carefully(
    module: *mut Module,
    start: usize,
    len: usize,
    flags: u32,
    access: i32,
    out: *mut Registration,
) -> c_int {
    let (Some(grdma), Some(watches)) = (GRDMA.get(), WATCHES.get()) else { return ERROR };
    let is_sure = watches.is_quiet() || politely(|| refresh(grdma, watches)).is_ok();
    let flags = if is_sure { flags } else { flags | FLAG_CACHE_BYPASS };
    // SAFETY: We pass on what our caller gave us.
    beside_other_threads(grdma, || unsafe {
        (grdma.real.get)(module, start, len, flags, access, out)
    })
}

/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn put(module: *mut Module, registration: Registration) -> c_int {
    let Some(grdma) = GRDMA.get() else { return ERROR };
    // SAFETY: We pass on what our caller gave us.
    beside_other_threads(grdma, || unsafe { (grdma.real.put)(module, registration) })
}

/// Open MPI's own hooks call this, from inside `munmap` and `free`.
///
/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn invalidate(module: *mut Module, start: usize, len: usize) -> c_int {
    let (Some(grdma), Some(watches)) = (GRDMA.get(), WATCHES.get()) else { return ERROR };
    watches.note_hook(start..start.saturating_add(len));
    // SAFETY: We pass on what our caller gave us.
    unsafe { (grdma.real.invalidate)(module, start, len) }
}

/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn finalize(module: *mut Module) {
    let Some(grdma) = GRDMA.get() else { return };
    let cache = CACHES.iter().find(|(_, cache)| cache.module.load(Ordering::Acquire) == module);
    beside_other_threads(grdma, || {
        if let Some((_, cache)) = cache {
            cache.module.store(ptr::null_mut(), Ordering::Release);
            // grdma does not deregister what is still in use.
            politely(|| cache.watches.retire(&cache.watches.all(cache.id())));
        }
        // SAFETY: We pass on what our caller gave us.
        unsafe { (grdma.real.finalize)(module) }
    });
}

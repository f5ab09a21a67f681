//! One `grdma` cache, with a watch around each registration's life.

use super::ffi::*;
use crate::{
    adapters::registry::{Record, Registry},
    host::politely,
    watch::{Gate, Guard, HookLog},
};
use std::{
    ffi::{c_int, c_void},
    process, ptr,
    sync::{
        atomic::{AtomicBool, AtomicPtr, Ordering},
        PoisonError, RwLock,
    },
};

/// Set before any module has our methods. A process has only one copy of Open MPI that we watch.
static OPAL: AtomicPtr<Opal> = AtomicPtr::new(ptr::null_mut());

struct Opal {
    /// grdma's own.
    methods: Methods,
    /// `opal_uses_threads`
    has_threads: &'static AtomicBool,
}

/// # Safety
///
/// Only for the methods of a module that we have taken over.
#[inline(always)]
unsafe fn opal() -> &'static Opal {
    // SAFETY: It was set before that, from a box that is never freed.
    unsafe { &*OPAL.load(Ordering::Acquire) }
}

/// With threads, lookups and puts hold this shared, and we hold it alone to invalidate. grdma's
/// invalidation races with both, and would miss a registration that is pinned and not yet indexed.
/// Caches of one name share their index, so they share this too.
static TURNS: RwLock<()> = RwLock::new(());

static CACHES: Registry<Cache> = Registry::new();

static HOOKS: HookLog = HookLog::new();

pub(super) struct Cache {
    /// Null until it has been created, and once it has been finalized.
    module: AtomicPtr<Module>,
    guard: &'static Guard,
    gate: Gate,
    resources: Resources,
}

// SAFETY: The pointers in `resources` are only handed back to Open MPI, on the threads it chooses.
unsafe impl Sync for Cache {}
// SAFETY: As above.
unsafe impl Send for Cache {}

impl Record for Cache {
    #[inline(always)]
    fn is_at(&self, address: usize) -> bool {
        self.module.load(Ordering::Acquire).addr() == address
    }
}

impl Cache {
    /// Whether these are resources that we have made.
    pub(super) fn has_wrapped(resources: &Resources) -> bool {
        resources.register_mem as usize == register_mem as RegisterMem as usize
    }

    /// Has `create` make a module from resources of ours, and takes over its methods. A failure
    /// comes with the module, which is then not watched.
    pub(super) fn create(
        name: &str,
        resources: Resources,
        has_threads: &'static AtomicBool,
        create: impl FnOnce(Resources) -> *mut Module,
    ) -> Result<*mut Module, (*mut Module, String)> {
        let guard = match politely(|| Guard::new(name, Some(&HOOKS))) {
            Ok(guard) => guard,
            Err(error) => return Err((create(resources), error.to_string())),
        };
        let cache =
            CACHES.add(Self { module: AtomicPtr::default(), guard, gate: guard.gate, resources });
        let data = ptr::from_ref(cache).cast_mut().cast();
        let module = create(Resources { data, register_mem, deregister_mem, ..resources });
        // SAFETY: It is null, or a new module that nothing else uses yet.
        if let Some(new) = unsafe { module.as_mut() } {
            OPAL.store(
                Box::leak(Box::new(Opal { methods: new.methods, has_threads })),
                Ordering::Release,
            );
            new.methods = Methods { get, put, invalidate, finalize, ..new.methods };
            cache.module.store(module, Ordering::Release);
        }
        Ok(module)
    }

    /// Runs `work` while no invalidation of ours can. A forked child has none, and may find the
    /// lock held.
    fn beside_other_threads<R>(&self, opal: &Opal, work: impl FnOnce() -> R) -> R {
        let needs_turn = opal.has_threads.load(Ordering::Relaxed) && !self.guard.is_inherited();
        let _turn = needs_turn.then(|| TURNS.read().unwrap_or_else(PoisonError::into_inner));
        work()
    }

    /// Invalidates the stale registrations. It fails if we can no longer know them.
    fn refresh(&self, module: *mut Module, real: &Methods) -> bool {
        if self.guard.is_fresh() {
            return true;
        } else if self.guard.is_inherited() {
            return false;
        }
        let _alone = TURNS.write().unwrap_or_else(PoisonError::into_inner);
        let Ok(stale) = self.guard.stale() else { return false };
        self.guard.cover(&stale, |range| {
            // grdma refuses to invalidate a registration in use if the range starts at its base,
            // and Open MPI's release hook then ends the job. From an odd address it marks it, and
            // lets it go after its last use. It takes the end for inclusive.
            // SAFETY: Our caller is using the module, so it is alive.
            unsafe {
                (real.invalidate)(module, range.start | 1, range.len().saturating_sub(2).max(1))
            };
        });
        self.guard.retire(&stale);
        true
    }
}

/// Open MPI calls our methods only for modules that we have taken over.
fn of(module: *mut Module) -> &'static Cache {
    CACHES.find(module.addr()).unwrap_or_else(|| process::abort())
}

/// # Safety
///
/// Only for grdma to call, with the resources from [`Cache::create`].
unsafe extern "C" fn register_mem(
    data: *mut c_void,
    start: usize,
    len: usize,
    registration: Registration,
) -> c_int {
    // SAFETY: The data of our resources is a cache, which is never freed.
    let Cache { guard, resources, .. } = unsafe { &*data.cast::<Cache>() };
    // SAFETY: We pass on what grdma gave us, with the user's own data.
    let pin = || unsafe { (resources.register_mem)(resources.data, start, len, registration) };
    let range = start..start.saturating_add(len);
    guard.around_pin(registration.addr(), range, pin, |status| status == SUCCESS)
}

/// # Safety
///
/// Only for grdma to call, with the resources from [`Cache::create`].
unsafe extern "C" fn deregister_mem(data: *mut c_void, registration: Registration) -> c_int {
    // SAFETY: The data of our resources is a cache, which is never freed.
    let Cache { guard, resources, .. } = unsafe { &*data.cast::<Cache>() };
    politely(|| guard.unpinned(registration.addr()));
    // SAFETY: We pass on what grdma gave us, with the user's own data.
    unsafe { (resources.deregister_mem)(resources.data, registration) }
}

/// # Safety
///
/// Only for Open MPI to call, as a method of a module that we have taken over.
unsafe extern "C" fn get(
    module: *mut Module,
    start: usize,
    len: usize,
    flags: u32,
    access: i32,
    out: *mut Registration,
) -> c_int {
    // SAFETY: This is such a method.
    let opal = unsafe { opal() };
    let next = match CACHES.recent(module.addr()) {
        Some(cache) if cache.gate.is_open() => match opal.has_threads.load(Ordering::Relaxed) {
            true => get_in_turn,
            false => opal.methods.get,
        },
        _ => get_carefully,
    };
    // SAFETY: We pass on what our caller gave us.
    unsafe { next(module, start, len, flags, access, out) }
}

/// # Safety
///
/// As for [`get`], once that has found the gate open.
#[inline(never)]
unsafe extern "C" fn get_in_turn(
    module: *mut Module,
    start: usize,
    len: usize,
    flags: u32,
    access: i32,
    out: *mut Registration,
) -> c_int {
    let turn = TURNS.try_read();
    // SAFETY: This is part of such a method.
    let next = if turn.is_ok() { unsafe { opal() }.methods.get } else { get_carefully };
    // SAFETY: We pass on what our caller gave us.
    unsafe { next(module, start, len, flags, access, out) }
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
    // SAFETY: This is part of such a method.
    let (cache, opal) = (of(module), unsafe { opal() });
    let is_sure = cache.gate.is_open() || politely(|| cache.refresh(module, &opal.methods));
    let (flags, get) = (if is_sure { flags } else { flags | FLAG_CACHE_BYPASS }, opal.methods.get);
    // SAFETY: We pass on what our caller gave us.
    cache.beside_other_threads(opal, || unsafe { get(module, start, len, flags, access, out) })
}

/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn put(module: *mut Module, registration: Registration) -> c_int {
    // SAFETY: This is such a method.
    let opal = unsafe { opal() };
    let next =
        if opal.has_threads.load(Ordering::Relaxed) { put_in_turn } else { opal.methods.put };
    // SAFETY: We pass on what our caller gave us.
    unsafe { next(module, registration) }
}

/// # Safety
///
/// As for [`get`].
#[inline(never)]
unsafe extern "C" fn put_in_turn(module: *mut Module, registration: Registration) -> c_int {
    // SAFETY: This is part of such a method.
    let opal = unsafe { opal() };
    // SAFETY: We pass on what our caller gave us.
    let put = || unsafe { (opal.methods.put)(module, registration) };
    match TURNS.try_read() {
        Ok(_turn) => put(),
        Err(_) => of(module).beside_other_threads(opal, put),
    }
}

/// Open MPI's own hooks call this, from inside `munmap` and `free`.
///
/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn invalidate(module: *mut Module, start: usize, len: usize) -> c_int {
    HOOKS.note(start..start.saturating_add(len));
    // SAFETY: This is such a method, and we pass on what our caller gave us.
    unsafe { (opal().methods.invalidate)(module, start, len) }
}

/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn finalize(module: *mut Module) {
    // SAFETY: This is such a method.
    let (cache, opal) = (of(module), unsafe { opal() });
    cache.beside_other_threads(opal, || {
        cache.module.store(ptr::null_mut(), Ordering::Release);
        // grdma does not deregister what is still in use.
        politely(|| cache.guard.clear());
        // SAFETY: We pass on what our caller gave us.
        unsafe { (opal.methods.finalize)(module) }
    });
}

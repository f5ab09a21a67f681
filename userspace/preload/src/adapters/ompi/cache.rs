//! One `grdma` cache, with a watch around each registration's life.

use super::{
    ffi::*,
    lock::ReadWriteLock,
    shortcuts::{self, Traverse},
};
use crate::{
    adapters::registry::{Record, Registry},
    host::{preserving_thread_state, Caller},
    pins::{GenerationCheck, HookLog, Kind, Tracker},
};
use once_cell::race::OnceBox;
use std::{
    ffi::{c_int, c_void},
    ops::Range,
    process, ptr,
    sync::{
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering},
        OnceLock,
    },
};

/// Set before any module has our methods. A process has only one copy of Open MPI that we watch.
static OPAL: OnceBox<Opal> = OnceBox::new();

struct Opal {
    /// grdma's own.
    methods: Methods,
    library: Library,
}

/// What watching its caches needs of a copy of libopen-pal.
#[derive(Clone)]
pub(super) struct Library {
    pub(super) span: Range<usize>,
    pub(super) traverse: Traverse,
    /// `opal_uses_threads`
    pub(super) has_threads: &'static AtomicBool,
}

/// # Safety
///
/// Only for the methods of a module that we have taken over.
#[inline(always)]
unsafe fn opal() -> &'static Opal {
    // SAFETY: It was set before that.
    unsafe { OPAL.get().unwrap_unchecked() }
}

/// If the copy of Open MPI that we watch is calling: its walk of a tree, and whether it has threads.
#[inline(always)]
pub(super) fn watched_copy(caller: Caller) -> Option<(Traverse, bool)> {
    let Library { span, traverse, has_threads } = &OPAL.get()?.library;
    span.contains(&caller).then(|| (*traverse, has_threads.load(Ordering::Relaxed)))
}

/// Whether that is the address of a registration whose end we will hear of.
pub(super) fn has_pinned(registration: usize) -> bool {
    CACHES.iter().any(|cache| cache.tracker.knows(registration))
}

/// With threads, lookups and puts hold this shared, and we hold it alone to invalidate. grdma's
/// invalidation races with both, and would miss a registration that is pinned and not yet indexed.
/// Caches of one name share their index, so they share this too.
static LOCK: ReadWriteLock = ReadWriteLock::new();

static CACHES: Registry<Cache> = Registry::new();

static HOOKS: HookLog = HookLog::new();

/// How far into a registration its [`Bounds`] are, or 0 until one has been pinned.
static BOUNDS_AT: AtomicUsize = AtomicUsize::new(0);

fn is_in_use(registration: usize, _is_told: bool) -> bool {
    let offset = BOUNDS_AT.load(Ordering::Relaxed);
    // SAFETY: A registration's watch ends before the registration is freed.
    let bounds = || unsafe { &*((registration + offset) as *const Bounds) };
    offset != 0 && bounds().references.load(Ordering::Relaxed) > 0
}

pub(super) struct Cache {
    /// Null once it has been finalized.
    module: AtomicPtr<Module>,
    tracker: &'static Tracker,
    generation: GenerationCheck,
}

/// The data of our resources.
struct Wrapped {
    /// Those of the cache's user.
    resources: Resources,
    /// It stays empty if the cache cannot be watched.
    tracker: OnceLock<&'static Tracker>,
}

// SAFETY: We only hand its pointers back to the cache's user, on the threads that grdma would have.
unsafe impl Send for Wrapped {}
// SAFETY: As above.
unsafe impl Sync for Wrapped {}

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
        library: Library,
        create: impl FnOnce(Resources) -> *mut Module,
    ) -> Result<*mut Module, (*mut Module, String)> {
        // Each outlives Open MPI's pointer to it, which LeakSanitizer would report.
        static ALL: boxcar::Vec<Wrapped> = boxcar::Vec::new();
        let wrapped = &ALL[ALL.push(Wrapped { resources, tracker: OnceLock::new() })];
        let data = ptr::from_ref(wrapped).cast_mut().cast();
        let module = create(Resources { data, register_mem, deregister_mem, ..resources });
        // SAFETY: It is null, or a new module that nothing else uses yet.
        let Some(new) = (unsafe { module.as_mut() }) else { return Ok(module) };
        let kind = Kind {
            hooks: Some(&HOOKS),
            is_in_use: Some(Box::new(is_in_use)),
            watches_device_memory: true,
        };
        let tracker = preserving_thread_state(|| Tracker::new(name, kind))
            .map_err(|error| (module, error.to_string()))?;
        wrapped.tracker.get_or_init(|| tracker);
        OPAL.get_or_init(|| Box::new(Opal { methods: new.methods, library }));
        shortcuts::prepare();
        new.methods = Methods { get, put, invalidate, finalize, ..new.methods };
        CACHES.add(Self { module: module.into(), tracker, generation: tracker.generation });
        Ok(module)
    }

    /// Runs `work` while no invalidation of ours can. A forked child has none, and may find the
    /// lock held.
    fn beside_other_threads<R>(&self, opal: &Opal, work: impl FnOnce() -> R) -> R {
        let needs_the_lock =
            opal.library.has_threads.load(Ordering::Relaxed) && !self.tracker.is_inherited();
        let _shared = needs_the_lock.then(|| LOCK.share());
        work()
    }

    /// Invalidates the stale registrations. It fails if we can no longer know them.
    fn refresh(&self, module: *mut Module, real: &Methods) -> bool {
        if self.tracker.is_fresh() {
            return true;
        } else if self.tracker.is_inherited() {
            return false;
        }
        LOCK.alone(|| {
            let Ok(stale) = self.tracker.stale() else { return false };
            // SAFETY: Our caller is using the module, so it is alive.
            self.tracker.cover(&stale, |range| _ = unsafe { drop_range(real, module, range) });
            self.tracker.retire(&stale);
            true
        })
    }
}

/// Has grdma drop the registrations that overlap `range`.
///
/// It takes both ends for inclusive, and so would drop the two neighbours too. And it refuses a
/// registration in use if the range starts at its base. From an odd address it marks that one, and
/// lets it go after its last use.
///
/// # Safety
///
/// The module must be alive.
unsafe fn drop_range(real: &Methods, module: *mut Module, range: &Range<usize>) -> c_int {
    let first = range.start | 1;
    // SAFETY: Our caller promises that, and grdma only compares the addresses.
    unsafe { (real.invalidate)(module, first, range.end.saturating_sub(first).max(2) - 1) }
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
    // SAFETY: That is the data of our resources.
    let Wrapped { resources, tracker } = unsafe { &*data.cast() };
    // SAFETY: We pass on what grdma gave us, with the user's own data.
    let pin = || unsafe { (resources.register_mem)(resources.data, start, len, registration) };
    let Some(tracker) = tracker.get() else { return pin() };
    let range = start..start.saturating_add(len);
    if BOUNDS_AT.load(Ordering::Relaxed) == 0 {
        let mut offsets = (0..=resources.registration_size.saturating_sub(size_of::<Bounds>()))
            .step_by(size_of::<usize>());
        // SAFETY: It is within the registration, which nobody else has yet.
        let bounds = |offset: &usize| unsafe { &*registration.byte_add(*offset).cast::<Bounds>() };
        let found =
            offsets.find(|it| (bounds(it).first, bounds(it).last) == (start, range.end - 1));
        BOUNDS_AT.store(found.unwrap_or(0), Ordering::Relaxed);
    }
    tracker.around_pin(registration.addr(), range, pin, |&status| status == SUCCESS)
}

/// # Safety
///
/// Only for grdma to call, with the resources from [`Cache::create`].
unsafe extern "C" fn deregister_mem(data: *mut c_void, registration: Registration) -> c_int {
    // SAFETY: That is the data of our resources.
    let Wrapped { resources, tracker } = unsafe { &*data.cast() };
    if let Some(tracker) = tracker.get() {
        shortcuts::forget(registration.addr());
        preserving_thread_state(|| tracker.unpinned(registration.addr()));
    }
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
        Some(cache) if cache.generation.is_current() => {
            match opal.library.has_threads.load(Ordering::Relaxed) {
                true => get_under_the_lock,
                false => opal.methods.get,
            }
        }
        _ => get_carefully,
    };
    // SAFETY: We pass on what our caller gave us.
    unsafe { next(module, start, len, flags, access, out) }
}

/// # Safety
///
/// As for [`get`], once that has found the generation current.
#[inline(never)]
unsafe extern "C" fn get_under_the_lock(
    module: *mut Module,
    start: usize,
    len: usize,
    flags: u32,
    access: i32,
    out: *mut Registration,
) -> c_int {
    let shared = LOCK.try_share();
    // SAFETY: This is part of such a method.
    let next = if shared.is_some() { unsafe { opal() }.methods.get } else { get_carefully };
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
    let is_sure = cache.generation.is_current()
        || preserving_thread_state(|| cache.refresh(module, &opal.methods));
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
    let next = if opal.library.has_threads.load(Ordering::Relaxed) {
        put_under_the_lock
    } else {
        opal.methods.put
    };
    // SAFETY: We pass on what our caller gave us.
    unsafe { next(module, registration) }
}

/// # Safety
///
/// As for [`get`].
#[inline(never)]
unsafe extern "C" fn put_under_the_lock(module: *mut Module, registration: Registration) -> c_int {
    // SAFETY: This is part of such a method.
    let opal = unsafe { opal() };
    // SAFETY: We pass on what our caller gave us.
    let put = || unsafe { (opal.methods.put)(module, registration) };
    match LOCK.try_share() {
        Some(_shared) => put(),
        None => of(module).beside_other_threads(opal, put),
    }
}

/// Open MPI's own hooks call this, from inside `munmap` and `free`.
///
/// # Safety
///
/// As for [`get`].
unsafe extern "C" fn invalidate(module: *mut Module, start: usize, len: usize) -> c_int {
    let range = start..start.saturating_add(len);
    HOOKS.note(range.clone());
    // SAFETY: This is such a method.
    unsafe { drop_range(&opal().methods, module, &range) }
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
        preserving_thread_state(|| cache.tracker.clear());
        shortcuts::forget_all();
        // SAFETY: We pass on what our caller gave us.
        unsafe { (opal.methods.finalize)(module) }
    });
}

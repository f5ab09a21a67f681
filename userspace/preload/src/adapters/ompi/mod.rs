//! Watches Open MPI's own registration cache, `rcache/grdma`. Its own hooks stay on.
//!
//! We wrap each cache as it is created. A component in a library of its own does that through
//! `mca_rcache_base_module_create`. One that is built into libopen-pal makes the same call, but
//! `-Bsymbolic-functions` would hide it, so we also take over grdma's constructor.
//!
//! Its first creation overwrites libc's `mmap`, `madvise` and others, which can crash another thread
//! that is inside one of them. So we tell the verdict, which may start threads, only afterwards.

mod cache;
mod ffi;
mod lock;
mod shortcuts;

use crate::{
    host::{is_active, preserving_thread_state, uncancelled, Caller, Object, Scope, Symbol},
    instances::{Instance, Mode},
    switches::{self, Question, Value},
};
use cache::{Cache, Library};
use ffi::*;
use std::{
    ffi::{c_char, c_void, CStr},
    ptr,
    sync::{
        atomic::{AtomicBool, AtomicI32, Ordering::Relaxed},
        OnceLock,
    },
};
use ummunotify_report::verdict;
use ummunotify_stacks::OPEN_MPI;

/// grdma's own constructor, once we have replaced it.
static REAL_INIT: OnceLock<Init> = OnceLock::new();

/// A copy of libopen-pal.
struct Opal {
    object: Object,
    name: String,
    /// What watching its caches needs, or why we cannot.
    library: Result<Library, String>,
}

impl Opal {
    fn new(object: Object) -> Self {
        // SAFETY: It is an array that holds a string.
        let text = |symbol: Symbol| unsafe { CStr::from_ptr(symbol.cast()) }.to_string_lossy();
        let version = object.symbol(c"opal_version_string").map(text);
        let version = version.unwrap_or("of an unknown version".into());
        let library = OPEN_MPI.obstacle(&version).map_or(Ok(()), Err).and_then(|()| {
            take_over_the_constructor(&object)?;
            let flag = object.symbol(c"opal_uses_threads").ok_or("it lacks opal_uses_threads")?;
            let walk = object.symbol(shortcuts::TRAVERSE).ok_or("it lacks an interval tree")?;
            // SAFETY: They are a `bool` and that function, in a library that we keep loaded.
            let (has_threads, traverse) = unsafe { (flag.cast(), walk.cast()) };
            Ok(Library { span: object.span.clone(), traverse, has_threads })
        });
        Self { name: format!("Open MPI {version} rcache"), object, library }
    }

    fn decide(&self, declined_by: Option<&str>) -> Mode {
        let mode = Mode::decide(declined_by, self.library.as_ref().err().map(String::as_str));
        let mut instance = Instance::new(&OPEN_MPI, &self.object, &self.name, mode.clone());
        instance.has_a_cache = mode.is_on();
        instance.add();
        mode
    }

    /// `opal_leave_pinned` and `opal_leave_pinned_pipeline`, either of which turns the cache on.
    fn settings(&self) -> Option<(&'static AtomicI32, &'static AtomicBool)> {
        let find = |name| self.object.symbol(name);
        // SAFETY: They are an `int` and a `bool` in every release, in a library that we keep loaded.
        unsafe {
            Some((find(c"opal_leave_pinned")?.cast(), find(c"opal_leave_pinned_pipeline")?.cast()))
        }
    }

    /// Decides again, now that Open MPI has read its files too, some of which win over any variable.
    fn decide_mode(&self) -> Mode {
        let settings = self.settings();
        let is_off =
            settings.is_some_and(|(on, piped)| on.load(Relaxed) == 0 && !piped.load(Relaxed));
        let mode = match Instance::of(&OPEN_MPI, &self.object).map(|instance| &instance.mode) {
            Some(mode) if !mode.is_on() && is_off => return mode.clone(),
            _ => self.decide(is_off.then_some("mpi_leave_pinned")),
        };
        if let Some((on, piped)) = settings.filter(|_| !mode.is_on()) {
            on.store(0, Relaxed);
            piped.store(false, Relaxed);
        }
        mode
    }

    /// Calls `create`, with our resources in place of the user's if the cache is to be watched.
    ///
    /// # Safety
    ///
    /// `resources` must be valid for a grdma cache, and `create` must return its module or null.
    unsafe fn create(
        &self,
        resources: *mut Resources,
        create: impl FnOnce(*mut Resources) -> *mut Module,
    ) -> *mut Module {
        let mode = preserving_thread_state(|| self.decide_mode());
        let (Mode::Watched, Ok(library)) = (&mode, &self.library) else {
            let module = create(resources);
            if mode.is_on() {
                preserving_thread_state(|| mode.announce(&self.name));
            }
            if matches!(mode, Mode::OnlyForDevices(_)) {
                // SAFETY: It is null, or a new module of a release whose layout we know.
                unsafe { module.as_mut() }.into_iter().for_each(keep_only_for_devices);
            }
            return module;
        };
        // SAFETY: The release is one whose layout we know.
        let real = unsafe { *resources };
        if Cache::has_wrapped(&real) {
            return create(resources);
        }
        let watched =
            Cache::create(&self.name, real, library.clone(), |mut ours| create(&mut ours));
        watched.unwrap_or_else(|(module, reason)| {
            preserving_thread_state(|| verdict::unknown(&self.name, &reason));
            module
        })
    }
}

/// Has ordinary memory bypass the cache, which checks a GPU's memory by itself.
fn keep_only_for_devices(module: &mut Module) {
    static REAL: OnceLock<Get> = OnceLock::new();
    unsafe extern "C" fn get(
        module: *mut Module,
        start: usize,
        len: usize,
        flags: u32,
        access: i32,
        out: *mut Registration,
    ) -> i32 {
        let flags =
            if flags & FLAG_ACCELERATOR_MEMORY == 0 { flags | FLAG_CACHE_BYPASS } else { flags };
        // SAFETY: We pass on what our caller gave us.
        REAL.get().map_or(ERROR, |real| unsafe { real(module, start, len, flags, access, out) })
    }
    REAL.get_or_init(|| module.methods.get);
    module.methods.get = get;
}

pub(super) fn answer(question: &Question) -> Value {
    question.answer(&Opal::new(question.asker.clone()).decide(switches::declined_by(&OPEN_MPI)))
}

fn take_over_the_constructor(opal: &Object) -> Result<(), String> {
    static FIRST: OnceLock<usize> = OnceLock::new();
    if *FIRST.get_or_init(|| opal.span.start) != opal.span.start {
        return Err("it is a second copy of Open MPI in this process".into());
    }
    let Some(component) = opal.symbol(c"mca_rcache_grdma_component") else { return Ok(()) };
    // SAFETY: That is its layout in this release. We are called as Open MPI starts, on one thread.
    let component = unsafe { &mut *component.cast::<*mut Component>() };
    let real = component.init.filter(|_| component.name.starts_with(b"grdma\0"));
    if REAL_INIT.set(real.ok_or("its grdma component has an unknown layout")?).is_ok() {
        component.init = Some(init);
    }
    Ok(())
}

/// # Safety
///
/// Only for Open MPI to call, as grdma's constructor.
unsafe extern "C" fn init(resources: *mut Resources) -> *mut Module {
    let Some(&real) = REAL_INIT.get() else { return ptr::null_mut() };
    let Some(opal) = preserving_thread_state(|| Object::holding(real as usize).map(Opal::new))
    else {
        return ptr::null_mut();
    };
    // SAFETY: These are grdma's resources, and its constructor.
    uncancelled(|| unsafe { opal.create(resources, |resources| real(resources)) })
}

/// # Safety
///
/// As for Open MPI's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_mca_rcache_base_module_create(
    name: *const c_char,
    data: *mut c_void,
    resources: *mut Resources,
    caller: Caller,
) -> *mut Module {
    let real =
        preserving_thread_state(|| Scope::of(caller).real(c"mca_rcache_base_module_create", None));
    let Some(real) = real else { return ptr::null_mut() };
    let opal = preserving_thread_state(|| {
        Object::holding(real.address()).filter(|_| is_active()).map(Opal::new)
    });
    // SAFETY: That is its type, and we pass on what our caller gave us, or resources that wrap it.
    let create = |resources| unsafe { real.cast::<Create>()(name, data, resources) };
    // SAFETY: Open MPI, too, takes it for a string.
    uncancelled(|| match (opal, unsafe { CStr::from_ptr(name) }.to_bytes()) {
        // SAFETY: They are the resources of a grdma cache.
        (Some(opal), b"grdma") => unsafe { opal.create(resources, create) },
        // These hold only a GPU's memory.
        (None, _) | (_, b"gpusm" | b"rgpusm") => create(resources),
        (Some(opal), other) => {
            let name = format!("{} {}", opal.name, String::from_utf8_lossy(other));
            preserving_thread_state(|| {
                verdict::unknown(&name, "we know only the grdma kind of cache")
            });
            create(resources)
        }
    })
}

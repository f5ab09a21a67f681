//! Protects Open MPI's own registration cache, `rcache/grdma`. Its own hooks stay on.
//!
//! We wrap each cache as it is created. A component in a library of its own does that through
//! `mca_rcache_base_module_create`. One that is built into libopen-pal makes the same call, but
//! `-Bsymbolic-functions` would hide it, so at `opal_init` we also take over grdma's constructor.

mod cache;
mod ffi;

use crate::{
    guest::{politely, uncancelled},
    loader::{Caller, Object, Scope, Symbol},
    releases::Stack,
    unreached, verdict,
    watches::SharedWatches,
};
use cache::Cache;
use ffi::*;
use std::{
    ffi::{c_char, c_int, c_void, CStr},
    ptr,
    sync::{atomic::AtomicBool, OnceLock},
};

pub(crate) static WATCHES: SharedWatches = SharedWatches::new();

/// grdma's own constructor, once we have replaced it.
static REAL_INIT: OnceLock<Init> = OnceLock::new();

/// The libopen-pal that holds a function.
struct Opal {
    scope: Scope,
    version: String,
}

impl Opal {
    fn holding(function: usize) -> Self {
        let scope = Scope { object: Object::holding(function) };
        scope.object.iter().for_each(unreached::note_reached);
        // SAFETY: It is an array that holds a string.
        let text = |symbol: Symbol| unsafe { CStr::from_ptr(symbol.cast()) };
        let version = scope.real(c"opal_version_string", None).map(text);
        Self {
            scope,
            version: version
                .map_or("of an unknown version".into(), |text| text.to_string_lossy().into()),
        }
    }

    /// Returns `opal_uses_threads`, or why we stand aside.
    fn check(&self) -> Result<&'static AtomicBool, String> {
        Stack::OpenMpi.check(&self.version)?;
        let flag =
            self.scope.real(c"opal_uses_threads", None).ok_or("it lacks opal_uses_threads")?;
        // SAFETY: It is a `bool`, in a library that we keep loaded.
        Ok(unsafe { flag.cast() })
    }

    fn name(&self) -> String {
        format!("Open MPI {} rcache", self.version)
    }

    /// Calls `create` with our resources in place of the user's, and attaches to the result.
    ///
    /// # Safety
    ///
    /// `resources` must be valid for a grdma cache, and `create` must return its module or null.
    unsafe fn protect(
        &self,
        resources: *mut Resources,
        create: impl FnOnce(*mut Resources) -> *mut Module,
    ) -> *mut Module {
        let ready = politely(|| {
            let ready = self
                .check()
                .and_then(|flag| Ok((flag, WATCHES.open().map_err(|error| error.to_string())?)));
            ready.inspect_err(|reason| verdict::unprotected(&self.name(), reason)).ok()
        });
        // SAFETY: The release is one whose layout we know.
        let real = ready.map(|_| unsafe { *resources }).filter(|real| !Cache::has_wrapped(real));
        let (Some((has_threads, watches)), Some(real)) = (ready, real) else {
            return create(resources);
        };

        let counts = verdict::protected(self.name());
        let (cache, mut ours) = Cache::new(real, watches, counts);
        let module = create(&mut ours);
        // SAFETY: It is null, or a new module that nothing else uses yet.
        let created = unsafe { module.as_mut() };
        if let Some(Err(reason)) = created.map(|module| cache.attach(module, has_threads)) {
            politely(|| verdict::unprotected(&self.name(), &reason));
        }
        module
    }

    fn take_over_the_constructor(&self) {
        let Some(component) = self.scope.real(c"mca_rcache_grdma_component", None) else { return };
        if let Err(reason) = self.check() {
            // We could not be sure to hear of its caches.
            return verdict::unprotected(&self.name(), &reason);
        }
        // SAFETY: That is its layout in this release, and nothing else uses it before `opal_init`.
        let component = unsafe { &mut *component.cast::<*mut Component>() };
        let Some(real) = component.init.filter(|_| component.name.starts_with(b"grdma\0")) else {
            return verdict::unprotected(&self.name(), "its grdma component has an unknown layout");
        };
        if REAL_INIT.set(real).is_ok() {
            component.init = Some(init);
        }
    }
}

/// # Safety
///
/// Only for Open MPI to call, as grdma's constructor.
unsafe extern "C" fn init(resources: *mut Resources) -> *mut Module {
    let Some(&real) = REAL_INIT.get() else { return ptr::null_mut() };
    let opal = politely(|| Opal::holding(real as usize));
    // SAFETY: These are grdma's resources, and its constructor.
    uncancelled(|| unsafe { opal.protect(resources, |resources| real(resources)) })
}

/// # Safety
///
/// As for Open MPI's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_opal_init(
    argc: *mut c_void,
    argv: *mut c_void,
    caller: Caller,
) -> c_int {
    let real = politely(|| {
        let real = Scope::of(caller).real(c"opal_init", None)?;
        Opal::holding(real.address()).take_over_the_constructor();
        Some(real)
    });
    type OpalInit = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    // SAFETY: That is its type, and we pass on what our caller gave us.
    real.map_or(ERROR, |real| uncancelled(|| unsafe { real.cast::<OpalInit>()(argc, argv) }))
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
    let real = politely(|| Scope::of(caller).real(c"mca_rcache_base_module_create", None));
    let Some(real) = real else { return ptr::null_mut() };
    let opal = politely(|| Opal::holding(real.address()));
    // SAFETY: That is its type, and we pass on what our caller gave us, or resources that wrap it.
    let create = |resources| unsafe { real.cast::<Create>()(name, data, resources) };
    // SAFETY: Open MPI, too, takes it for a string.
    uncancelled(|| match unsafe { CStr::from_ptr(name) }.to_bytes() {
        // SAFETY: They are the resources of a grdma cache.
        b"grdma" => unsafe { opal.protect(resources, create) },
        // These hold only a GPU's memory.
        b"gpusm" | b"rgpusm" => create(resources),
        other => {
            let name = format!("{} {}", opal.name(), String::from_utf8_lossy(other));
            politely(|| verdict::unprotected(&name, "we know only the grdma kind of cache"));
            create(resources)
        }
    })
}

//! The copy of libucs that one caller uses.

use crate::host::{dynamic::bindings, Caller, Handle, Object, PerCaller, Scope};
use std::{
    ffi::{c_char, c_int, c_void, CStr, CString},
    os::unix::ffi::OsStringExt,
};
use ummunotify_stacks::{series_of, Series};

/// `ucs_status_t`, which is a packed enum.
pub(super) type Status = i8;
pub(super) const OK: Status = 0;
pub(super) const ERR_UNSUPPORTED: Status = -22;

pub(super) const EVENT_VM_UNMAPPED: c_int = 1 << 17;
pub(super) const EVENT_FLAG_NO_INSTALL: c_int = 1 << 24;

/// `ucs_pgt_region_t`, with which every region starts.
#[repr(C)]
pub(super) struct Region {
    pub(super) start: usize,
    pub(super) end: usize,
}

pub(super) type Rcache = usize;
/// Its context, cache, argument, region and flags, and one word more for a later release.
pub(super) type MemReg =
    unsafe extern "C" fn(usize, Rcache, usize, *mut Region, usize, usize) -> Status;
pub(super) type MemDereg = unsafe extern "C" fn(usize, Rcache, *mut Region, usize);
pub(super) type Lookup = unsafe extern "C" fn(usize, usize) -> *mut Region;
/// Tells every cache of an unmap. Any thread may call it, under any of UCX's locks.
pub(super) type VmMunmap = unsafe extern "C" fn(usize, usize);
/// The event is an address and a length.
pub(super) type EventHandler = unsafe extern "C" fn(c_int, *const [usize; 2], *mut c_void);

#[derive(Clone, Copy)]
pub(super) struct Libucs {
    pub(super) create:
        unsafe extern "C" fn(*const usize, *const c_char, *mut c_void, *mut Rcache) -> Status,
    pub(super) destroy: unsafe extern "C" fn(Rcache),
    pub(super) get:
        unsafe extern "C" fn(Rcache, usize, usize, usize, usize, usize, usize) -> Status,
    pub(super) lookup: Lookup,
}

impl Libucs {
    pub(super) fn of(caller: Caller) -> Option<&'static Self> {
        static CALLERS: PerCaller<Option<Libucs>> = PerCaller::new();
        CALLERS.get(caller, Self::find).as_ref()
    }

    fn find(scope: &Scope) -> Option<Self> {
        /// A release that lacks the function has no caller of it either.
        unsafe extern "C" fn find_nothing(_: usize, _: usize) -> *mut Region {
            std::ptr::null_mut()
        }
        // SAFETY: These are their types in `ucs/memory/rcache.h` and `ucs/datastruct/pgtable.h`.
        unsafe {
            Some(Self {
                create: scope.lasting(c"ucs_rcache_create", None)?.cast(),
                destroy: scope.lasting(c"ucs_rcache_destroy", None)?.cast(),
                get: scope.lasting(c"ucs_rcache_get", None)?.cast(),
                lookup: scope
                    .lasting(c"ucs_pgtable_lookup", None)
                    .map_or(find_nothing, |it| it.cast()),
            })
        }
    }

    pub(super) fn object(&self) -> Option<Object> {
        Object::holding(self.destroy as usize)
    }
}

/// What telling and watching a cache need, besides.
#[derive(Clone, Copy)]
pub(super) struct Tools {
    pub(super) vm_munmap: VmMunmap,
    pub(super) set_event_handler:
        unsafe extern "C" fn(c_int, c_int, EventHandler, *mut c_void) -> Status,
    pub(super) hold: unsafe extern "C" fn(Rcache, *mut Region),
}

impl Tools {
    pub(super) fn of(libucs: &Object) -> Option<Self> {
        // SAFETY: These are their types in `ucm/api/ucm.h` and `ucs/memory/rcache.h`.
        unsafe {
            Some(Self {
                vm_munmap: libucs.symbol(c"ucm_vm_munmap")?.cast(),
                set_event_handler: libucs.symbol(c"ucm_set_event_handler")?.cast(),
                hold: libucs.symbol(c"ucs_rcache_region_hold")?.cast(),
            })
        }
    }
}

/// What to call it, and its release if we can tell.
pub(super) fn identify(libucs: &Object) -> (String, Option<Series>) {
    match libucp_beside(libucs).and_then(|libucp| libucp.symbol(GET_VERSION)).map(version) {
        Some(version) => (format!("UCX {version}"), series_of(&version)),
        None => (format!("UCX ({})", libucs.path().display()), None),
    }
}

/// Only libucp tells its version.
const GET_VERSION: &CStr = c"ucp_get_version_string";

fn version(function: crate::host::Symbol) -> String {
    // SAFETY: It takes nothing, and returns a static string.
    unsafe { CStr::from_ptr(function.cast::<extern "C" fn() -> *const c_char>()()) }
        .to_string_lossy()
        .into()
}

/// Says why UCP could hit without asking us, if it could. From 1.14 it has the lookup inline, but for one call.
pub(super) fn obstacle(libucs: &Object) -> Option<&'static str> {
    let hits_unseen = |libucp: &Object| {
        let is_old = || {
            libucp
                .own_symbol(GET_VERSION)
                .and_then(|it| series_of(&version(it)))
                .is_some_and(|it| it < (1, 14))
        };
        let lookups = bindings(&[c"ucs_pgtable_lookup"], |object| object == libucp);
        lookups.iter().any(|it| it.passes_us_by()) || lookups.is_empty() && !is_old()
    };
    let is_its_libucp = |it: &&Object| {
        it.is_called("libucp")
            && it
                .symbol(c"ucs_rcache_region_hold")
                .is_some_and(|hold| libucs.span.contains(&hold.address()))
    };
    if Tools::of(libucs).is_none() {
        return Some("it lacks the functions with which we would tell it of a change");
    }
    let all = Object::all();
    all.iter()
        .filter(is_its_libucp)
        .any(hits_unseen)
        .then_some("its lookups make no call that we can see")
}

/// The libucp in the same folder, which is loaded if need be.
pub(super) fn libucp_beside(libucs: &Object) -> Option<Handle> {
    let folder = |object: &Object| Some(object.path().canonicalize().ok()?.parent()?.to_owned());
    let home = folder(libucs)?;
    let is_beside =
        |other: &Object| other.is_called("libucp") && folder(other).as_ref() == Some(&home);
    match Object::all().into_iter().find(is_beside) {
        Some(loaded) => Handle::of(&loaded),
        None => Handle::open(
            &CString::new(home.join("libucp.so.0").into_os_string().into_vec()).ok()?,
            true,
        ),
    }
}

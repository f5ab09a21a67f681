//! The copy of libucs that one caller uses, and the layouts of its releases.

use crate::host::{Caller, Handle, Object, PerCaller, Scope};
use std::{
    ffi::{c_char, c_int, c_void, CStr, CString},
    os::unix::ffi::OsStringExt,
};
use ummunotify_stacks::{Series, UCX};

/// `ucs_status_t`, which is a packed enum.
pub(super) type Status = i8;
pub(super) const OK: Status = 0;
pub(super) const ERR_UNSUPPORTED: Status = -22;

pub(super) const EVENT_VM_UNMAPPED: c_int = 1 << 17;
pub(super) const EVENT_FLAG_NO_INSTALL: c_int = 1 << 24;
pub(super) const FLAG_PURGE_ON_FORK: usize = 1 << 1;

/// `ucs_pgt_region_t`, with which every region starts.
#[repr(C)]
pub(super) struct Region {
    pub(super) start: usize,
    pub(super) end: usize,
}

pub(super) type Rcache = usize;
pub(super) type MemReg =
    unsafe extern "C" fn(*mut c_void, Rcache, *mut c_void, *mut Region, u16) -> Status;
pub(super) type MemDereg = unsafe extern "C" fn(*mut c_void, Rcache, *mut Region);
pub(super) type Lookup = unsafe extern "C" fn(usize, usize) -> *mut Region;
/// Tells every cache of an unmap. Any thread may call it, under any of UCX's locks.
pub(super) type VmMunmap = unsafe extern "C" fn(usize, usize);
/// The event is an address and a length.
pub(super) type EventHandler = unsafe extern "C" fn(c_int, *const [usize; 2], *mut c_void);

/// Where things are in `ucs_rcache_params_t` and `ucs_rcache_ops_t`, in words.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The index of `ucm_events`. The operations, a context and the flags come next.
    pub(super) events: usize,
    pub(super) params_len: usize,
    /// They start with `mem_reg` and `mem_dereg`.
    pub(super) ops_len: usize,
}

impl Layout {
    fn of(series: Series) -> Self {
        // 1.17 took two alignments out of the parameters, and 1.18 added the operation `merge`.
        let events = if series < (1, 17) { 3 } else { 1 };
        Self { events, params_len: events + 7, ops_len: if series < (1, 18) { 3 } else { 4 } }
    }
}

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
        // SAFETY: These are their types in `ucs/memory/rcache.h` and `ucs/datastruct/pgtable.h`.
        unsafe {
            Some(Self {
                create: scope.real(c"ucs_rcache_create", None)?.cast(),
                destroy: scope.real(c"ucs_rcache_destroy", None)?.cast(),
                get: scope.real(c"ucs_rcache_get", None)?.cast(),
                lookup: scope.real(c"ucs_pgtable_lookup", None)?.cast(),
            })
        }
    }

    /// The library itself, which an interposer of one function does not hide.
    pub(super) fn object(&self) -> Option<Object> {
        Object::holding(self.lookup as usize)
    }
}

pub(super) fn vm_munmap(libucs: &Object) -> Option<VmMunmap> {
    // SAFETY: That is its type in `ucm/api/ucm.h`.
    libucs.symbol(c"ucm_vm_munmap").map(|function| unsafe { function.cast() })
}

/// What watching a cache needs, besides.
pub(super) struct Release {
    pub(super) series: Series,
    pub(super) layout: Layout,
    pub(super) set_event_handler:
        unsafe extern "C" fn(c_int, c_int, EventHandler, *mut c_void) -> Status,
}

impl Release {
    /// Returns what to call it, and how to watch it or why we cannot.
    pub(super) fn of(libucs: &Object) -> (String, Result<Self, String>) {
        let Some(version) = version_beside(libucs) else {
            let reason = "its version is unknown, since no libucp is beside it";
            return (format!("UCX ({})", libucs.path().display()), Err(reason.into()));
        };
        let release = UCX.check(&version).and_then(|series| {
            let function = vm_munmap(libucs).and(libucs.symbol(c"ucm_set_event_handler"));
            // SAFETY: That is its type in `ucm/api/ucm.h`.
            let set_event_handler = unsafe { function.ok_or("it lacks libucm")?.cast() };
            Ok(Self { series, layout: Layout::of(series), set_event_handler })
        });
        (format!("UCX {version}"), release)
    }
}

/// Only libucp tells its version.
fn version_beside(libucs: &Object) -> Option<String> {
    let version = libucp_beside(libucs)?.symbol(c"ucp_get_version_string")?;
    // SAFETY: It takes nothing, and returns a static string.
    let version = unsafe { CStr::from_ptr(version.cast::<extern "C" fn() -> *const c_char>()()) };
    Some(version.to_string_lossy().into_owned())
}

/// The libucp in the same folder, which is loaded if need be.
pub(super) fn libucp_beside(libucs: &Object) -> Option<Handle> {
    let folder = |object: &Object| Some(object.path().canonicalize().ok()?.parent()?.to_owned());
    let home = folder(libucs)?;
    let is_beside =
        |other: &Object| other.is_called("libucp") && folder(other).as_ref() == Some(&home);
    match Object::all().into_iter().find(is_beside) {
        Some(loaded) => loaded.open(),
        None => Handle::open(
            &CString::new(home.join("libucp.so.0").into_os_string().into_vec()).ok()?,
            true,
        ),
    }
}

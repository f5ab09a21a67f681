//! Imports the kernel monitor into libfabric, at its first fabric or by an explicit call.
//!
//! libfabric has one monitor at a time, so ours replaces its own.

mod ffi;
mod import;
mod providers;
mod subscriptions;

use crate::{
    guest::{lock, politely, say, uncancelled},
    loader::{Caller, Object, PerCaller, Scope},
    releases::{libfabric_version, Stack},
    unreached,
    verdict::{self, Counts},
};
use ffi::{FabricAttr, FabricFn, Fid, OpenFn};
use import::{Import, Refusal, IMPORTS};
use nix::sys::eventfd::{EfdFlags, EventFd};
use providers::Caching;
use std::{
    ffi::{c_char, c_int, c_void, CStr},
    sync::{Mutex, OnceLock},
};
use subscriptions::{Key, Subscriptions};

/// One copy of the library. A Python wheel can bring a second.
struct Libfabric {
    object: Object,
    version: String,
    import: OnceLock<Result<&'static Import, Refusal>>,
}

static COPIES: boxcar::Vec<Libfabric> = boxcar::Vec::new();

/// What one caller would have called without us.
struct Real {
    fabric: FabricFn,
    /// Releases before 1.13 lack it.
    open: Option<OpenFn>,
    /// `None` if another copy of this code, which comes before us, sees to it.
    library: Option<&'static Libfabric>,
}

static CALLERS: PerCaller<Option<Real>> = PerCaller::new();

impl Real {
    fn find(scope: &Scope) -> Option<Self> {
        let version = scope.real(c"fi_version", None)?;
        let object = Object::holding(version.address())?;
        // SAFETY: These are their types in `rdma/fabric.h`.
        let (fabric, open, version) = unsafe {
            let fabric = scope.real(c"fi_fabric", Some(c"FABRIC_1.1"))?.cast();
            let open = scope.real(c"fi_open", Some(c"FABRIC_1.5")).map(|open| open.cast());
            (fabric, open, version.cast::<extern "C" fn() -> u32>()())
        };
        let is_preload =
            |other: &Object| !other.is_ours() && other.is_called("libummunotify-preload");
        let is_second = !verdict::is_enabled() && Object::all().iter().any(is_preload);
        let library = (!is_second).then(|| Libfabric::get(object, libfabric_version(version)));
        Some(Self { fabric, open, library })
    }
}

impl Libfabric {
    fn get(object: Object, version: String) -> &'static Self {
        static ADDING: Mutex<()> = Mutex::new(());
        let known =
            || COPIES.iter().map(|(_, copy)| copy).find(|copy| copy.object.span == object.span);
        known().unwrap_or_else(|| {
            let _alone = lock(&ADDING);
            unreached::note_reached(&object);
            known().unwrap_or_else(|| {
                &COPIES
                    [COPIES.push(Self { object: object.clone(), version, import: OnceLock::new() })]
            })
        })
    }

    fn name(&self) -> String {
        format!("libfabric {}", self.version)
    }

    /// Imports our monitor, the first time that it is called.
    fn install(&self, open: Option<OpenFn>) -> &Result<&'static Import, Refusal> {
        self.import.get_or_init(|| self.try_to_import(open).inspect_err(explain))
    }

    fn try_to_import(&self, open: Option<OpenFn>) -> Result<&'static Import, Refusal> {
        // Whether the variable or the import wins depends on when libfabric reads it. Make it certain.
        if own_monitor().is_some() {
            return Err(Refusal::new(
                libc::EBUSY,
                "FI_MR_CACHE_MONITOR is set: unset it to use ours",
            ));
        }
        let series =
            Stack::Libfabric.check(&self.version).map_err(|why| Refusal::new(libc::ENOSYS, why))?;
        let open = open.ok_or_else(|| Refusal::new(libc::ENOSYS, "it lacks fi_open"))?;
        providers::objection().map_or(Ok(()), |why| Err(Refusal::new(libc::EOPNOTSUPP, why)))?;
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let counts = Box::leak(Box::<Counts>::default());
        let subscriptions =
            Subscriptions::new(verdict::open_monitor()?, bell, counts, series >= (2, 1));
        Import::new(open, subscriptions)
    }

    /// Tells the verdict what a fabric of these providers gets.
    fn judge(&self, providers: &str, import: &Result<&'static Import, Refusal>) {
        let name = format!("{} {providers}", self.name());
        let reason = match (providers::caching(providers), import) {
            (Caching::None, _) => return,
            (Caching::Monitored, Err(_)) if own_monitor().is_some_and(|it| it == "disabled") => {
                return
            }
            (Caching::Monitored, Ok(import)) => {
                return verdict::protected_with(self.name(), import.subscriptions.counts)
            }
            (Caching::Monitored, Err(refusal)) => refusal.reason.clone(),
            (Caching::Unreachable(reason), _) => {
                if import.is_ok() {
                    explain(&Refusal::new(0, &reason));
                }
                reason
            }
        };
        verdict::unprotected(&name, &reason);
    }
}

fn own_monitor() -> Option<std::ffi::OsString> {
    std::env::var_os("FI_MR_CACHE_MONITOR").filter(|value| !value.is_empty())
}

/// The words of `libummunotify-fabric.so`, which gives no verdict.
fn explain(refusal: &Refusal) {
    if !verdict::is_enabled() {
        say(&format!("libfabric keeps its own memory monitor: {}", refusal.reason));
    }
}

pub(crate) fn is_in_use() -> bool {
    !IMPORTS.is_empty()
}

/// Starts a watch, if the object that starts at `pinner` is a libfabric that has our monitor.
pub(crate) fn before_pin(pinner: usize, key: Key) {
    let library = COPIES.iter().find(|(_, copy)| copy.object.span.start == pinner);
    if let Some(Ok(import)) = library.and_then(|(_, copy)| copy.import.get()) {
        import.before_pin(key);
    }
}

/// The body of `ummunotify_fabric_install`.
#[no_mangle]
extern "C" fn ummunotify_rs_fabric_install(caller: Caller) -> c_int {
    static NO_LIBRARY: OnceLock<Refusal> = OnceLock::new();
    const WHY: &str =
        "no shared libfabric is loaded, and we cannot reach one that is linked statically";
    politely(|| {
        // It is not remembered for the caller, who may load libfabric later.
        let refusal = match Real::find(&Scope::of(caller)) {
            Some(Real { library: None, .. }) => return 0,
            Some(Real { library: Some(library), open, .. }) => match library.install(open) {
                Ok(_) => return 0,
                Err(refusal) => refusal,
            },
            None => NO_LIBRARY.get_or_init(|| {
                let refusal = Refusal::new(libc::ENOSYS, WHY);
                explain(&refusal);
                refusal
            }),
        };
        verdict::unprotected("libfabric", &refusal.reason);
        -refusal.errno
    })
}

/// Every domain comes from a fabric, so this is early enough. `fi_fabric2` calls it too.
///
/// # Safety
///
/// As for libfabric's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_fi_fabric(
    attr: *const FabricAttr,
    out: *mut *mut c_void,
    context: *mut c_void,
    caller: Caller,
) -> c_int {
    let Some(real) = CALLERS.get(caller, Real::find) else { return -libc::ENOSYS };
    let import = politely(|| real.library.map(|library| (library, library.install(real.open))));
    // SAFETY: We pass on what our caller gave us.
    let status = uncancelled(|| unsafe { (real.fabric)(attr, out, context) });
    if let (0, Some((library, import))) = (status, import) {
        // SAFETY: libfabric has just accepted the attributes, so they name a provider.
        let providers = unsafe { CStr::from_ptr((*attr).providers) };
        politely(|| library.judge(&providers.to_string_lossy(), import));
    }
    status
}

/// libfabric takes only one import, and Open MPI would fail if its own came second. So once ours
/// is in, `"mr_cache"` looks unsupported, as in old releases, which callers have to allow for.
///
/// # Safety
///
/// As for libfabric's.
#[no_mangle]
#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn ummunotify_rs_fi_open(
    version: u32,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    out: *mut *mut Fid,
    context: *mut c_void,
    caller: Caller,
) -> c_int {
    let Some(Real { open: Some(open), library, .. }) = *CALLERS.get(caller, Real::find) else {
        return -libc::ENOSYS;
    };
    // SAFETY: libfabric, too, takes it for a string.
    let wanted = unsafe { CStr::from_ptr(name) }.to_bytes();
    let wants_cache = wanted.eq_ignore_ascii_case(ffi::MR_CACHE.to_bytes());
    if wants_cache
        && library.is_some_and(|library| politely(|| library.install(Some(open)).is_ok()))
    {
        return -libc::ENOSYS;
    }
    // SAFETY: We pass on what our caller gave us.
    uncancelled(|| unsafe { open(version, name, attr, attr_len, flags, out, context) })
}

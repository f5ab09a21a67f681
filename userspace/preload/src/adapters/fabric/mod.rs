//! Watches libfabric's registration caches, through a monitor that it lets a program import.
//!
//! libfabric has one monitor at a time, so ours replaces its own. It goes in while libfabric reads
//! its switches, before any domain can exist.

mod ffi;
mod import;
mod library;
mod providers;

use crate::{
    host::{is_active, preserving_thread_state, uncancelled, Caller, Object, PerCaller, Scope},
    instances::{Instance, Mode},
    switches::{Question, Value},
};
use ffi::{FabricAttr, FabricFn, Fid, OpenFn, ParamGetFn};
use library::Libfabric;
use std::{
    cell::Cell,
    ffi::{c_char, c_int, c_void, CStr},
};
use ummunotify_report::verdict;
use ummunotify_stacks::LIBFABRIC;

/// For whom libfabric is reading a switch.
#[derive(Clone, Copy)]
enum Client {
    /// For itself, or a provider that is built into it.
    Itself,
    /// For a provider in a library of its own, which has its own copy of the cache and the monitors.
    Provider(Caller),
    /// For us, who want to know what the user and the site have set.
    Us,
}

thread_local! {
    static CLIENT: Cell<Client> = const { Cell::new(Client::Itself) };
}

fn on_behalf_of<R>(client: Client, work: impl FnOnce() -> R) -> R {
    let outer = CLIENT.replace(client);
    let result = work();
    CLIENT.set(outer);
    result
}

const MAX_SIZE: &str = "FI_MR_CACHE_MAX_SIZE";
const MONITOR: &str = "FI_MR_CACHE_MONITOR";

pub(super) fn answer(question: &Question) -> Value {
    let Some(library) = Libfabric::at(&question.asker).filter(|_| question.is_from_the_library())
    else {
        let mode = question.mode_without_an_adapter();
        // Open MPI would import a monitor of its own, and we would not see that call.
        let mode = if question.asker.holds("opal_common_ofi") { mode.emptied() } else { mode };
        return answer_without_our_monitor(question, question.add_the_asker(mode));
    };
    let name = question.switch.name;
    let outcome = match CLIENT.get() {
        Client::Us => return question.users,
        Client::Provider(caller) => return answer_a_provider(question, library, caller),
        // This is read before the others have been defined.
        Client::Itself if name == "FI_PREFER_SYSCONFIG" => {
            return if library.would_be_left_on() { question.users } else { question.off() };
        }
        Client::Itself => library.set_up(true),
    };
    match name {
        MAX_SIZE | MONITOR if outcome.is_declined => question.users,
        _ if !outcome.has_our_monitor => answer_without_our_monitor(question, &outcome.mode),
        // Our monitor keeps ordinary memory out of the cache if it must, and GPUs' can stay in.
        MAX_SIZE | "FI_EFA_MR_CACHE_ENABLE" => question.users,
        // A name that libfabric does not know leaves ours in place, whatever its file says.
        MONITOR => Some(c"ummunotify"),
        _ => question.off(),
    }
}

/// With no monitor for ordinary memory, it caches only that of GPUs.
fn answer_without_our_monitor(question: &Question, mode: &Mode) -> Value {
    match (question.switch.name, mode) {
        (_, Mode::LeftOn(_)) => question.users,
        (MONITOR, _) => Some(c"disabled"),
        (MAX_SIZE, Mode::Replaced(_) | Mode::Uncached(_)) => question.users,
        _ => question.off(),
    }
}

fn answer_a_provider(question: &Question, library: &Libfabric, caller: Caller) -> Value {
    let Some(provider) = Object::holding(caller) else { return question.off() };
    // This one caches only what it has mapped of its peers, and fails its domain if it cannot.
    if provider.is_called("libshm-fi") {
        return question.users;
    }
    let mode = Mode::decide(library.declined_by(), Some("it is a library of its own"));
    // opx chooses a monitor by itself.
    let mode = if provider.is_called("libopx") { mode.emptied() } else { mode };
    let name = format!(
        "{} {}",
        library.name,
        provider.path().file_name().unwrap_or_default().to_string_lossy()
    );
    answer_without_our_monitor(
        question,
        &Instance::new(&LIBFABRIC, &provider, &name, mode).add().mode,
    )
}

/// What one caller would have called without us.
struct Real {
    fabric: FabricFn,
    param_get: ParamGetFn,
    /// Releases before 1.13 lack it.
    open: Option<OpenFn>,
    library: Option<&'static Libfabric>,
}

impl Real {
    fn of(caller: Caller) -> Option<&'static Self> {
        static CALLERS: PerCaller<Option<Real>> = PerCaller::new();
        CALLERS.get(caller, Self::find).as_ref()
    }

    fn find(scope: &Scope) -> Option<Self> {
        let library = Libfabric::within(scope).filter(|_| is_active());
        // SAFETY: These are their types in `rdma/fabric.h` and `rdma/providers/fi_prov.h`.
        unsafe {
            Some(Self {
                fabric: scope.lasting(c"fi_fabric", Some(c"FABRIC_1.1"))?.cast(),
                param_get: scope.lasting(c"fi_param_get", Some(c"FABRIC_1.0"))?.cast(),
                open: scope.lasting(c"fi_open", Some(c"FABRIC_1.5")).map(|open| open.cast()),
                library,
            })
        }
    }
}

/// The body of `ummunotify_fabric_install`.
#[no_mangle]
extern "C" fn ummunotify_rs_fabric_install(caller: Caller) -> c_int {
    const WHY: &str =
        "no shared libfabric is loaded, and we cannot reach one that is linked statically";
    preserving_thread_state(|| match Libfabric::within(&Scope::of(caller)) {
        _ if !is_active() => -libc::EOPNOTSUPP,
        Some(library) => -library.install(),
        None => {
            verdict::unknown("libfabric", WHY);
            -libc::ENOSYS
        }
    })
}

/// # Safety
///
/// As for libfabric's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_fi_param_get(
    provider: *mut c_void,
    name: *const c_char,
    value: *mut c_void,
    caller: Caller,
) -> c_int {
    let Some(real) = Real::of(caller) else { return -libc::ENOSYS };
    let is_itself = real.library.is_none_or(|library| library.object.span.contains(&caller));
    let client = if is_itself { CLIENT.get() } else { Client::Provider(caller) };
    // SAFETY: We pass on what our caller gave us.
    on_behalf_of(client, || uncancelled(|| unsafe { (real.param_get)(provider, name, value) }))
}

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
    let Some(real) = Real::of(caller) else { return -libc::ENOSYS };
    // SAFETY: We pass on what our caller gave us.
    let status = uncancelled(|| unsafe { (real.fabric)(attr, out, context) });
    if let (0, Some(library)) = (status, real.library) {
        // SAFETY: libfabric has just accepted the attributes, so they name a provider.
        let providers = unsafe { CStr::from_ptr((*attr).providers) };
        preserving_thread_state(|| providers::judge(library, &providers.to_string_lossy()));
    }
    status
}

/// libfabric takes only one import, and Open MPI would fail if its own came second. So unless its
/// cache is left on, `"mr_cache"` looks unsupported, as in old releases, which callers have to allow for.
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
    let Some(&Real { open: Some(open), library, .. }) = Real::of(caller) else {
        return -libc::ENOSYS;
    };
    // SAFETY: libfabric, too, takes it for a string.
    let wanted = unsafe { CStr::from_ptr(name) }.to_bytes();
    let wants_cache = wanted.eq_ignore_ascii_case(ffi::MR_CACHE.to_bytes());
    if wants_cache
        && library.is_some_and(|library| preserving_thread_state(|| !library.would_be_left_on()))
    {
        return -libc::ENOSYS;
    }
    // SAFETY: We pass on what our caller gave us.
    uncancelled(|| unsafe { open(version, name, attr, attr_len, flags, out, context) })
}

//! Meets each new cache. Besides UCP's own, any library can make one, and no switch turns those off.

use super::{
    cache::Cache,
    fields::{self, Parameters},
    libucs::*,
};
use crate::{
    host::{self, is_active, preserving_thread_state, uncancelled, Caller, Object},
    instances::{Instance, Mode},
    verbs::{at_fork, AtFork},
};
use std::ffi::{c_char, c_void, CStr};
use ummunotify_stacks::UCX;

/// `made` has the cache and the parameters that it was given, unless UCX could not create it.
///
/// # Safety
///
/// Nobody may have used that cache yet.
unsafe fn meet(
    functions: Libucs,
    name: &str,
    creator: Object,
    made: Option<(Rcache, *const usize)>,
) -> Option<()> {
    let libucs = functions.object()?;
    let is_ucx_itself = UCX.helpers.iter().any(|helper| creator.is_called(helper));
    // SAFETY: Our caller promises that.
    let parameters = made.and_then(|(rcache, given)| unsafe { Parameters::find(given, rcache) });
    // The others hold a peer's addresses, or a GPU's.
    parameters
        .as_ref()
        .map_or(!is_ucx_itself || name == "ucp_rcache", Parameters::wants_unmaps)
        .then_some(())?;

    let name = format!("{} {name}", identify(&libucs).0);
    let obstacle = creator.is_called("libucp").then(|| obstacle(&libucs)).flatten();
    let mode = match (made, obstacle) {
        (Some(_), Some(why)) if host::keeps_caches() => {
            Mode::LeftOn(format!("--keep-caches leaves it on, and {why}"))
        }
        (Some(_), Some(why)) => Mode::LeftOn(why.into()),
        // SAFETY: As above.
        (Some((rcache, _)), None) => unsafe {
            take_charge(functions, &libucs, &name, rcache, parameters)
        },
        (None, _) => Mode::Uncached(
            "UCX could not create it, as it cannot when its own memory hooks are off".into(),
        ),
    };
    let mut instance =
        Instance::new(&UCX, if is_ucx_itself { &libucs } else { &creator }, &name, mode);
    instance.has_a_cache = made.is_some();
    let instance = instance.add();
    made.map(|_| instance.mode.announce(&name))
}

/// # Safety
///
/// As for [`meet`].
unsafe fn take_charge(
    functions: Libucs,
    libucs: &Object,
    name: &str,
    rcache: Rcache,
    parameters: Option<Parameters>,
) -> Mode {
    // SAFETY: Our caller promises that.
    let sees_lookups = unsafe { fields::has_its_table_in_the_head(rcache, libucs) };
    let Some(tools) = Tools::of(libucs).filter(|_| sees_lookups) else {
        return Mode::LeftOn(
            "we cannot follow the lookups of this release: set UCX_RCACHE_ENABLE=n".into(),
        );
    };
    let mode = match (Mode::decide(None, None), &parameters) {
        (Mode::Watched, None) if host::keeps_caches() => {
            Mode::LeftOn("--keep-caches leaves it on, and we cannot find its operations".into())
        }
        (Mode::Watched, None) => Mode::OnlyForDevices("we cannot find its operations".into()),
        (mode, _) => mode,
    };
    if matches!(mode, Mode::LeftOn(_)) {
        return mode;
    }
    let parameters = parameters.filter(|_| mode == Mode::Watched);
    let (cache, tracked) = Cache::adopt(
        rcache,
        functions,
        tools,
        parameters.as_ref().map(|it| (name, &*it.operations)),
    );
    if let Some(parameters) = parameters {
        parameters.set_operations(&cache.operations);
        // UCX empties its cache before each `fork`, for two reasons. A later store could copy a pinned page,
        // which the module would report. And libibverbs may keep pinned pages out of the child.
        let at_fork = at_fork();
        if !at_fork.is_empty() && at_fork.iter().all(|it| *it == AtFork::Copied) {
            parameters.keep_across_forks();
        }
    }
    tracked.map_or_else(|error| Mode::OnlyForDevices(error.to_string()), |()| mode)
}

/// # Safety
///
/// As for UCX's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_rcache_create(
    parameters: *const usize,
    name: *const c_char,
    stats: *mut c_void,
    out: *mut Rcache,
    caller: Caller,
) -> Status {
    let Some(libucs) = Libucs::of(caller) else { return ERR_UNSUPPORTED };
    // SAFETY: We pass on what our caller gave us.
    let status = uncancelled(|| unsafe { (libucs.create)(parameters, name, stats, out) });
    // SAFETY: The name is a string. A creation that succeeds fills `out` in, and our caller has yet to see it.
    preserving_thread_state(|| unsafe {
        let (name, creator) = (
            CStr::from_ptr(name).to_string_lossy(),
            Object::holding(caller).filter(|_| is_active())?,
        );
        meet(*libucs, &name, creator, (status == OK).then(|| (*out, parameters)))
    });
    status
}

//! Protects UCX's registration caches. Its own hooks stay on.
//!
//! | interposed | does |
//! | --- | --- |
//! | `ucs_rcache_create` | Wraps the cache's operations, so that a region is watched before it is pinned. |
//! | `ucs_pgtable_lookup` | UCP's inline hit calls this. It reports a miss if anything may be stale. |
//! | `ucs_rcache_get` | Every miss comes here. It passes the stale regions to UCX, as unmaps. |
//! | `ucs_rcache_destroy` | Forgets the cache. |
//!
//! Each is a call from one library to another, so `-Bsymbolic-functions` cannot hide it.

mod cache;
mod libucs;

use crate::{
    guest::{politely, uncancelled},
    loader::{Caller, PerCaller},
    unreached, verdict,
    watches::SharedWatches,
};
use cache::Cache;
use libucs::*;
use std::{
    ffi::{c_char, c_int, c_void, CStr},
    ptr, slice,
    sync::OnceLock,
};

pub(crate) static WATCHES: SharedWatches = SharedWatches::new();

static CALLERS: PerCaller<Option<Libucs>> = PerCaller::new();

fn libucs_of(caller: Caller) -> Option<&'static Libucs> {
    CALLERS.get(caller, Libucs::find).as_ref()
}

/// The first library to look up from outside libucs. That is UCP, whose hits need no search.
struct MainCaller {
    start: usize,
    len: usize,
    lookup: Lookup,
}

static MAIN_CALLER: OnceLock<MainCaller> = OnceLock::new();

/// Returns the parameters to create the cache with, if we are to protect it.
///
/// # Safety
///
/// The last two must be the arguments of a call of `ucs_rcache_create`.
unsafe fn wrap(
    libucs: &Libucs,
    params: *const usize,
    name: *const c_char,
) -> Option<(Vec<usize>, &'static Cache)> {
    let object = libucs.object()?;
    unreached::note_reached(&object);
    let (stack, release) = Release::of(&object);
    let release = release.inspect_err(|reason| verdict::unprotected(&stack, reason)).ok()?;
    let Layout { events, params_len, ops_len } = release.layout;
    // SAFETY: That is the layout of this release's parameters, and the name is a string.
    let (mut copy, wanted, name) = unsafe {
        let wanted = params.add(events).cast::<c_int>().read();
        (slice::from_raw_parts(params, params_len).to_vec(), wanted, CStr::from_ptr(name))
    };
    // The other caches hold a peer's addresses, or a GPU's.
    if wanted & EVENT_VM_UNMAPPED == 0 {
        return None;
    }
    // SAFETY: That word points to this release's operations.
    let ops = unsafe { slice::from_raw_parts(copy[events + 1] as *const usize, ops_len) };
    let name = format!("{stack} {}", name.to_string_lossy());
    let cache = Cache::claim(name.clone(), &release, ops);
    let cache = cache.inspect_err(|error| verdict::unprotected(&name, &error.to_string())).ok()?;
    copy[events + 1] = cache.ops();
    Some((copy, cache))
}

/// # Safety
///
/// As for UCX's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_rcache_create(
    params: *const usize,
    name: *const c_char,
    stats: *mut c_void,
    out: *mut Rcache,
    caller: Caller,
) -> Status {
    let Some(libucs) = libucs_of(caller) else { return ERR_UNSUPPORTED };
    // SAFETY: They are the arguments of such a call.
    let wrapped = politely(|| unsafe { wrap(libucs, params, name) });
    let params = wrapped.as_ref().map_or(params, |(copy, _)| copy.as_ptr());
    // SAFETY: We pass on what our caller gave us, or a copy with other operations.
    let status = uncancelled(|| unsafe { (libucs.create)(params, name, stats, out) });
    if let Some((_, cache)) = wrapped {
        // SAFETY: A creation that succeeds fills it in.
        cache.set((status == OK).then(|| unsafe { *out }));
    }
    status
}

/// # Safety
///
/// As for UCX's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_rcache_destroy(rcache: Rcache, caller: Caller) {
    let (Some(libucs), cache) = (libucs_of(caller), Cache::at(rcache)) else { return };
    // SAFETY: We pass on what our caller gave us.
    uncancelled(|| unsafe { (libucs.destroy)(rcache) });
    cache.inspect(|cache| cache.set(None));
}

/// # Safety
///
/// As for UCX's.
#[no_mangle]
#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn ummunotify_rs_ucs_rcache_get(
    rcache: Rcache,
    start: usize,
    len: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    caller: Caller,
) -> Status {
    let Some(libucs) = libucs_of(caller) else { return ERR_UNSUPPORTED };
    // SAFETY: We pass on what our caller gave us.
    let get = || unsafe { (libucs.get)(rcache, start, len, a, b, c, d) };
    match Cache::at(rcache) {
        Some(cache) if !cache.is_quiet() => cache.refresh(start..start.saturating_add(len), get),
        _ => get(),
    }
}

/// This runs on every hit. It takes no lock, and makes no call but the real one.
///
/// # Safety
///
/// As for UCX's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_pgtable_lookup(
    table: usize,
    address: usize,
    caller: Caller,
) -> *mut Region {
    match (MAIN_CALLER.get(), WATCHES.get()) {
        (Some(main), Some(watches))
            if caller.wrapping_sub(main.start) < main.len && watches.is_quiet() =>
        {
            // SAFETY: We pass on what our caller gave us.
            unsafe { (main.lookup)(table, address) }
        }
        // SAFETY: As above.
        _ => unsafe { look_up_carefully(table, address, caller) },
    }
}

/// # Safety
///
/// As for `ucs_pgtable_lookup`.
#[cold]
#[inline(never)]
unsafe extern "C" fn look_up_carefully(
    table: usize,
    address: usize,
    caller: Caller,
) -> *mut Region {
    let (span, Some(libucs)) = CALLERS.entry(caller, Libucs::find) else { return ptr::null_mut() };
    // Other tables, such as those of memory types, are no caches: a false miss would be a bug there.
    if let Some(cache) = Cache::at(table) {
        if !span.contains(&(libucs.lookup as usize)) {
            MAIN_CALLER.get_or_init(|| MainCaller {
                start: span.start,
                len: span.len(),
                lookup: libucs.lookup,
            });
        }
        if cache.may_be_stale() {
            return ptr::null_mut();
        }
    }
    // SAFETY: We pass on what our caller gave us.
    unsafe { (libucs.lookup)(table, address) }
}

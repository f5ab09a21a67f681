//! Watches UCX's registration caches, in any release. Its own hooks stay on.
//!
//! | interposed | does |
//! | --- | --- |
//! | `ucs_config_parser_fill_opts` | Proves that the library which asks for a switch is bound to us. |
//! | `ucs_rcache_create` | Wraps the cache's operations, so that a region is watched before it is pinned. |
//! | `ucs_pgtable_lookup` | UCP's inline hit calls this. It reports a miss if anything is stale. |
//! | `ucs_rcache_get` | Every miss comes here. It passes the stale regions to UCX, as unmaps. |
//! | `ucs_rcache_destroy` | Forgets the cache. |
//!
//! Each is a call from one library to another, so `-Bsymbolic-functions` cannot hide it.

mod cache;
mod create;
mod fields;
mod libucs;
mod settings;

use crate::host::{preserving_thread_state, uncancelled, Caller};
use cache::CACHES;
use libucs::*;
pub(super) use settings::answer;
use std::ptr;

/// # Safety
///
/// As for UCX's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_rcache_destroy(rcache: Rcache, caller: Caller) {
    let (Some(libucs), cache) = (Libucs::of(caller), CACHES.find(rcache)) else { return };
    // SAFETY: We pass on what our caller gave us.
    uncancelled(|| unsafe { (libucs.destroy)(rcache) });
    cache.inspect(|cache| preserving_thread_state(|| cache.end()));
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
    let cache = CACHES.find(rcache);
    let libucs = cache.map(|cache| &cache.libucs).or_else(|| Libucs::of(caller));
    let Some(libucs) = libucs else { return ERR_UNSUPPORTED };
    // SAFETY: We pass on what our caller gave us.
    let get = || unsafe { (libucs.get)(rcache, start, len, a, b, c, d) };
    match cache {
        Some(cache) if !cache.is_current() => cache.refresh(start..start.saturating_add(len), get),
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
    match CACHES.recent(table) {
        // SAFETY: We pass on what our caller gave us.
        Some(cache) if cache.is_current() => unsafe { (cache.libucs.lookup)(table, address) },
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
    let libucs = match CACHES.find(table) {
        Some(cache) => cache.is_fresh().then_some(&cache.libucs),
        // Other tables, such as those of memory types, are no caches: a false miss would be a bug.
        None => Libucs::of(caller),
    };
    // SAFETY: We pass on what our caller gave us.
    libucs.map_or(ptr::null_mut(), |libucs| unsafe { (libucs.lookup)(table, address) })
}

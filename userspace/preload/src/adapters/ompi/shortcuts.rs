//! Spares grdma the walk of its whole tree, which it makes for every lookup.
//!
//! We remember which registration served each address, and offer grdma that one first. Its own
//! callback still decides whether it fits and is valid, so we only have to know that it exists. With
//! threads, another could end it meanwhile, so there we offer nothing.

use super::cache;
use crate::host::{preserving_thread_state, Caller, PerCaller};
use std::{
    ffi::{c_int, c_void, CStr},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// It is given a node's bounds and its registration, and ends the walk unless it returns 0.
type Action = unsafe extern "C" fn(usize, usize, usize, *mut c_void) -> c_int;
pub(super) type Traverse =
    unsafe extern "C" fn(usize, usize, usize, bool, Action, *mut c_void) -> c_int;

pub(super) const TRAVERSE: &CStr = c"opal_interval_tree_traverse";

struct Shortcut {
    tree: AtomicUsize,
    registration: AtomicUsize,
    /// It holds for as long as this is the registration's count in [`ENDS`].
    ends: AtomicUsize,
}

static SHORTCUTS: [Shortcut; 1 << 13] = [const {
    let [tree, registration, ends] = [const { AtomicUsize::new(0) }; 3];
    Shortcut { tree, registration, ends }
}; 1 << 13];

/// How many registrations have ended, for each class of their addresses.
static ENDS: [AtomicUsize; 1 << 10] = [const { AtomicUsize::new(0) }; 1 << 10];

#[inline(always)]
fn place<T, const N: usize>(table: &[T; N], address: usize) -> &T {
    &table[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - N.ilog2())]
}

/// Takes the page faults now that would otherwise fall on the first few hundred misses.
pub(super) fn prepare() {
    SHORTCUTS.iter().step_by(128).for_each(|shortcut| shortcut.tree.store(0, Relaxed));
}

pub(super) fn forget(registration: usize) {
    place(&ENDS, registration).fetch_add(1, Relaxed);
}

pub(super) fn forget_all() {
    ENDS.iter().for_each(|ends| _ = ends.fetch_add(1, Relaxed));
}

/// # Safety
///
/// As for Open MPI's. Without `is_partial`, it looks for a registration that covers the range.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_opal_interval_tree_traverse(
    tree: usize,
    low: usize,
    high: usize,
    is_partial: bool,
    action: Action,
    context: *mut c_void,
    caller: Caller,
) -> c_int {
    // SAFETY: We pass on what our caller gave us.
    unsafe {
        match cache::watched_copy(caller) {
            Some((real, has_threads)) if is_partial || has_threads => {
                real(tree, low, high, is_partial, action, context)
            }
            Some((real, _)) => look_up(tree, low, high, real, action, context),
            None => pass_on(tree, low, high, is_partial, action, context, caller),
        }
    }
}

/// # Safety
///
/// As for `opal_interval_tree_traverse`.
#[cold]
#[inline(never)]
unsafe extern "C" fn pass_on(
    tree: usize,
    low: usize,
    high: usize,
    is_partial: bool,
    action: Action,
    context: *mut c_void,
    caller: Caller,
) -> c_int {
    static CALLERS: PerCaller<Option<Traverse>> = PerCaller::new();
    // SAFETY: That is its type, and we pass on what our caller gave us.
    unsafe {
        let real = CALLERS.get(caller, |scope| Some(scope.lasting(TRAVERSE, None)?.cast()));
        real.map_or(0, |real| real(tree, low, high, is_partial, action, context))
    }
}

/// # Safety
///
/// As for `opal_interval_tree_traverse`, which `real` must be.
#[inline(never)]
unsafe extern "C" fn look_up(
    tree: usize,
    low: usize,
    high: usize,
    real: Traverse,
    action: Action,
    context: *mut c_void,
) -> c_int {
    /// The caller's action and its context, and the last registration that it was shown.
    type Spy = (Action, *mut c_void, usize);
    unsafe extern "C" fn show(low: usize, high: usize, node: usize, spy: *mut c_void) -> c_int {
        // SAFETY: It is the pointer from below, and we pass on what Open MPI gave us.
        unsafe {
            let (action, context, last) = &mut *spy.cast::<Spy>();
            *last = node;
            action(low, high, node, *context)
        }
    }
    let shortcut = place(&SHORTCUTS, low);
    let registration = shortcut.registration.load(Relaxed);
    if shortcut.tree.load(Relaxed) == tree
        && shortcut.ends.load(Relaxed) == place(&ENDS, registration).load(Relaxed)
    {
        // SAFETY: The registration is still in that tree, and grdma ignores the bounds.
        match unsafe { action(low, high, registration, context) } {
            0 => {}
            found => return found,
        }
    }
    let mut spy: Spy = (action, context, 0);
    // SAFETY: We pass on what our caller gave us, with its action behind ours.
    let found = unsafe { real(tree, low, high, false, show, (&raw mut spy).cast()) };
    if found == 1 && preserving_thread_state(|| cache::has_pinned(spy.2)) {
        shortcut.tree.store(tree, Relaxed);
        shortcut.registration.store(spy.2, Relaxed);
        shortcut.ends.store(place(&ENDS, spy.2).load(Relaxed), Relaxed);
    }
    found
}

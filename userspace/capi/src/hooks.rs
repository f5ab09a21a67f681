//! The release hooks.

use crate::{
    boundary::{create, descriptor, destroy, range, required, status, value, Context},
    change::{Callback, Change},
};
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
};
use ummunotify::{Hooks, SubscriberId, WatchId};

/// Tells subscribers when watched memory is released or replaced.
///
/// They hear only of watched ranges, and only during a drain. So the rule is: watch before
/// pinning, and drain before each lookup.
pub struct CHooks(Hooks);

/// Creates hooks. It succeeds without the device too: ask `ummunotify_hooks_support`.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_create(out: Option<&mut MaybeUninit<*mut CHooks>>) -> c_int {
    create(out, || Ok(Box::into_raw(Box::new(CHooks(Hooks::new())))))
}

/// Ends every watch and subscription, and frees the hooks. Null is allowed.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_destroy(hooks: Option<Box<CHooks>>) {
    destroy(hooks);
}

/// Returns 0 if releases of watched ranges are reported during a drain. Otherwise none is, the
/// error says why, and you must not cache.
///
/// Do not pass this on as Open MPI's FREE or MUNMAP support bits. Transports read those as "every
/// release is reported, as it happens", and would neither watch nor drain.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_support(hooks: Option<&CHooks>) -> c_int {
    status(|| required(hooks, "hooks")?.0.unavailable().map_or(Ok(()), |why| Err(why.into())))
}

/// Watches a range, and stores the id of the watch. If it fails, do not cache the range.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_watch(
    hooks: Option<&CHooks>,
    address: *const c_void,
    length: usize,
    id: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    status(|| {
        let (hooks, id) = (required(hooks, "hooks")?, required(id, "id")?);
        id.write(hooks.0.watch(range(address, length)?)?.0);
        Ok(())
    })
}

/// Ends a watch. A callback may call this. Errors: -ENOENT for an unknown id.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_unwatch(hooks: Option<&CHooks>, id: u64) -> c_int {
    status(|| Ok(required(hooks, "hooks")?.0.unwatch(WatchId(id))?))
}

/// Adds a callback, and stores its id. It runs on whichever thread drains, one at a time.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_subscribe(
    hooks: Option<&CHooks>,
    callback: Callback,
    context: *mut c_void,
    id: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    status(|| {
        let (hooks, callback) = (required(hooks, "hooks")?, required(callback, "callback")?);
        let (id, context) = (required(id, "id")?, Context::new(context));
        id.write(hooks.0.subscribe(move |event| callback(&Change::from(event), context.get()))?.0);
        Ok(())
    })
}

/// Removes a callback. Once this returns, no other thread is running it, and none will.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_unsubscribe(hooks: Option<&CHooks>, id: u64) -> c_int {
    status(|| Ok(required(hooks, "hooks")?.0.unsubscribe(SubscriberId(id))?))
}

/// Tells every subscriber of each watched range that has changed.
///
/// With nothing to tell, it makes no system call and takes no lock.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_drain(hooks: Option<&CHooks>) -> c_int {
    if hooks.is_some_and(|hooks| !hooks.0.changed()) {
        return 0;
    }
    status(|| Ok(required(hooks, "hooks")?.0.drain()?))
}

/// Like a drain, but always asks the device. Call it when the descriptor polls readable.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_process(hooks: Option<&CHooks>) -> c_int {
    status(|| Ok(required(hooks, "hooks")?.0.process()?))
}

/// Returns a descriptor that polls readable when there is something to process.
///
/// Do not read or close it.
#[no_mangle]
pub extern "C" fn ummunotify_hooks_fd(hooks: Option<&CHooks>) -> c_int {
    value(|| {
        let hooks = &required(hooks, "hooks")?.0;
        descriptor(hooks.fd(), hooks.unavailable().as_ref())
    })
}

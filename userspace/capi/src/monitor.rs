//! The monitor.

use crate::{
    boundary::{create, destroy, range, required, status, value},
    change::{Callback, Change},
};
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    os::fd::AsRawFd,
};
use ummunotify::Monitor;

/// The header's inline `ummunotify_changed` reads `words`, so their place is part of the ABI.
#[repr(C)]
pub struct CMonitor {
    words: [*const u64; 2],
    inner: Monitor,
}

/// Opens /dev/ummunotify. Each monitor has its own ranges and changes.
///
/// Errors: -ENODEV if the module is not loaded, -EACCES if the device is denied.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_open(out: Option<&mut MaybeUninit<*mut CMonitor>>) -> c_int {
    create(out, || {
        let inner = Monitor::open()?;
        Ok(Box::into_raw(Box::new(CMonitor { words: inner.raw_words().into(), inner })))
    })
}

/// Ends every watch, and frees the monitor. Null is allowed.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_close(monitor: Option<Box<CMonitor>>) {
    destroy(monitor);
}

/// Watches a range under `cookie`, until it is deregistered. Call it before pinning.
///
/// Errors: -EINVAL for a bad range, -EEXIST if the cookie is in use, -ENOSPC at the limit.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_register(
    monitor: Option<&CMonitor>,
    address: *const c_void,
    length: usize,
    cookie: u64,
) -> c_int {
    status(|| Ok(required(monitor, "monitor")?.inner.register(range(address, length)?, cookie)?))
}

/// Stops watching, and drops the cookie's undelivered change.
///
/// Errors: -ENOENT for an unknown cookie.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_deregister(monitor: Option<&CMonitor>, cookie: u64) -> c_int {
    status(|| Ok(required(monitor, "monitor")?.inner.deregister(cookie)?))
}

/// `ummunotify_changed` as a function, for other languages. Returns 1 or 0.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_changed(monitor: Option<&CMonitor>) -> c_int {
    let changed = monitor.map(|monitor| monitor.inner.changed().into());
    changed.unwrap_or_else(|| value(|| required(None, "monitor")))
}

/// Calls `callback` for every pending change, after any other thread's call has finished.
///
/// The callback may register and deregister. Errors: -EDEADLK from inside a callback.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_process(
    monitor: Option<&CMonitor>,
    callback: Callback,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let (monitor, callback) = (required(monitor, "monitor")?, required(callback, "callback")?);
        Ok(monitor.inner.process(|event| callback(&Change::from(&event), context))?)
    })
}

/// Returns a descriptor that polls readable when there is something to process.
///
/// Do not read or close it.
#[no_mangle]
pub extern "C" fn ummunotify_monitor_fd(monitor: Option<&CMonitor>) -> c_int {
    value(|| {
        let monitor = &required(monitor, "monitor")?.inner;
        Ok(monitor.check_process().map(|()| monitor.as_raw_fd())?)
    })
}

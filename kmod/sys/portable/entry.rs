// SPDX-License-Identifier: GPL-2.0

//! What the shim calls. It passes only pointers that are valid during the call.

#![allow(improper_ctypes_definitions)] // C only keeps and returns the pointers to our types.

use super::{boxed, ffi, Arc, Box};
use crate::{
    quota::Quotas,
    settings::Settings,
    sys::{opened::Opened, user::Writer, Error, Invalidation, Kind, PageTables},
    watcher::Watcher,
};
use core::{
    ffi::{c_char, c_int, c_long, CStr},
    ptr::{self, NonNull},
};

/// Returns why the module must not load, or null.
#[no_mangle]
extern "C" fn umn_rs_objection(settings: &Settings) -> *const c_char {
    settings.objection().map_or(ptr::null(), CStr::as_ptr)
}

/// What all files share, from loading until unloading.
struct Module(Arc<Quotas>);

/// `memory` is the node's, in bytes. Returns null if there is none to spare.
#[no_mangle]
extern "C" fn umn_rs_load(settings: &Settings, memory: usize) -> *mut Module {
    let module = Quotas::new(settings.limits(memory)).and_then(|quotas| boxed(Module(quotas)));
    module.map_or(ptr::null_mut(), Box::into_raw)
}

/// # Safety
///
/// `module` must come from `umn_rs_load`, and must not be used again.
#[no_mangle]
unsafe extern "C" fn umn_rs_unload(module: *mut Module) {
    // SAFETY: It came from `Box::into_raw`, and the caller gives it up.
    drop(unsafe { Box::from_raw(module) });
}

#[no_mangle]
extern "C" fn umn_rs_open(module: &Module, is_read_only: bool, out: &mut *mut Opened) -> c_int {
    let opened = Opened::new(&module.0, is_read_only).map(|opened| *out = Box::into_raw(opened));
    Error::status(opened.map(|()| 0)) as c_int
}

/// # Safety
///
/// `opened` must come from `umn_rs_open`, and must not be used again.
#[no_mangle]
unsafe extern "C" fn umn_rs_release(opened: *mut Opened) {
    // SAFETY: It came from `Box::into_raw`, and the caller gives it up.
    drop(unsafe { Box::from_raw(opened) });
}

#[no_mangle]
extern "C" fn umn_rs_flush(opened: &Opened) {
    opened.file.flush();
}

#[no_mangle]
extern "C" fn umn_rs_ioctl(opened: &Opened, command: u32, arg: usize) -> c_long {
    Error::status(opened.file.ioctl(command, arg).map(|()| 0)) as c_long
}

#[no_mangle]
extern "C" fn umn_rs_read(opened: &Opened, buffer: usize, len: usize, may_block: bool) -> c_long {
    Error::status(opened.file.read(Writer::new(buffer, len), may_block)) as c_long
}

#[no_mangle]
extern "C" fn umn_rs_check_mmap(
    opened: &Opened,
    offset: usize,
    pages: usize,
    is_shared: bool,
) -> c_int {
    Error::status(opened.file.check_mmap(offset, pages, is_shared).map(|()| 0)) as c_int
}

#[no_mangle]
extern "C" fn umn_rs_is_readable(opened: &Opened) -> bool {
    opened.file.is_readable()
}

#[no_mangle]
extern "C" fn umn_rs_counter_page(opened: &Opened) -> NonNull<ffi::umn_counter_page> {
    opened.counter.raw()
}

/// # Safety
///
/// `out` must be the file that procfs is filling.
#[no_mangle]
unsafe extern "C" fn umn_rs_fdinfo(opened: &Opened, out: *mut ffi::seq_file) {
    // SAFETY: The caller answers for `out`, and `key` is a C string.
    let show = |key: &CStr, value| unsafe { ffi::umn_show(out, key.as_ptr(), value) };
    opened.file.fdinfo(show);
}

/// # Safety
///
/// Only for a notifier of `mm` to call.
#[no_mangle]
unsafe extern "C" fn umn_rs_start(
    watcher: &Watcher,
    key: usize,
    start: usize,
    end: usize,
    kind: Kind,
    mm: *mut ffi::mm_struct,
) {
    if let Some(invalidation) = Invalidation::new(key, start, end, kind) {
        // SAFETY: We are inside one of its notifiers.
        watcher.start(&invalidation, unsafe { PageTables::new(mm.cast()) });
    }
}

#[no_mangle]
extern "C" fn umn_rs_end(watcher: &Watcher, key: usize, start: usize, end: usize, kind: Kind) {
    if !watcher.end_alone(key) {
        end_among_others(watcher, key, start, end, kind);
    }
}

/// Apart, so that the usual case needs no stack frame.
#[inline(never)]
fn end_among_others(watcher: &Watcher, key: usize, start: usize, end: usize, kind: Kind) {
    if let Some(invalidation) = Invalidation::new(key, start, end, kind) {
        watcher.end(&invalidation);
    }
}

/// # Safety
///
/// `watcher` must be that of a link which is being freed.
#[no_mangle]
unsafe extern "C" fn umn_rs_forget(watcher: *const Watcher) {
    // SAFETY: The link owned this reference.
    drop(unsafe { Arc::from_raw(watcher) });
}

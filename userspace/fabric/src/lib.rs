//! Imports the kernel monitor into libfabric, by a call or under `LD_PRELOAD`.
//!
//! Nothing runs until the process calls into libfabric, and the library does not link against it.

mod ffi;
mod import;
mod libfabric;
mod subscriptions;

use std::{
    ffi::{c_char, c_int, c_void, CStr},
    io::Write,
    panic::catch_unwind,
    sync::OnceLock,
};

/// Prints one line with one write, so that the lines of a job's ranks do not mix.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("ummunotify: {message}\n").as_bytes());
}

/// Makes libfabric's registration caches use the kernel monitor. Call it before opening a domain.
///
/// Returns 0, or a negative errno value after printing the reason and leaving libfabric as it
/// was. Later calls repeat the result in silence.
#[no_mangle]
pub extern "C" fn ummunotify_fabric_install() -> c_int {
    static RESULT: OnceLock<c_int> = OnceLock::new();
    *RESULT.get_or_init(|| match catch_unwind(import::install) {
        Ok(Ok(())) => 0,
        Ok(Err(refusal)) => {
            say(&format!("libfabric keeps its own memory monitor: {}", refusal.reason));
            -refusal.errno
        }
        Err(_) => -libc::ENOTRECOVERABLE,
    })
}

/// Every domain comes from a fabric, so this is early enough. `fi_fabric2` calls it too.
///
/// # Safety
///
/// As for libfabric's.
#[no_mangle]
pub unsafe extern "C" fn fi_fabric(
    attr: *mut c_void,
    fabric: *mut *mut c_void,
    context: *mut c_void,
) -> c_int {
    ummunotify_fabric_install();
    // SAFETY: We pass on what our caller gave us.
    libfabric::find().map_or(-libc::ENOSYS, |real| unsafe { (real.fabric)(attr, fabric, context) })
}

/// libfabric takes only one import, and Open MPI would fail if its own came second. So once ours
/// is in, `"mr_cache"` looks unsupported, as in old releases, which callers have to allow for.
///
/// # Safety
///
/// As for libfabric's.
#[no_mangle]
pub unsafe extern "C" fn fi_open(
    version: u32,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    fid: *mut *mut ffi::Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric, too, takes it for a string.
    let wanted = unsafe { CStr::from_ptr(name) }.to_bytes();
    if wanted.eq_ignore_ascii_case(ffi::MR_CACHE.to_bytes()) && ummunotify_fabric_install() == 0 {
        return -libc::ENOSYS;
    }
    let Some(open) = libfabric::find().and_then(|real| real.open) else { return -libc::ENOSYS };
    // SAFETY: We pass on what our caller gave us.
    unsafe { open(version, name, attr, attr_len, flags, fid, context) }
}

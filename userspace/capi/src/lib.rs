//! The C library. Its doc comments become `include/ummunotify.h`, so they speak of C.
//!
//! Pointers arrive as `Option<&T>` and `Option<Box<T>>`, which have the ABI of a C pointer and
//! cannot be used without a check for null. The header states the rest of the contract.

pub mod backend;
mod boundary;
mod cache;
mod change;
pub mod create;
mod handle;
mod hooks;
mod monitor;

use std::ffi::c_char;

/// The library's version, such as "1.2.3".
#[no_mangle]
pub extern "C" fn ummunotify_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

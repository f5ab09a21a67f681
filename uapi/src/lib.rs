//! The raw interface of `/dev/ummunotify`, as in `<linux/ummunotify.h>`.
//!
//! Programs usually want the `ummunotify` crate, which wraps it.
#![no_std]

// The kernel module compiles this same file.
mod abi;

pub use abi::*;

//! Makes the registration caches of unmodified UCX, Open MPI and libfabric hear the kernel module.
//!
//! This code is a guest in someone else's process. It must never break a program that ran without
//! it, and never let a user believe in protection that they do not have. So it links against none
//! of those libraries, finds each real function for its caller's scope, stands aside loudly for a
//! release that it does not know, and does nothing until a transport calls it.
//!
//! `entry.c` has the exported symbols, and the `ummunotify` command uses what is public here.

mod fabric;
mod guest;
mod hook_log;
mod loader;
mod ompi;
pub mod releases;
mod ucx;
mod unreached;
mod verbs;
pub mod verdict;
mod watches;

/// The constructor of `libummunotify-preload.so`.
#[no_mangle]
extern "C" fn ummunotify_rs_start() {
    verdict::enable();
}

/// The destructor of `libummunotify-preload.so`.
#[no_mangle]
extern "C" fn ummunotify_rs_finish() {
    guest::politely(|| {
        unreached::look();
        verdict::conclude();
    });
}

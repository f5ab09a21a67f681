//! Gives unmodified UCX, Open MPI and libfabric their registration caches back, and keeps them fresh.
//!
//! The launcher has made the job safe, by switching those caches off in its environment. This code
//! adds speed. Each library asks for its [`switches`], and is told "on" only if one of the
//! [`adapters`] is sure to be able to [`watch`] its cache. Otherwise its pins are served by our own
//! cache, under [`verbs`]. [`claims`] records which it is, and [`follow`] takes all of this into the
//! programs that the job starts.
//!
//! It is a guest in someone else's process, and [`host`] has its manners. It must never break a
//! program that ran without it, and never let a user believe in protection that they do not have.
//! `entry.c` has the exported symbols.
#![allow(rustdoc::private_intra_doc_links)]

mod adapters;
mod claims;
mod follow;
mod host;
mod switches;
mod unreached;
mod verbs;
mod watch;
mod windows;

use ummunotify_stacks::{
    verdict::{self, job},
    STACKS,
};

/// The library's constructor. Those of other libraries can call us before it has run.
#[no_mangle]
extern "C" fn ummunotify_rs_start() {
    host::politely(|| {
        verdict::is_standard_error_intact();
        switches::prepare();
        follow::prepare();
    });
}

/// The library's destructor.
#[no_mangle]
extern "C" fn ummunotify_rs_finish() {
    host::politely(|| {
        // Most of a job's processes are small helpers, which should touch as little of us as they can.
        let libraries = STACKS.map(|stack| stack.library.unwrap_or("libibverbs"));
        let is_of_note = verdict::has_findings() || host::Object::any_mentions(&libraries);
        if !(is_of_note || job::is_launched_process()) || !host::is_active() {
            return;
        }
        watch::Watcher::get().inspect(|watcher| watcher.finish());
        unreached::report();
        verbs::add_up();
        // The helpers that a program starts have nothing to say, and neither have its forked children.
        if verdict::has_findings() {
            verdict::conclude();
        } else if job::is_launched_process() {
            verbs::report_unseen_pins();
            verdict::conclude();
        }
    });
}

//! Gives unmodified UCX, Open MPI and libfabric their registration caches back, and keeps them fresh.
//!
//! The launcher has made the job safe, by switching those caches off in its environment. Each library asks
//! for its [`switches`], and is told "on" only if one of the [`adapters`] can keep its cache fresh.
//! [`instances`] records what has become of each cache. [`verbs`] sees every registration, [`pins`] has the
//! table of them, and [`diagnose`] tells the user what has happened to them. [`follow`] takes all of this
//! into the programs that the job starts.
//!
//! It runs in someone else's process, which [`host`] deals with. It must never break a program that
//! ran without it, and never let a user believe in protection that they do not have. `entry.c` has the
//! exported symbols.
#![allow(rustdoc::private_intra_doc_links)]

mod adapters;
mod diagnose;
mod follow;
mod host;
mod instances;
mod pins;
mod switches;
mod unreached;
mod verbs;

use ummunotify_launch::job;
use ummunotify_report::verdict;

/// Whether a stack's library or libibverbs is loaded. It takes no lock, and makes no system call.
///
/// # Safety
///
/// No object may be unloaded meanwhile, as none is during the loader's constructors and destructors.
unsafe fn has_a_transport() -> bool {
    let is_a_transport = |name: &[u8]| {
        let name = &name[memchr::memrchr(b'/', name).map_or(0, |at| at + 1)..];
        let libraries = ummunotify_stacks::STACKS.iter().filter_map(|stack| stack.library);
        libraries.chain(["libibverbs"]).any(|library| name.starts_with(library.as_bytes()))
    };
    // SAFETY: Our caller promises that.
    unsafe { host::Link::all() }.any(|link| is_a_transport(link.name().to_bytes()))
}

/// The library's constructor. Those of other libraries can call us before it has run.
#[no_mangle]
extern "C" fn ummunotify_rs_start() {
    follow::remember_the_job();
    // SAFETY: This is a constructor.
    if unsafe { has_a_transport() } {
        host::keeping_errno(verdict::is_standard_error_intact);
    }
}

/// The library's destructor. A process that has loaded no transport does nothing, unless the user has asked
/// for a record of it, or requires its protection.
#[no_mangle]
extern "C" fn ummunotify_rs_finish() {
    // SAFETY: This is a destructor.
    if verdict::has_findings() || follow::wants_a_verdict() || unsafe { has_a_transport() } {
        host::preserving_thread_state(conclude);
    }
}

fn conclude() {
    if !host::is_active() {
        return;
    }
    pins::Watcher::get().inspect(|watcher| watcher.finish());
    unreached::report();
    adapters::replaced::add_up();
    // The helpers that a program starts have nothing to say, and neither have its forked children.
    if verdict::has_findings() {
        verdict::conclude();
    } else if job::is_launched_process() {
        verbs::report_unseen_pins();
        verdict::conclude();
    }
}

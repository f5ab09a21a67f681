//! Hears of MPI's windows from `entry.c`. A peer has a window's key, so it cannot be refreshed.
//!
//! A window is known by the low half of its handle, which is an integer in MPICH and a pointer in
//! Open MPI.

use crate::{
    host::{is_active, politely},
    verbs,
    watch::{Guard, Watcher},
};
use ummunotify_stacks::report::Holder;

fn guard() -> Option<&'static Guard> {
    Watcher::get()?.holder(Holder::Window)
}

#[no_mangle]
extern "C" fn ummunotify_rs_window_has(window: u32, start: usize, len: usize) {
    politely(|| {
        // In a process that pins nothing, the CPU does a peer's copying.
        let has_pins = verbs::has_seen_a_pin() || Watcher::get().is_some_and(Watcher::has_watches);
        if len != 0 && has_pins && is_active() {
            let (key, range) = ((window as usize, start), start..start.saturating_add(len));
            Guard::for_holder(Holder::Window).inspect(|it| it.hold(key, range));
        }
    });
}

#[no_mangle]
extern "C" fn ummunotify_rs_window_loses(window: u32, start: usize) {
    guard().inspect(|guard| politely(|| guard.let_go((window as usize, start))));
}

#[no_mangle]
extern "C" fn ummunotify_rs_window_ends(window: u32) {
    guard().inspect(|guard| politely(|| guard.let_all_go(window as usize)));
}

#[no_mangle]
extern "C" fn ummunotify_rs_window_opens(window: u32) {
    let suspicious = guard().filter(|guard| !guard.is_open());
    suspicious.inspect(|guard| politely(|| guard.note_exposure(window as usize)));
}

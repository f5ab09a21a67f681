//! Manners towards the process that we were loaded into.

use nix::errno::Errno;
use std::{
    io::Write,
    sync::{Mutex, MutexGuard, PoisonError},
};
pub(crate) use ummunotify::uncancelled;

/// Runs our own work so that the program notices nothing of it. `errno` is kept, and a
/// `pthread_cancel` is put off, since it would unwind through Rust frames and abort.
pub(crate) fn politely<R>(work: impl FnOnce() -> R) -> R {
    let errno = Errno::last_raw();
    let result = uncancelled(work);
    Errno::set_raw(errno);
    result
}

/// Nothing here panics with a lock held, and a panic would end the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints one line with one write, so that the lines of a job's ranks do not mix. Paths and names
/// come from outside, so their control characters are escaped.
pub(crate) fn say(message: &str) {
    let tame = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let line = format!("ummunotify: {}\n", String::from_iter(message.chars().map(tame)));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

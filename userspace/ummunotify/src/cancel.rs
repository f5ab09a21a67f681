//! Keeps `pthread_cancel` out of our frames.

use std::ffi::c_int;

extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}
const PTHREAD_CANCEL_DISABLE: c_int = 1;

/// Puts off a deferred `pthread_cancel` until after `work`, which must not unwind. A cancellation
/// would unwind through Rust frames, and abort the process.
#[doc(hidden)]
pub fn uncancelled<R>(work: impl FnOnce() -> R) -> R {
    let mut old = 0;
    // SAFETY: The state is valid, and so is the pointer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
    let result = work();
    // SAFETY: As above.
    unsafe { pthread_setcancelstate(old, &mut old) };
    result
}

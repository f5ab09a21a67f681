//! Turns errors and panics into an errno value and a message, and puts off `pthread_cancel`.

use std::{
    cell::Cell,
    ffi::{c_char, c_int, c_void},
    io::Write,
    mem::MaybeUninit,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    panic::{catch_unwind, AssertUnwindSafe},
};
use ummunotify::{uncancelled, Error};

thread_local! {
    /// It has no destructor, so it works while a thread exits, and after `dlclose`.
    static MESSAGE: Cell<[u8; 256]> = const { Cell::new([0; 256]) };
}

pub(crate) struct Failure {
    errno: c_int,
    message: String,
}

impl Failure {
    pub(crate) fn invalid(message: String) -> Self {
        Self { errno: libc::EINVAL, message }
    }

    #[cold]
    fn report(self) -> c_int {
        let mut text = [0; 256];
        // A longer message is cut short.
        let _ = (&mut text[..255]).write(self.message.as_bytes());
        MESSAGE.set(text);
        -self.errno
    }
}

impl From<&Error> for Failure {
    #[cold]
    fn from(error: &Error) -> Self {
        Self { errno: error.errno(), message: error.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Runs the body of a function that returns a value, or a negative errno.
#[inline(always)]
pub(crate) fn value(body: impl FnOnce() -> Result<c_int>) -> c_int {
    let panicked = |_| {
        let message = "a bug in libummunotify: see the panic message on standard error".into();
        Err(Failure { errno: libc::ENOTRECOVERABLE, message })
    };
    let result = uncancelled(|| catch_unwind(AssertUnwindSafe(body)));
    result.unwrap_or_else(panicked).unwrap_or_else(Failure::report)
}

/// Runs the body of a function that returns 0, or a negative errno.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    value(|| body().map(|()| 0))
}

/// Runs a destructor.
#[inline(always)]
pub(crate) fn destroy<T>(object: T) {
    let _ = uncancelled(|| catch_unwind(AssertUnwindSafe(|| drop(object))));
}

#[inline]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::invalid(format!("`{name}` is a null pointer")))
}

/// Stores what `make` returns in `out`, or else a null pointer.
#[inline]
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<*mut T>,
) -> c_int {
    status(|| {
        let out = required(out, "out")?.write(std::ptr::null_mut());
        *out = make()?;
        Ok(())
    })
}

#[inline]
pub(crate) fn range(address: *const c_void, length: usize) -> Result<Range<usize>> {
    let start = address as usize;
    let end = start.checked_add(length).ok_or(Error::BadRange(start..usize::MAX))?;
    Ok(start..end)
}

/// The descriptor, or else the reason why there is none.
pub(crate) fn descriptor(fd: Option<BorrowedFd<'_>>, reason: Option<&Error>) -> Result<c_int> {
    fd.map(|fd| fd.as_raw_fd()).ok_or_else(|| reason.unwrap_or(&Error::NotLoaded).into())
}

/// The pointer that a caller wants handed back to its callbacks.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Context(*mut c_void);

// SAFETY: We never look behind it, and the header says that callbacks run on any thread.
unsafe impl Send for Context {}
// SAFETY: As above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(&self) -> *mut c_void {
        self.0
    }
}

/// Why this thread's last failed call failed, with the cure if there is one.
///
/// It is never null. The text is valid until the thread's next failed call, or its end.
#[no_mangle]
pub extern "C" fn ummunotify_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message() -> String {
        std::ffi::CStr::from_bytes_until_nul(&MESSAGE.get()).unwrap().to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("on purpose")), -libc::ENOTRECOVERABLE);
        assert!(message().contains("a bug"));
    }

    #[test]
    fn a_long_message_is_cut_and_terminated() {
        assert_eq!(status(|| Err(Failure::invalid("x".repeat(1000)))), -libc::EINVAL);
        assert_eq!(message().len(), 255);
    }
}

//! Starts the threads of a library, so that its program does not notice them.
//!
//! The standard library's way would call the loader, whose lock the program may be holding, and would not
//! allow for the program's thread-local variables, which come out of each stack.

use nix::sys::signal::{SigSet, SigmaskHow};
use std::{
    ffi::{c_int, c_void, CStr},
    io,
    mem::MaybeUninit,
    panic::{catch_unwind, AssertUnwindSafe},
    ptr,
};

/// Every copy of this library gives its threads this name.
pub(crate) const NAME: &CStr = c"ummunotify";

/// Under `mlockall`, all of a stack counts against the memlock limit.
const STACK_BYTES: usize = 256 << 10;

/// A thread that blocks all signals. Dropping this detaches it.
#[doc(hidden)]
pub struct Thread(libc::pthread_t);

/// What the thread-local variables of all loaded objects take.
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: The loader lends us a description with that many headers, and our own pointer.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            let locals = headers.iter().filter(|header| header.p_type == libc::PT_TLS);
            *sum.cast::<u64>() += locals.map(|it| it.p_memsz + it.p_align).sum::<u64>();
        }
        0
    }
    // Only the objects that were loaded at the start take room on the stack, so one count is enough.
    static BYTES: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    let mut sum = BYTES.load(std::sync::atomic::Ordering::Relaxed);
    if sum == 0 {
        // SAFETY: `add` takes the pointer for what it is.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
        BYTES.store(sum, std::sync::atomic::Ordering::Relaxed);
    }
    sum as usize
}

impl Thread {
    /// Starts it. A panic ends only that thread.
    pub fn spawn<F: FnOnce() + Send + 'static>(body: F) -> io::Result<Self> {
        extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
            // SAFETY: The name is short enough, and the pointer is the box from below.
            let body = unsafe {
                libc::pthread_setname_np(libc::pthread_self(), NAME.as_ptr());
                Box::from_raw(body.cast::<F>())
            };
            let _ = catch_unwind(AssertUnwindSafe(body));
            ptr::null_mut()
        }
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let body = Box::into_raw(Box::new(body));
        // SAFETY: The attributes are initialised first. The box goes to the thread, or else is freed here.
        let status = unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(
                attributes.as_mut_ptr(),
                STACK_BYTES + thread_local_bytes(),
            );
            let status =
                libc::pthread_create(&mut thread, attributes.as_ptr(), run::<F>, body.cast());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            (status != 0).then(|| drop(Box::from_raw(body)));
            status
        };
        let _ = mask.thread_set_mask();
        (status == 0).then(|| Self(thread)).ok_or_else(|| io::Error::from_raw_os_error(status))
    }

    /// Waits for it to end, unless it is the calling thread.
    pub(crate) fn join(self) {
        // SAFETY: It has been neither joined nor detached. Joining itself is an error that does nothing.
        if unsafe { libc::pthread_join(self.0, ptr::null_mut()) } == 0 {
            std::mem::forget(self);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: It has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

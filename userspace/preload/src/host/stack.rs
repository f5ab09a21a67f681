//! Gives our work a stack of its own where the caller's is small, as that of a user-level thread is.

use super::page_size;
use std::{
    cell::Cell,
    mem::MaybeUninit,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::*},
};

/// What our work may need, with the loader's and the transports' functions that it calls.
const NEEDED: usize = 128 << 10;

/// The size of each stack of ours.
pub(crate) const BYTES: usize = 2 * NEEDED;

thread_local! {
    /// The stack pointers at which there is enough room. They are unknown while both are 0.
    static ROOMY: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
}

/// The addresses of stacks that nobody is using, or 0.
static SPARES: [AtomicUsize; 8] = [const { AtomicUsize::new(0) }; 8];

/// Maps `len` bytes whose first page is a guard. Returns their address.
pub(crate) fn map(len: usize) -> Option<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: A new mapping disturbs nothing. The raw calls keep us out of the transports' hooks.
    unsafe {
        let start =
            libc::syscall(libc::SYS_mmap, 0, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        (start != -1)
            .then(|| libc::syscall(libc::SYS_mprotect, start, page_size(), libc::PROT_NONE))?;
        Some(start as usize)
    }
}

/// # Safety
///
/// It must come from [`map`], and must not be used again.
pub(crate) unsafe fn unmap(start: usize, len: usize) {
    // SAFETY: Our caller promises that.
    unsafe { libc::syscall(libc::SYS_munmap, start, len) };
}

/// `work` must not unwind.
#[inline(always)]
pub(super) fn with_room<R>(work: impl FnOnce() -> R) -> R {
    /// It keeps the work's frame out of its caller's.
    #[inline(never)]
    fn call<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    let ([low, high], here) = (ROOMY.get(), 0u8);
    if (low..high).contains(&(&raw const here).addr()) {
        return call(work);
    }
    let (mut work, mut result) = (Some(work), MaybeUninit::uninit());
    on_our_stack(&mut || _ = work.take().map(|work| result.write(call(work))));
    // SAFETY: That has called the closure, which has written it.
    unsafe { result.assume_init() }
}

/// Calls `work` once.
#[cold]
#[inline(never)]
fn on_our_stack(work: &mut dyn FnMut()) {
    let spare = SPARES.iter().map(|it| it.swap(0, Acquire)).find(|&start| start != 0);
    let Some(start) = spare.or_else(|| map(BYTES)) else { return work() };
    let run = || {
        let theirs = ROOMY.replace([start, start + BYTES]);
        let theirs = if theirs == [0; 2] { of_this_thread() } else { theirs };
        work();
        ROOMY.set(theirs);
    };
    // SAFETY: The stack is aligned, and ours alone until we give it up. Nothing here unwinds.
    unsafe {
        psm::on_stack(start as *mut u8, BYTES, run);
        if !SPARES.iter().any(|it| it.compare_exchange(0, start, Release, Relaxed).is_ok()) {
            unmap(start, BYTES);
        }
    }
}

fn of_this_thread() -> [usize; 2] {
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: The attributes are used only if the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    [start.addr() + NEEDED, start.addr() + len]
}

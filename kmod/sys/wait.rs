// SPDX-License-Identifier: GPL-2.0

//! Sleeping in a way that a fatal signal can end, which `CondVar` and `Mutex` do not offer.

use kernel::{
    bindings,
    ffi::c_int,
    prelude::*,
    sync::{LockClassKey, Mutex, MutexGuard},
    task::{TASK_INTERRUPTIBLE, TASK_NORMAL},
    types::Opaque,
};

/// Which signals end a sleep.
#[derive(Clone, Copy)]
pub(crate) enum Sleep {
    /// Any signal, with `ERESTARTSYS`.
    Interruptible,
    /// Only a fatal one, with `EINTR`.
    Killable,
}

/// A C wait queue.
///
/// # Invariants
///
/// `head` is initialised.
#[pin_data]
pub(crate) struct WaitQueue {
    #[pin]
    head: Opaque<bindings::wait_queue_head>,
}

// SAFETY: A wait queue belongs to no thread.
unsafe impl Send for WaitQueue {}
// SAFETY: A wait queue has its own lock.
unsafe impl Sync for WaitQueue {}

impl WaitQueue {
    pub(crate) fn new(name: &'static CStr, key: Pin<&'static LockClassKey>) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes, and `name` and `key` live for ever.
            head <- Opaque::ffi_init(|slot| unsafe {
                bindings::__init_waitqueue_head(slot, name.as_char_ptr(), key.as_ptr())
            }),
        })
    }

    /// Sleeps until `done` returns true. `done` must not sleep.
    pub(crate) fn wait_until(&self, sleep: Sleep, done: impl Fn() -> bool) -> Result {
        let (state, error) = match sleep {
            Sleep::Interruptible => (TASK_INTERRUPTIBLE, ERESTARTSYS),
            Sleep::Killable => (bindings::TASK_KILLABLE as c_int, EINTR),
        };
        let entry = Opaque::<bindings::wait_queue_entry>::uninit();
        // SAFETY: `entry` is valid for writes.
        unsafe { bindings::init_wait_entry(entry.get(), 0) };
        let result = loop {
            // SAFETY: Both are initialised, and `entry` stays in place until `finish_wait`.
            let signal = unsafe { bindings::prepare_to_wait_event(self.raw(), entry.get(), state) };
            if done() {
                break Ok(());
            }
            if signal != 0 {
                break Err(error);
            }
            // SAFETY: No preconditions in process context.
            unsafe { bindings::schedule() };
        };
        // SAFETY: Both are initialised.
        unsafe { bindings::finish_wait(self.raw(), entry.get()) };
        result
    }

    /// Wakes every waiter. Waiters must check their condition under the lock that it was changed
    /// under: one that missed the change has then joined the queue visibly to us.
    #[inline]
    pub(crate) fn wake_all(&self) {
        // SAFETY: The head is initialised, by the type invariant.
        let list = unsafe { &raw mut (*self.raw()).head };
        // SAFETY: As above. This is `waitqueue_active`, whose `READ_ONCE` may race with waiters.
        if unsafe { (&raw const (*list).next).read_volatile() } != list {
            // SAFETY: As above.
            unsafe { bindings::__wake_up(self.raw(), TASK_NORMAL, 0, core::ptr::null_mut()) };
        }
    }

    pub(super) fn raw(&self) -> *mut bindings::wait_queue_head {
        self.head.get()
    }
}

/// Locks `mutex`, or fails with `EINTR` on a fatal signal.
///
/// Its holder may be in a page fault that userspace serves, for as long as userspace likes. A
/// plain wait behind it could not be killed, and would trip the hung task detector.
#[inline]
pub(crate) fn lock_killable<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    // `Lock` is `repr(C)`, and its first field is the C lock.
    let raw: *mut bindings::mutex = core::ptr::from_ref(mutex).cast_mut().cast();
    #[cfg(not(CONFIG_DEBUG_LOCK_ALLOC))]
    // SAFETY: `raw` points to an initialised mutex.
    let status = unsafe { bindings::mutex_lock_killable(raw) };
    #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
    // SAFETY: `raw` points to an initialised mutex.
    let status = unsafe { bindings::_mutex_lock_killable(raw, 0, core::ptr::null_mut()) };
    if status != 0 {
        return Err(EINTR);
    }
    // SAFETY: We have just taken the lock.
    Ok(unsafe { MutexGuard::new(mutex, ()) })
}

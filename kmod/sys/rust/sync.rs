// SPDX-License-Identifier: GPL-2.0

//! Locks, and sleeping in a way that a fatal signal can end, which the `kernel` crate lacks.

use crate::sys::{Error, Result, Sleep};
use core::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    pin::Pin,
};
use kernel::{
    alloc::{flags::GFP_KERNEL_ACCOUNT, KBox},
    bindings,
    ffi::c_int,
    init::InPlaceInit,
    new_mutex, new_spinlock,
    str::CStrExt,
    sync::MutexGuard,
    task::{TASK_INTERRUPTIBLE, TASK_NORMAL},
    types::Opaque,
};
use pin_init::{pin_data, pin_init, PinInit};

pub(crate) use kernel::sync::SpinLockGuard as SpinGuard;

fn pinned<T>(init: impl PinInit<T>) -> Result<Pin<KBox<T>>> {
    KBox::pin_init(init, GFP_KERNEL_ACCOUNT).or(Err(Error::ENOMEM))
}

/// A lock that never sleeps. Nothing may sleep while it is held.
pub(crate) struct SpinLock<T>(Pin<KBox<kernel::sync::SpinLock<T>>>);

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        pinned(new_spinlock!(value, "ummunotify state")).map(Self)
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        self.0.lock()
    }
}

/// A lock whose holder may sleep.
///
/// # Invariants
///
/// Only the holder of `lock` reaches `value`.
pub(crate) struct Mutex<T> {
    lock: Pin<KBox<kernel::sync::Mutex<()>>>,
    value: UnsafeCell<T>,
}

// SAFETY: The lock hands its value to one thread at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

// The C lock fills the whole of a Rust one with no data, and so is at its start.
kernel::static_assert!(size_of::<kernel::sync::Mutex<()>>() == size_of::<bindings::mutex>());

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        let lock = pinned(new_mutex!((), "ummunotify regions"))?;
        Ok(Self {
            lock,
            value: UnsafeCell::new(value),
        })
    }

    /// Fails with `EINTR` on a fatal signal.
    ///
    /// The holder may be in a page fault that userspace serves, for as long as userspace likes. A
    /// plain wait behind it could not be killed, and would trip the hung task detector.
    #[inline]
    pub(crate) fn lock(&self) -> Result<Guard<'_, T>> {
        let raw: *mut bindings::mutex = core::ptr::from_ref(&*self.lock).cast_mut().cast();
        #[cfg(not(CONFIG_DEBUG_LOCK_ALLOC))]
        // SAFETY: By the assertion above, `raw` points to an initialised mutex.
        let status = unsafe { bindings::mutex_lock_killable(raw) };
        #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
        // SAFETY: By the assertion above, `raw` points to an initialised mutex.
        let status = unsafe { bindings::_mutex_lock_killable(raw, 0, core::ptr::null_mut()) };
        Error::check(status)?;
        // SAFETY: We have just taken the lock.
        let held = unsafe { MutexGuard::new(&self.lock, ()) };
        Ok(Guard {
            value: &self.value,
            _held: held,
        })
    }
}

/// # Invariants
///
/// `_held` holds the lock that guards `value`.
pub(crate) struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    _held: MutexGuard<'a, ()>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: We hold the lock, by the type invariant.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: We hold the lock, by the type invariant, and are borrowed exclusively.
        unsafe { &mut *self.value.get() }
    }
}

/// A wait queue in an allocation of its own.
pub(crate) struct WaitQueue(Pin<KBox<Waiters>>);

impl WaitQueue {
    pub(crate) fn new() -> Result<Self> {
        pinned(Waiters::new()).map(Self)
    }
}

impl Deref for WaitQueue {
    type Target = Waiters;

    fn deref(&self) -> &Waiters {
        &self.0
    }
}

/// A C wait queue.
///
/// # Invariants
///
/// The head is initialised.
#[pin_data]
pub(crate) struct Waiters {
    #[pin]
    head: Opaque<bindings::wait_queue_head>,
}

// SAFETY: A wait queue belongs to no thread.
unsafe impl Send for Waiters {}
// SAFETY: A wait queue has its own lock.
unsafe impl Sync for Waiters {}

impl Waiters {
    pub(super) fn new() -> impl PinInit<Self> {
        let (name, key) = (c"ummunotify", kernel::static_lock_class!());
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes, and `name` and `key` live for ever.
            head <- Opaque::ffi_init(move |slot| unsafe {
                bindings::__init_waitqueue_head(slot, name.as_char_ptr(), key.as_ptr())
            }),
        })
    }

    /// Sleeps until `done` returns true. `done` must not sleep.
    pub(crate) fn wait_until(&self, sleep: Sleep, done: impl Fn() -> bool) -> Result {
        let state = match sleep {
            Sleep::Interruptible => TASK_INTERRUPTIBLE,
            Sleep::Killable => bindings::TASK_KILLABLE as c_int,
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
                break Err(sleep.interruption());
            }
            // SAFETY: No preconditions in process context.
            unsafe { bindings::schedule() };
        };
        // SAFETY: Both are initialised.
        unsafe { bindings::finish_wait(self.raw(), entry.get()) };
        result
    }

    /// Wakes every waiter. The condition must have been changed under the lock that waiters check
    /// it under, or before a full barrier: one that missed it has then joined the queue visibly.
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

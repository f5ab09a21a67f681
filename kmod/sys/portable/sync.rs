// SPDX-License-Identifier: GPL-2.0

//! The kernel's locks and wait queues, which C allocates since their sizes depend on its options.

use super::{ffi, heap::Allocation};
use crate::sys::{Error, Result, Sleep};
use core::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

/// A C lock.
pub(crate) trait Raw {
    /// # Safety
    ///
    /// This task must hold `lock`.
    unsafe fn unlock(lock: NonNull<Self>);
}

impl Raw for ffi::spinlock {
    #[inline]
    unsafe fn unlock(lock: NonNull<Self>) {
        // SAFETY: The caller holds it.
        unsafe { ffi::umn_spin_unlock(lock) }
    }
}

impl Raw for ffi::mutex {
    #[inline]
    unsafe fn unlock(lock: NonNull<Self>) {
        // SAFETY: The caller holds it.
        unsafe { ffi::umn_mutex_unlock(lock) }
    }
}

/// # Invariants
///
/// `raw` is an initialised lock, and only its holder reaches `value`.
pub(crate) struct Lock<R, T> {
    raw: Allocation<R>,
    value: UnsafeCell<T>,
}

// SAFETY: A lock that is not borrowed is not held, and so belongs to no thread.
unsafe impl<R, T: Send> Send for Lock<R, T> {}
// SAFETY: The lock hands its value to one thread at a time.
unsafe impl<R, T: Send> Sync for Lock<R, T> {}

pub(crate) type SpinLock<T> = Lock<ffi::spinlock, T>;
pub(crate) type SpinGuard<'a, T> = Guard<'a, ffi::spinlock, T>;
pub(crate) type Mutex<T> = Lock<ffi::mutex, T>;

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Self {
            // SAFETY: The call returns a new lock from `kmalloc`.
            raw: unsafe { Allocation::adopt(ffi::umn_spin_new()) }?,
            value: UnsafeCell::new(value),
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        // SAFETY: The lock is initialised, by the type invariant.
        unsafe { ffi::umn_spin_lock(self.raw.get()) };
        Guard(self, PhantomData)
    }
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Self {
            // SAFETY: The call returns a new lock from `kmalloc`.
            raw: unsafe { Allocation::adopt(ffi::umn_mutex_new()) }?,
            value: UnsafeCell::new(value),
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<Guard<'_, ffi::mutex, T>> {
        // SAFETY: The lock is initialised, by the type invariant.
        Error::check(unsafe { ffi::umn_mutex_lock_killable(self.raw.get()) })?;
        Ok(Guard(self, PhantomData))
    }
}

/// # Invariants
///
/// This task holds the lock. The raw pointer in the marker keeps the guard from leaving it.
pub(crate) struct Guard<'a, R: Raw, T>(&'a Lock<R, T>, PhantomData<*mut ()>);

impl<R: Raw, T> Deref for Guard<'_, R, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: We hold the lock, by the type invariant.
        unsafe { &*self.0.value.get() }
    }
}

impl<R: Raw, T> DerefMut for Guard<'_, R, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: We hold the lock, by the type invariant, and are borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<R: Raw, T> Drop for Guard<'_, R, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: We hold the lock, by the type invariant.
        unsafe { R::unlock(self.0.raw.get()) }
    }
}

/// # Invariants
///
/// The head is initialised.
pub(crate) struct WaitQueue(Allocation<ffi::wait_queue_head>);

// SAFETY: A wait queue belongs to no thread.
unsafe impl Send for WaitQueue {}
// SAFETY: A wait queue has its own lock.
unsafe impl Sync for WaitQueue {}

impl WaitQueue {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: The call returns a new queue from `kmalloc`.
        unsafe { Allocation::adopt(ffi::umn_queue_new()) }.map(Self)
    }

    pub(crate) fn wait_until(&self, sleep: Sleep, done: impl Fn() -> bool) -> Result {
        let mut room = ffi::umn_waiter::default();
        let (waiter, is_killable) = (&raw mut room, sleep == Sleep::Killable);
        // SAFETY: `waiter` is valid for writes.
        unsafe { ffi::umn_waiter_init(waiter) };
        let result = loop {
            // SAFETY: Both are initialised, and `room` stays in place until the wait is finished.
            let has_signal = unsafe { ffi::umn_waiter_prepare(waiter, self.raw(), is_killable) };
            if done() {
                break Ok(());
            }
            if has_signal {
                break Err(sleep.interruption());
            }
            // SAFETY: No preconditions in process context.
            unsafe { ffi::umn_waiter_sleep() };
        };
        // SAFETY: Both are initialised.
        unsafe { ffi::umn_waiter_finish(waiter, self.raw()) };
        result
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        // SAFETY: The head is initialised, by the type invariant.
        unsafe { ffi::umn_queue_wake(self.raw()) }
    }

    pub(super) fn raw(&self) -> NonNull<ffi::wait_queue_head> {
        self.0.get()
    }
}

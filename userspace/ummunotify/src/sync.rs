//! The synchronisation types, from `std` or, under `--cfg loom`, from the model checker.

#[cfg(loom)]
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::{atomic, Mutex, MutexGuard},
    thread_local,
};
#[cfg(not(loom))]
pub(crate) use std::{
    sync::{atomic, Mutex, MutexGuard},
    thread_local,
};

/// Locks past any poison. User code panics only at points where our state is whole.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A number that no other live thread has, and that is never 0.
#[allow(clippy::missing_const_for_thread_local)] // loom's macro has no `const` form.
pub(crate) fn thread_token() -> usize {
    thread_local! { static MARK: u8 = 0; }
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Plain access to an atomic, which the compiler can fold into other instructions.
pub(crate) trait Unshared<T> {
    /// # Safety
    ///
    /// No other thread may be writing it.
    unsafe fn peek(&self) -> T;
}

macro_rules! unshared {
    ($($atomic:ident $(<$generic:ident>)?: $plain:ty),*) => {$(
        impl$(<$generic>)? Unshared<$plain> for atomic::$atomic$(<$generic>)? {
            #[inline(always)]
            unsafe fn peek(&self) -> $plain {
                #[cfg(loom)]
                // SAFETY: Loom fails the test if there is a race.
                return unsafe { self.unsync_load() };
                #[cfg(not(loom))]
                // SAFETY: Our caller promises that there is no race.
                unsafe { self.as_ptr().read() }
            }
        }
    )*};
}
unshared!(AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize, AtomicPtr<T>: *mut T);

/// The standard cell, with the interface that loom needs.
#[cfg(not(loom))]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub(crate) fn with<R>(&self, action: impl FnOnce(*const T) -> R) -> R {
        action(self.0.get())
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, action: impl FnOnce(*mut T) -> R) -> R {
        action(self.0.get())
    }
}

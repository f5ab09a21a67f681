//! A value behind a lock, which a forked child gets afresh. It could inherit its parent's lock held for ever.

use std::{
    process,
    sync::{
        atomic::{AtomicU32, Ordering::Relaxed},
        Mutex, MutexGuard, PoisonError,
    },
};

/// Each process's value is made at its first use.
pub struct PerProcess<T> {
    values: boxcar::Vec<(u32, Mutex<T>)>,
    /// The last process in which a thread has begun to add a value. No second thread may.
    adder: AtomicU32,
    make: fn() -> T,
}

impl<T> PerProcess<T> {
    /// `make` must not use it.
    pub const fn new(make: fn() -> T) -> Self {
        Self { values: boxcar::Vec::new(), adder: AtomicU32::new(0), make }
    }

    /// Locks the calling process's.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let me = process::id();
        loop {
            if let Some((_, (_, ours))) = self.values.iter().find(|(_, (pid, _))| *pid == me) {
                return ours.lock().unwrap_or_else(PoisonError::into_inner);
            }
            if self.adder.swap(me, Relaxed) == me {
                std::thread::yield_now();
            } else {
                self.values.push((me, (self.make)().into()));
            }
        }
    }
}

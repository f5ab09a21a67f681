//! A value that one thread can replace while others read it, at the price of keeping the old ones.

use crate::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// # Invariants
///
/// `current` points to one of `all`, which only grows.
pub(super) struct Latest<T> {
    current: AtomicPtr<T>,
    all: Mutex<Vec<Arc<T>>>,
}

impl<T: Send + Sync> Latest<T> {
    pub(super) fn new(value: T) -> Self {
        let value = Arc::new(value);
        Self {
            current: AtomicPtr::new(Arc::as_ptr(&value).cast_mut()),
            all: Mutex::new(vec![value]),
        }
    }

    #[inline]
    pub(super) fn get(&self) -> &T {
        // SAFETY: By the type invariant, it lives as long as `self`.
        unsafe { &*self.current.load(Ordering::Acquire) }
    }

    pub(super) fn set(&self, value: T) {
        let value = Arc::new(value);
        self.all.lock().unwrap_or_else(PoisonError::into_inner).push(value.clone());
        self.current.store(Arc::as_ptr(&value).cast_mut(), Ordering::Release);
    }
}

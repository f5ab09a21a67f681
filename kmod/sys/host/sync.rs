// SPDX-License-Identifier: GPL-2.0

//! Locks and waits for one thread. Taking a lock twice fails the test, where a kernel would hang.

use super::scheduler::{pause, Pause};
use crate::sys::{Result, Sleep};
use std::cell::{Cell, RefCell, RefMut};

pub(crate) type SpinGuard<'a, T> = RefMut<'a, T>;

pub(crate) struct SpinLock<T>(RefCell<T>);

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Self(RefCell::new(value)))
    }

    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        pause(Pause::Preempted);
        self.0.borrow_mut()
    }
}

pub(crate) struct Mutex<T>(RefCell<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Self(RefCell::new(value)))
    }

    pub(crate) fn lock(&self) -> Result<RefMut<'_, T>> {
        Ok(self.0.borrow_mut())
    }
}

#[derive(Default)]
pub(crate) struct WaitQueue {
    is_woken: Cell<bool>,
}

impl WaitQueue {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self::default())
    }

    /// It checks again only after a wake-up, so a test sees one that is missing.
    pub(crate) fn wait_until(&self, sleep: Sleep, done: impl Fn() -> bool) -> Result {
        self.is_woken.set(false);
        while !done() {
            while !self.is_woken.take() {
                if pause(Pause::Asleep) {
                    return Err(sleep.interruption());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn wake_all(&self) {
        self.is_woken.set(true);
    }
}

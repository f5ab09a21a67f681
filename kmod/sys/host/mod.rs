// SPDX-License-Identifier: GPL-2.0

//! The backend for tests: a simulated kernel in one thread, so that a seed repeats a race.
//!
//! Wherever another task could run, it calls the test's [`scheduler`] instead.

pub(crate) mod scheduler;
mod sync;

use super::{Error, Invalidation, PageTables, Result, Sleep};
use crate::watcher::Watcher;
use std::cell::{Cell, RefCell};

pub(crate) use std::{boxed::Box, rc::Rc as Arc, vec::Vec as Slice};
pub(crate) use sync::{Mutex, SpinGuard, SpinLock, WaitQueue};

/// Copies fault at addresses below this.
pub(crate) const FIRST_VALID_ADDRESS: usize = 4096;
pub(crate) const ADDRESS_SPACE_END: usize = 1 << 47;

thread_local! {
    /// Stands for a kernel whose stores copy write-protected pins.
    pub(crate) static COPIES_PROTECTED_PINS: Cell<bool> = const { Cell::new(false) };
    /// The number of the address space that is calling.
    pub(crate) static CURRENT: Cell<u32> = const { Cell::new(0) };
    pub(crate) static USER: Cell<u32> = const { Cell::new(0) };
    pub(crate) static IS_BEING_KILLED: Cell<bool> = const { Cell::new(false) };
    /// How many of the next subscriptions a signal interrupts, and whether it is still pending then.
    pub(crate) static INTERRUPTIONS: Cell<(u32, bool)> = const { Cell::new((0, false)) };
    static SUBSCRIBERS: RefCell<Vec<Arc<Watcher>>> = const { RefCell::new(Vec::new()) };
}

/// Tells every subscriber, as the kernel does.
pub(crate) fn start(invalidation: &Invalidation) {
    let tables = PageTables::default();
    SUBSCRIBERS.with_borrow(|all| all.iter().for_each(|one| one.start(invalidation, tables)));
}

pub(crate) fn end(invalidation: &Invalidation) {
    SUBSCRIBERS.with_borrow(|all| all.iter().for_each(|one| one.end(invalidation)));
}

pub(crate) fn subscribers() -> usize {
    SUBSCRIBERS.with_borrow(Vec::len)
}

pub(crate) unsafe fn boxed_in_place<T>(fill: impl FnOnce(*mut T)) -> Result<Box<T>> {
    let mut room = Box::<T>::new_uninit();
    fill(room.as_mut_ptr());
    // SAFETY: Our caller promises that `fill` has initialised it.
    Ok(unsafe { room.assume_init() })
}

pub(crate) fn boxed<T>(value: T) -> Result<Box<T>> {
    Ok(Box::new(value))
}

pub(crate) fn shared<T>(value: T) -> Result<Arc<T>> {
    Ok(Arc::new(value))
}

pub(crate) fn defaults<T: Default>(len: usize) -> Result<Slice<T>> {
    Ok((0..len).map(|_| T::default()).collect())
}

pub(crate) fn reschedule() {}

pub(crate) fn current_user() -> u32 {
    USER.get()
}

pub(crate) fn is_being_killed() -> bool {
    IS_BEING_KILLED.get()
}

pub(crate) fn page_size() -> usize {
    4096
}

pub(crate) fn pud_size() -> usize {
    1 << 30
}

pub(crate) fn copies_protected_pins() -> bool {
    COPIES_PROTECTED_PINS.get()
}

/// # Safety
///
/// Both addresses must be good for `len` bytes, unless one is below [`FIRST_VALID_ADDRESS`].
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> bool {
    let is_valid = to.addr().min(from.addr()) >= FIRST_VALID_ADDRESS;
    if is_valid {
        // SAFETY: The caller answers for both.
        unsafe { to.copy_from(from, len) };
    }
    is_valid
}

/// # Safety
///
/// `to` must be valid for `len` bytes. Tests pass only their own buffers as the user's.
pub(crate) unsafe fn copy_in(to: *mut u8, from: usize, len: usize) -> bool {
    // SAFETY: The caller answers for `to`, and the test for `from`.
    unsafe { copy(to, from as *const u8, len) }
}

/// # Safety
///
/// `from` must be valid for `len` bytes. Tests pass only their own buffers as the user's.
pub(crate) unsafe fn copy_out(to: usize, from: *const u8, len: usize) -> bool {
    // SAFETY: The caller answers for `from`, and the test for `to`.
    unsafe { copy(to as *mut u8, from, len) }
}

#[derive(Default)]
pub(crate) struct CounterPage {
    pub(crate) counter: Cell<u64>,
    pub(crate) closes: Cell<u64>,
    /// How many times SIGIO would have been sent.
    pub(crate) signals: Cell<u64>,
    /// How many times those in `poll` would have been woken.
    pub(crate) wakes: Cell<u64>,
    readers: WaitQueue,
}

impl CounterPage {
    pub(crate) fn publish(&self, value: u64) {
        self.counter.set(value);
    }

    pub(crate) fn publish_closes(&self, value: u64) {
        self.closes.set(value);
    }

    pub(crate) fn wait_until(&self, readable: impl Fn() -> bool) -> Result {
        self.readers.wait_until(Sleep::Interruptible, readable)
    }

    pub(crate) fn wake_waiters(&self) {
        self.wakes.set(self.wakes.get() + 1);
        self.readers.wake_all();
    }

    pub(crate) fn signal(&self) {
        self.signals.set(self.signals.get() + 1);
    }
}

pub(crate) struct AddressSpace(u32);

impl AddressSpace {
    pub(crate) fn current() -> Option<Self> {
        Some(Self(CURRENT.get()))
    }

    pub(crate) fn id(&self) -> usize {
        2 * self.0 as usize
    }

    pub(crate) fn caller(&self) -> Option<Caller<'_>> {
        (self.0 == CURRENT.get()).then_some(Caller(&ADDRESS_SPACE_END))
    }
}

pub(crate) struct Caller<'a>(&'a usize);

impl Caller<'_> {
    pub(crate) fn address_space_end(&self) -> usize {
        *self.0
    }

    /// The top byte is a tag, as on arm64.
    pub(crate) fn untagged(&self, address: usize) -> usize {
        address << 8 >> 8
    }

    /// Only the first page is not.
    pub(crate) fn is_ordinary(&self, address: usize) -> bool {
        address >= FIRST_VALID_ADDRESS
    }

    pub(crate) fn has_signal(&self) -> bool {
        INTERRUPTIONS.get().1
    }
}

pub(crate) struct Subscription(Arc<Watcher>);

impl Subscription {
    pub(crate) fn new(_caller: &Caller<'_>, watcher: Arc<Watcher>) -> Result<Self> {
        if let (left @ 1.., is_pending) = INTERRUPTIONS.get() {
            INTERRUPTIONS.set((left - 1, is_pending));
            return Err(Error::EINTR);
        }
        scheduler::pause(scheduler::Pause::Subscribing);
        SUBSCRIBERS.with_borrow_mut(|all| all.push(watcher.clone()));
        Ok(Self(watcher))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        SUBSCRIBERS.with_borrow_mut(|all| all.retain(|one| !Arc::ptr_eq(one, &self.0)));
    }
}

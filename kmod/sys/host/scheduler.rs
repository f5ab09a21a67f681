// SPDX-License-Identifier: GPL-2.0

//! Lets a test act for the other tasks.

use std::cell::Cell;

/// Why the code under test has stopped.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pause {
    /// It is about to take the spinlock.
    Preempted,
    /// It cannot go on until something wakes it.
    Asleep,
    /// It is about to subscribe, which waits for every invalidation that is under way.
    Subscribing,
    /// It is reading the page tables, with no lock.
    Unlocked,
}

/// Returns whether to send a signal, which ends a sleep.
pub(crate) type Scheduler = Box<dyn FnMut(Pause) -> bool>;

thread_local! {
    pub(crate) static SCHEDULER: Cell<Option<Scheduler>> = const { Cell::new(None) };
}

/// The other tasks are never paused themselves. With none, every sleep ends in a signal.
pub(crate) fn pause(why: Pause) -> bool {
    let Some(mut scheduler) = SCHEDULER.take() else {
        return true;
    };
    let has_signal = scheduler(why);
    SCHEDULER.set(Some(scheduler));
    has_signal
}

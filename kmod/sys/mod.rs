// SPDX-License-Identifier: GPL-2.0

//! The one interface through which the logic reaches its surroundings. Every call of the kernel
//! is below this folder, and so is every difference between kernels.
//!
//! | backend | is built over | and used for |
//! | --- | --- | --- |
//! | `rust/` | the `kernel` crate | kernels with Rust support |
//! | `portable/` | `core`, and a shim in C | all other kernels |
//! | `host/` | `std` | the tests in `kmod-tests/` |
//!
//! Each backend provides the names that are imported from it here, and `rust/` documents them.
//! Constructors allocate, charge the caller's memory cgroup, and fail with `ENOMEM`.

#[cfg_attr(CONFIG_RUST, path = "rust/mod.rs")]
#[cfg_attr(portable, path = "portable/mod.rs")]
#[cfg_attr(test, path = "host/mod.rs")]
pub(crate) mod backend;
mod error;
#[cfg_attr(test, path = "host/helpers.rs")]
pub(crate) mod helpers;
mod invalidation;
#[cfg(not(test))]
mod opened;
pub(crate) mod user;

pub(crate) use backend::{
    boxed, boxed_in_place, copies_protected_pins, current_user, defaults, is_being_killed,
    page_size, pud_size, reschedule, shared, AddressSpace, Arc, Box, Caller, CounterPage, Mutex,
    Slice, SpinGuard, SpinLock, Subscription, WaitQueue,
};
use backend::{copy_in, copy_out};
pub(crate) use error::{Error, Result};
pub(crate) use helpers::{
    budget_period, cpu_count, is_housekeeping, own_cause, signal_caller, this_cpu, Key, PageTables,
};
pub(crate) use invalidation::{Invalidation, Kind};

/// Which signals end a sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sleep {
    Interruptible,
    /// Only a fatal one.
    Killable,
}

impl Sleep {
    /// The error of a sleep that a signal has ended.
    fn interruption(self) -> Error {
        match self {
            Self::Interruptible => Error::ERESTARTSYS,
            Self::Killable => Error::EINTR,
        }
    }
}

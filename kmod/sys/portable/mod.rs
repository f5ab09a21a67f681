// SPDX-License-Identifier: GPL-2.0

//! The backend for kernels without Rust support: `core` alone, over the C files in `shim/`.
//!
//! Three rules let one object serve every kernel of an architecture, so that a node needs only
//! its C compiler. `scripts/build-logic` enforces the last two.
//!
//! 1. C owns every kernel structure and function pointer, and decides nothing.
//! 2. Rust makes no indirect branch: no `dyn`, no function pointer and no `core::fmt`. Retpolines,
//!    IBT, BTI and kCFI thus concern only the C files, which the kernel's own compiler builds.
//! 3. No panic survives optimisation.
//!
//! `ffi.rs` and `entry.rs` declare the two directions of the boundary, and `boundary.h` is
//! generated from them.

mod counter_page;
mod entry;
mod ffi;
mod heap;
mod notifier;
mod sync;

pub(crate) use counter_page::CounterPage;
pub(crate) use ffi::{umn_copy_in as copy_in, umn_copy_out as copy_out};
pub(crate) use heap::{boxed, boxed_in_place, defaults, shared, Arc, Box, Slice};
pub(crate) use notifier::{AddressSpace, Caller, Subscription};
pub(crate) use sync::{Mutex, SpinGuard, SpinLock, WaitQueue};

pub(crate) fn current_user() -> u32 {
    // SAFETY: It has no preconditions.
    unsafe { ffi::umn_current_user() }
}

pub(crate) fn is_being_killed() -> bool {
    // SAFETY: It has no preconditions.
    unsafe { ffi::umn_is_being_killed() }
}

pub(crate) fn page_size() -> usize {
    // SAFETY: It has no preconditions.
    unsafe { ffi::umn_page_size() }
}

pub(crate) fn reschedule() {
    // SAFETY: It has no preconditions.
    unsafe { ffi::umn_reschedule() }
}

pub(crate) fn pud_size() -> usize {
    // SAFETY: It has no preconditions.
    unsafe { ffi::umn_pud_size() }
}

#[inline]
pub(crate) fn copies_protected_pins() -> bool {
    // SAFETY: It is a constant.
    unsafe { ffi::umn_copies_protected_pins }
}

/// Nothing defines the function that this calls, so a panic that survives fails the build.
#[panic_handler]
fn panic(_info: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: No module that contains this call can be linked.
    unsafe { ffi::umn_rust_code_can_panic() }
}

// SPDX-License-Identifier: GPL-2.0

//! What the shim provides. A function whose name ends in `_new` returns null if it has no memory.

#![allow(non_camel_case_types, improper_ctypes)] // C defines the structures, and we only point.

use crate::watcher::Watcher;
use core::{
    ffi::{c_char, c_int, c_void},
    ptr::NonNull,
};

pub(crate) struct mm_struct;
pub(crate) struct mutex;
pub(crate) struct seq_file;
pub(crate) struct spinlock;
pub(crate) struct wait_queue_head;
pub(crate) struct umn_link;
pub(crate) struct umn_counter_page;

/// Room for a `struct wait_queue_entry`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct umn_waiter {
    words: [usize; 8],
}

#[repr(C)]
pub(crate) struct umn_mapping {
    /// `VM_READ` or `VM_WRITE`
    pub(crate) is_accessible: bool,
    /// `VM_IO` or `VM_PFNMAP`
    pub(crate) is_a_drivers: bool,
}

extern "C" {
    /// The result is aligned for any 8-byte integer, and is not null for a size of 0.
    pub(crate) fn umn_alloc(size: usize) -> Option<NonNull<c_void>>;
    /// Frees what `umn_alloc` or a `_new` function returned, if that has no `_free` of its own.
    pub(crate) fn umn_free(memory: *mut c_void);
    /// Both copies take only the size of one of the ABI's types.
    pub(crate) fn umn_copy_in(to: *mut u8, from: usize, len: usize) -> bool;
    pub(crate) fn umn_copy_out(to: usize, from: *const u8, len: usize) -> bool;
    pub(crate) fn umn_reschedule();
    pub(crate) fn umn_is_being_killed() -> bool;
    pub(crate) fn umn_pud_size() -> usize;
    pub(crate) fn umn_page_size() -> usize;
    pub(crate) fn umn_current_user() -> u32;
    pub(crate) static umn_copies_protected_pins: bool;
    pub(crate) fn umn_show(out: *mut seq_file, key: *const c_char, value: u64);

    pub(crate) fn umn_spin_new() -> Option<NonNull<spinlock>>;
    pub(crate) fn umn_spin_lock(lock: NonNull<spinlock>);
    pub(crate) fn umn_spin_unlock(lock: NonNull<spinlock>);
    pub(crate) fn umn_mutex_new() -> Option<NonNull<mutex>>;
    pub(crate) fn umn_mutex_lock_killable(lock: NonNull<mutex>) -> c_int;
    pub(crate) fn umn_mutex_unlock(lock: NonNull<mutex>);

    pub(crate) fn umn_queue_new() -> Option<NonNull<wait_queue_head>>;
    pub(crate) fn umn_queue_wake(queue: NonNull<wait_queue_head>);
    pub(crate) fn umn_waiter_init(waiter: *mut umn_waiter);
    /// Returns whether a signal forbids the sleep.
    pub(crate) fn umn_waiter_prepare(
        waiter: *mut umn_waiter,
        queue: NonNull<wait_queue_head>,
        is_killable: bool,
    ) -> bool;
    pub(crate) fn umn_waiter_sleep();
    pub(crate) fn umn_waiter_finish(waiter: *mut umn_waiter, queue: NonNull<wait_queue_head>);

    /// `readers` must outlive the result.
    pub(crate) fn umn_counter_page_new(
        readers: NonNull<wait_queue_head>,
    ) -> Option<NonNull<umn_counter_page>>;
    pub(crate) fn umn_counter_page_free(counter: NonNull<umn_counter_page>);
    pub(crate) fn umn_counter_page_words(counter: NonNull<umn_counter_page>) -> NonNull<u64>;
    /// Sends SIGIO.
    pub(crate) fn umn_counter_page_signal(counter: NonNull<umn_counter_page>);

    /// Takes a reference to the caller's `mm`. Returns null in a kernel thread.
    pub(crate) fn umn_mm_grab() -> Option<NonNull<mm_struct>>;
    pub(crate) fn umn_mm_drop(mm: NonNull<mm_struct>);
    /// Returns the end of the user address space if the caller runs in `mm`, and otherwise 0.
    pub(crate) fn umn_mm_end_if_current(mm: NonNull<mm_struct>) -> usize;
    pub(crate) fn umn_untagged(address: usize) -> usize;
    /// Gives the flags of the caller's mapping at `address`, which are all false if there is none.
    pub(crate) fn umn_mapping_at(address: usize) -> umn_mapping;
    pub(crate) fn umn_has_signal() -> bool;
    /// `umn_free` frees the result, unless it has been registered.
    pub(crate) fn umn_link_new(watcher: *const Watcher) -> Option<NonNull<umn_link>>;
    /// Registers with the caller's `mm`, with signals blocked meanwhile.
    pub(crate) fn umn_link_register(link: NonNull<umn_link>) -> c_int;
    /// Ends a registered link. It is freed later, after a call of `umn_rs_forget`.
    pub(crate) fn umn_link_put(link: NonNull<umn_link>);

    pub(crate) fn umn_rust_code_can_panic() -> !;
}

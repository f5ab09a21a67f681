// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for what the `kernel` crate lacks. All of the module's unsafe code is here, and
//! so is every difference between kernel versions.

pub(crate) mod counter;
pub(crate) mod device;
pub(crate) mod forest;
pub(crate) mod notifier;
pub(crate) mod wait;

use crate::uapi;
use core::borrow::Borrow;
use kernel::{
    alloc::{flags::GFP_KERNEL_ACCOUNT, Flags},
    bindings,
    mm::{virt::VmaNew, MmWithUser},
    transmute::{AsBytes, FromBytes},
};

/// Charges an allocation to the caller's memory cgroup.
pub(crate) const GFP_CHARGED: Flags = GFP_KERNEL_ACCOUNT;

// SAFETY: It holds only integers, so any bytes are a valid value.
unsafe impl FromBytes for uapi::RegisterIoctl {}
// SAFETY: It holds only integers, with no padding between or after them.
unsafe impl AsBytes for uapi::Event {}

/// The value of a module parameter, which Linux 7.2 returns by reference and 7.3 by value.
pub(crate) fn parameter(value: impl Borrow<u32>) -> usize {
    *value.borrow() as usize
}

/// Whether it was asked for with `MAP_SHARED`: for a read-only file, that sets only `VM_MAYSHARE`.
pub(crate) fn is_map_shared(vma: &VmaNew) -> bool {
    // In Linux 7.2 the `kernel` crate's `MAYSHARE` has the value of `VM_MAYEXEC`.
    vma.flags() & (1 << bindings::VMA_MAYSHARE_BIT) != 0
}

/// The first address beyond the user address space of `mm`.
pub(crate) fn address_space_end(mm: &MmWithUser) -> usize {
    // SAFETY: `mm` is valid, and `task_size` does not change after `exec` has set it.
    unsafe { (*mm.as_raw()).__bindgen_anon_1.task_size }
}

// SPDX-License-Identifier: GPL-2.0

//! The module's parameters, and the limits that follow from them.

use crate::forest::GroupId;
use core::ffi::CStr;

/// What the administrator chose when loading the module.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Settings {
    pub(crate) max_regions: u32,
    pub(crate) in_flight_slots: u32,
    pub(crate) max_files: u32,
    /// 0 stands for a share of the node's memory.
    pub(crate) max_user_regions: u32,
}

/// The bounds on memory and on work.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// For each open file.
    pub(crate) regions: usize,
    /// For each address space, as is the next.
    pub(crate) in_flight_slots: usize,
    pub(crate) files: usize,
    /// For each user, over all of their files.
    pub(crate) user_regions: usize,
    /// The most regions that one invalidation marks by itself.
    pub(crate) most_marks: usize,
    /// How many of those it marks without paying from a budget.
    pub(crate) free_marks: usize,
    /// The most pages whose frames one invalidation records.
    pub(crate) most_pages: usize,
    /// How many of those it records without paying.
    pub(crate) free_pages: usize,
    /// The size of each budget, in marks.
    pub(crate) budget: usize,
    /// How many regions `read` or `close` searches for, in each hold of the spinlock.
    pub(crate) searches: usize,
}

/// What a region takes of the kernel's memory, rounded up.
pub(crate) const REGION_BYTES: usize = 128;

impl Settings {
    /// Says why the module must not load with these values.
    pub(crate) fn objection(self) -> Option<&'static CStr> {
        if self.max_files > 1 << GroupId::BITS {
            return Some(c"max_files must be at most 65536");
        }
        (self.in_flight_slots > 1024).then_some(c"in_flight_slots must be at most 1024")
    }

    pub(crate) fn limits(self, node_memory: usize) -> Limits {
        Limits {
            regions: self.max_regions as usize,
            in_flight_slots: self.in_flight_slots as usize,
            files: self.max_files as usize,
            user_regions: match self.max_user_regions {
                0 => node_memory / 8 / REGION_BYTES,
                chosen => chosen as usize,
            },
            // These keep a hold of the spinlock under 200,000 instructions on x86-64.
            most_marks: 1024,
            free_marks: 4,
            most_pages: 4096,
            // A split at each end of a buffer.
            free_pages: 1100,
            budget: 1536,
            searches: 16,
        }
    }
}

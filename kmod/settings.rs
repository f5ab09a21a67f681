// SPDX-License-Identifier: GPL-2.0

//! The module's parameters, and the limits that follow from them.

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
    pub(crate) in_flight_slots: usize,
    /// For each address space.
    pub(crate) files: usize,
    /// For each user, over all of their files.
    pub(crate) user_regions: usize,
    /// How many regions an invalidation marks by itself.
    pub(crate) strike_marks: usize,
    /// How many a `read` marks from the log, for each hold of the spinlock. Each takes a search.
    pub(crate) log_marks: usize,
    /// The size of each file's log.
    pub(crate) notes: usize,
    /// How many pages' frames an invalidation notes for one file.
    pub(crate) noted_pages: usize,
    /// How many regions a CPU marks for other processes during one tick, or as much other work.
    pub(crate) foreign_work: usize,
    /// How many it marks for each file even after that.
    pub(crate) free_marks: usize,
    /// How many of an address space's files stay subscribed even after that.
    pub(crate) free_files: usize,
}

/// What a region takes of the kernel's memory, rounded up.
pub(crate) const REGION_BYTES: usize = 128;

impl Settings {
    /// Says why the module must not load with these values.
    pub(crate) fn objection(self) -> Option<&'static CStr> {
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
            // These two keep a hold under 200,000 instructions on x86-64.
            strike_marks: 1024,
            log_marks: 24,
            notes: 8,
            noted_pages: 4096,
            foreign_work: 2000,
            free_marks: 4,
            free_files: 24,
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The module's parameters.

use core::ffi::CStr;

/// What the administrator chose when loading the module.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Settings {
    pub(crate) max_regions: u32,
    pub(crate) in_flight_slots: u32,
}

impl Settings {
    /// Says why the module must not load with these values.
    pub(crate) fn objection(self) -> Option<&'static CStr> {
        (self.in_flight_slots > 1024).then_some(c"in_flight_slots must be at most 1024")
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The module's real logic, over its host backend.

#[rustfmt::skip]
#[path = "../../../kmod/ummunotify_main.rs"]
mod kmod;
// The module's files name each other from the crate's root.
use kmod::*;

mod calls;
mod causes;
mod comparisons;
mod device;
mod exact;
mod files;

mod in_flight_table;
mod kept_pins;
mod neighbours;
mod racing;
mod shapes;

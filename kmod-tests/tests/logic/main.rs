// SPDX-License-Identifier: GPL-2.0

//! The module's real logic, over its host backend.

#[rustfmt::skip]
#[path = "../../../kmod/ummunotify_main.rs"]
mod kmod;
// The module's files name each other from the crate's root.
use kmod::*;

mod calls;
mod causes;
mod device;
mod exact;
mod frames;
mod in_flight_table;
mod neighbours;
mod racing;
mod shapes;
mod verdicts;

// SPDX-License-Identifier: GPL-2.0

//! The files from which `make header` generates `boundary.h`. Only cbindgen reads this list.

mod entry;
mod ffi;
#[path = "../invalidation.rs"]
mod invalidation;
#[path = "../../settings.rs"]
mod settings;

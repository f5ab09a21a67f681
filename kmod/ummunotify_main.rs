// SPDX-License-Identifier: GPL-2.0

//! `/dev/ummunotify`: tells a process when the pages behind its registered ranges change.
//!
//! `docs/abi.md` is the contract, and `docs/architecture.md` says why the guarantee holds.
//!
//! Lock order, outermost first:
//!
//! 1. [`file::OpenFile`]'s mutex, over the cookie map.
//! 2. The kernel's `mmap_lock`, VMA and reverse-map locks.
//! 3. [`watcher::Watcher`]'s spinlock, over everything that the notifier touches.

#![deny(unsafe_code)]
#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]

mod file;
mod filter;
mod in_flight;
mod queue;
mod regions;
mod span;
#[allow(unsafe_code)]
mod sys;
#[allow(unreachable_pub)]
#[path = "../uapi/src/abi.rs"]
mod uapi;
mod watcher;

use kernel::prelude::*;

module! {
    type: Ummunotify,
    name: "ummunotify",
    authors: ["The ummunotify developers"],
    description: "Userspace notification of changes to a process's pages",
    license: "GPL",
    params: {
        max_regions: u32 {
            default: 4_194_304,
            description: "Most regions on one open file (default 4194304)",
        },
        in_flight_slots: u32 {
            default: 128,
            description: "Concurrent invalidations told apart per open file (default 128, at most 1024)",
        },
    },
}

const MAX_IN_FLIGHT_SLOTS: usize = 1024;

fn max_regions() -> usize {
    sys::parameter(module_parameters::max_regions.value())
}

fn in_flight_slots() -> usize {
    sys::parameter(module_parameters::in_flight_slots.value())
}

#[pin_data]
struct Ummunotify {
    #[pin]
    device: sys::device::Registration<file::OpenFile>,
}

impl kernel::InPlaceModule for Ummunotify {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            device <- {
                if in_flight_slots() > MAX_IN_FLIGHT_SLOTS {
                    pr_err!("in_flight_slots must be at most {}\n", MAX_IN_FLIGHT_SLOTS);
                    return Err(EINVAL);
                }
                // Anyone may open it: a file sees only its opener's address space.
                sys::device::Registration::new(c"ummunotify", 0o666)
            },
        })
    }
}

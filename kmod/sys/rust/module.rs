// SPDX-License-Identifier: GPL-2.0

//! Loading: the parameters, and what `modinfo` shows.

use super::device::Registration;
use crate::{quota::Quotas, settings::Settings};
use core::borrow::Borrow;
use kernel::{bindings, prelude::*};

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
            description: "Concurrent invalidations told apart per process (default 128, at most 1024)",
        },
        max_files: u32 {
            default: 1024,
            description: "Most open files for one address space (default 1024, at most 65536)",
        },
        max_user_regions: u32 {
            default: 0,
            description: "Most regions for one user (default 0: what fits in an eighth of memory)",
        },
    },
}

/// What `module!` has no keys for. Kbuild sets the variable.
const MORE_INFO: &str = concat!(
    "version=",
    env!("UMMUNOTIFY_VERSION"),
    "\0build=rust-for-linux\0"
);

#[link_section = ".modinfo"]
#[used(compiler)]
static MODINFO: [u8; MORE_INFO.len()] = match MORE_INFO.as_bytes().first_chunk() {
    Some(bytes) => *bytes,
    None => [0; MORE_INFO.len()],
};

fn settings() -> Settings {
    /// Linux 7.2 returns a parameter by reference, and 7.3 by value.
    fn number(value: impl Borrow<u32>) -> u32 {
        *value.borrow()
    }
    Settings {
        max_regions: number(module_parameters::max_regions.value()),
        in_flight_slots: number(module_parameters::in_flight_slots.value()),
        max_files: number(module_parameters::max_files.value()),
        max_user_regions: number(module_parameters::max_user_regions.value()),
    }
}

/// In bytes.
fn node_memory() -> usize {
    let mut info = bindings::sysinfo::default();
    // SAFETY: `info` is valid for writes.
    unsafe { bindings::si_meminfo(&mut info) };
    info.totalram.saturating_mul(super::page_size())
}

#[pin_data]
struct Ummunotify {
    #[pin]
    device: Registration,
}

impl kernel::InPlaceModule for Ummunotify {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            device <- {
                if let Some(objection) = settings().objection() {
                    pr_err!("{}\n", objection);
                    return Err(EINVAL);
                }
                let quotas = Quotas::new(settings().limits(node_memory())).or(Err(ENOMEM))?;
                // Anyone may open it: a file sees only its opener's address space.
                Registration::new(c"ummunotify", 0o666, quotas)
            },
        })
    }
}

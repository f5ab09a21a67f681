//! What the VM tests share: the raw device, kinds of memory, real pins, and the guest's knobs.
//!
//! Everything here panics on failure, a missing device included.
#![allow(missing_docs)]

pub mod command;
pub mod device;
pub mod memory;
pub mod pin;
pub mod process;
pub mod system;

use std::time::{Duration, Instant};

pub use ummunotify_selftest::{
    calls::{huge_size, page_size},
    userfault,
};

/// Whether this kernel has the feature or the case `name`, by `vm-tests/not-offered.txt`.
pub fn is_offered(name: &str) -> bool {
    let lacks = std::env::var("NOT_OFFERED").expect("not in the test VM");
    let is_lack = |lack: &str| lack == name || lack.ends_with('/') && name.starts_with(lack);
    !lacks.split(' ').any(is_lack)
}

/// Waits for something that another thread or the kernel will do. The limit only turns a hang
/// into a message.
#[track_caller]
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A number from the environment, where the harness passes `SEED` and `MINUTES`.
pub fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty())?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is {value:?}, which is not a number")))
}

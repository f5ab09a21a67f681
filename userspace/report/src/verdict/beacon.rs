//! Shows a process's state to `ummunotify status`, which must never have to wait for that process.
//!
//! The process keeps an empty memfd open. Its name has the process's number, since a forked child has the
//! file too, and the state. Its offset is the number of misses.

use nix::{
    sys::memfd::{memfd_create, MFdFlags},
    unistd::{lseek, Whence},
};
use std::process;
use ummunotify::Descriptor;
use ummunotify_stacks::State;

const NAME: &str = "ummunotify-state";

#[derive(Default)]
pub(super) struct Beacon(Option<(State, Descriptor)>);

impl Beacon {
    pub(super) fn show(&mut self, state: State, missed: u64) {
        if !self.0.as_ref().is_some_and(|(shown, file)| *shown == state && file.has_its_inode()) {
            let name = format!("{NAME} {} {state}", process::id());
            let file = memfd_create(&*name, MFdFlags::MFD_CLOEXEC).ok();
            self.0 = file.and_then(|file| Some((state, Descriptor::new(file).ok()?)));
        }
        self.0.iter().for_each(|(_, file)| _ = lseek(file, missed as i64, Whence::SeekSet));
    }
}

/// The process's number in its own namespace, and its state, if a descriptor's link is to a beacon.
pub fn read(link: &str) -> Option<(u64, State)> {
    let mut words = link.strip_prefix("/memfd:")?.strip_prefix(NAME)?.split_whitespace();
    Some((words.next()?.parse().ok()?, serde_json::from_value(words.next()?.into()).ok()?))
}

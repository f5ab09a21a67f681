//! What a user's processes on this node have said, so that a job's ranks do not all repeat it.
//!
//! Each line of the file has a key, a tab, and the ranks that have come to that key in its latest run.

use super::output::without_signals;
use nix::fcntl::{Flock, FlockArg};
use std::{
    fs::File,
    io::Read,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
};

/// How many keys are remembered.
const REMEMBERED: usize = 2048;

/// Runs `action`, unless another rank has done so for `key`. A rank that comes to a key again shows
/// that a new run has begun.
///
/// The others wait for it, or a rank that stops could get the job killed before anyone has said why.
/// If the file cannot be kept, too many lines are better than none.
pub(super) fn once(key: &str, rank: u64, action: impl FnOnce()) {
    let Some((file, text)) = open() else { return action() };
    let (head, rank) = (head(key), rank.to_string());
    let others = text.lines().find_map(|line| line.strip_prefix(&head));
    let others = others.filter(|ranks| ranks.split(' ').all(|other| other != rank));
    if others.is_none() {
        action();
    }
    let line = format!("{head}{rank} {}", others.unwrap_or_default());
    let rest = text.lines().filter(|line| !line.starts_with(&head));
    let text = Vec::from_iter([&*line].into_iter().chain(rest).take(REMEMBERED)).join("\n");
    let write = || file.write_all_at(text.as_bytes(), 0);
    let _ = without_signals(|| write().and_then(|()| file.set_len(text.len() as u64)));
}

pub(super) fn is_known(key: &str) -> bool {
    let head = head(key);
    open().is_some_and(|(_, text)| text.lines().any(|line| line.starts_with(&head)))
}

fn head(key: &str) -> String {
    format!("{}\t", key.escape_default())
}

fn open() -> Option<(Flock<File>, String)> {
    let user = nix::unistd::geteuid().as_raw();
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(format!("/dev/shm/ummunotify-said-{user}")).ok()?;
    // Anyone can put a file there.
    file.metadata()
        .ok()
        .filter(|file| file.is_file() && file.uid() == user && file.nlink() == 1)?;
    let (mut file, mut text) = (Flock::lock(file, FlockArg::LockExclusive).ok()?, String::new());
    let _ = file.read_to_string(&mut text);
    Some((file, text))
}

//! What a user's processes on this node have said, so that a job's ranks do not all repeat it.
//!
//! Each rank appends a line with a key, a tab and its number, and then reads the lines before its own.
//! That needs no lock, which a suspended job could keep for ever.

use super::output::without_signals;
use std::{
    collections::HashSet,
    fs::File,
    io::{Read, Seek, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
};

/// The file starts afresh at this size.
const MOST_BYTES: u64 = 1 << 20;

/// Whether this rank is the first to come to `key`. A rank that comes to a key again shows that a new run
/// has begun. If the file cannot be kept, too many lines are better than none.
pub(super) fn is_first(key: &str, rank: u64) -> bool {
    let (head, mut ranks) = (head(key), HashSet::new());
    let read_up_to_ours = |mut file: File| {
        without_signals(|| file.write_all(format!("{head}{rank}\n").as_bytes())).ok()?;
        let end = file.stream_position().ok()?;
        Some(read(file.rewind().ok().map(|()| file.take(end))?))
    };
    let text = open().and_then(read_up_to_ours).unwrap_or_default();
    for rank in text.lines().filter_map(|line| line.strip_prefix(&head)) {
        if !ranks.insert(rank) {
            ranks = [rank].into();
        }
    }
    ranks.len() <= 1
}

pub(super) fn is_known(key: &str) -> bool {
    let head = head(key);
    open().is_some_and(|file| read(file).lines().any(|line| line.starts_with(&head)))
}

fn head(key: &str) -> String {
    format!("{}\t", key.escape_default())
}

fn read(file: impl Read) -> String {
    std::io::read_to_string(file).unwrap_or_default()
}

fn open() -> Option<File> {
    let user = nix::unistd::geteuid().as_raw();
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(format!("/dev/shm/ummunotify-lines-{user}")).ok()?;
    // Anyone can put a file there.
    let about =
        file.metadata().ok().filter(|it| it.is_file() && it.uid() == user && it.nlink() == 1)?;
    (about.len() < MOST_BYTES || file.set_len(0).is_ok()).then_some(file)
}

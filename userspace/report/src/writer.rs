//! Appends records to the report. A thread of its own does that, since the file system may hang.

use crate::verdict::{say, without_signals};
use nix::{errno::Errno, sys::stat::fstat};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// It is never freed.
pub(crate) struct Writer {
    pub(crate) path: PathBuf,
    state: Mutex<State>,
    is_done: Condvar,
}

#[derive(Default)]
struct State {
    /// Each record, and whether it is the process's last.
    waiting: Vec<(String, bool)>,
    has_a_thread: bool,
    /// Whether someone has given up waiting for the present thread.
    is_stuck: bool,
    has_complained: bool,
}

impl Writer {
    pub(crate) fn new(path: PathBuf) -> &'static Self {
        Box::leak(Box::new(Self { path, state: Mutex::default(), is_done: Condvar::new() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It does not wait. If no thread can be started, the next call tries again, or else [`Self::flush`].
    pub(crate) fn add(&'static self, record: String, is_last: bool) {
        let mut state = self.state();
        state.waiting.push((record, is_last));
        state.has_a_thread =
            state.has_a_thread || ummunotify::Thread::spawn(|| self.write_all()).is_ok();
    }

    fn write_all(&self) {
        let mut state = self.state();
        while !state.waiting.is_empty() {
            let (records, has_complained) =
                (std::mem::take(&mut state.waiting), state.has_complained);
            drop(state);
            let failure = records
                .iter()
                .try_for_each(|(text, is_last)| append(&self.path, text, *is_last))
                .err();
            if let (Some(error), false) = (&failure, has_complained) {
                say(&format!("cannot write the report to {}: {error}", self.path.display()));
            }
            state = self.state();
            state.has_complained |= failure.is_some();
        }
        (state.has_a_thread, state.is_stuck) = (false, false);
        self.is_done.notify_all();
    }

    /// Waits until all records are in the file, so that a crash cannot lose them. While the file system
    /// hangs, only the first caller waits, and the process's exit.
    pub(crate) fn flush(&self, is_exiting: bool) {
        let (state, patience) =
            (self.state(), Duration::from_secs(if is_exiting { 10 } else { 2 }));
        if !state.has_a_thread && is_exiting {
            drop(state);
            return self.write_all();
        }
        let must_wait = |state: &mut State| state.has_a_thread && (is_exiting || !state.is_stuck);
        let waited = self.is_done.wait_timeout_while(state, patience, must_wait);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_stuck = state.has_a_thread;
    }
}

/// Adds one line. A pipe or a terminal gets only a process's last.
pub(crate) fn append(path: &Path, record: &str, is_last: bool) -> io::Result<()> {
    let about = fs::metadata(path).ok();
    if about.as_ref().is_some_and(|it| !it.is_file() && !it.is_dir()) && !is_last {
        return Ok(());
    }
    // If the program's own output goes there, only that descriptor knows where the next bytes belong.
    let (out, errors) = (io::stdout(), io::stderr());
    let identity = about.map(|it| (it.dev(), it.ino()));
    let is_the_report = |fd: &_| fstat(fd).is_ok_and(|it| Some((it.st_dev, it.st_ino)) == identity);
    let mut file = match [out.as_fd(), errors.as_fd()].into_iter().find(is_the_report) {
        Some(stream) => File::from(stream.try_clone_to_owned()?),
        None => File::options().append(true).create(true).open(path)?,
    };
    // On a network file system, an append is atomic only under a lock. Its holder may be suspended, so we
    // wait for only a second. We unlock by hand, since a child may have the file too.
    let lock = |file: &File, how| {
        // SAFETY: It takes only numbers.
        Errno::result(unsafe { libc::flock(file.as_raw_fd(), how) })
    };
    let is_taken = |_: &_| lock(&file, libc::LOCK_EX | libc::LOCK_NB) == Err(Errno::EWOULDBLOCK);
    (0..200).take_while(is_taken).for_each(|_| std::thread::sleep(Duration::from_millis(5)));
    let written = without_signals(|| file.write_all([record, "\n"].concat().as_bytes()));
    let _ = lock(&file, libc::LOCK_UN);
    written
}

//! Writes a line to standard error, without ever harming the program for it.

use nix::{
    errno::Errno,
    poll::{poll, PollFd, PollFlags},
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        stat::fstat,
    },
};
use std::{
    io::{self, Write},
    os::fd::AsFd,
    ptr,
    sync::OnceLock,
};

/// How many milliseconds a line waits for room in a pipe.
const PATIENCE: u16 = 1000;

/// Whether descriptor 2 is the file that it was at the first call. A program that has closed it may
/// have opened its data there.
pub fn is_standard_error_intact() -> bool {
    static FIRST: OnceLock<Option<(libc::dev_t, libc::ino_t)>> = OnceLock::new();
    let now = fstat(io::stderr()).ok().map(|about| (about.st_dev, about.st_ino));
    *FIRST.get_or_init(|| now) == now && now.is_some()
}

/// Whether a terminal would act on it, or reorder the text around it.
pub fn is_an_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Paths and names come from outside, so this spells out whatever [`is_an_escape`].
pub fn tame(text: &str) -> String {
    let spell = |c: char| if is_an_escape(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

/// Prints one line with one write, so that the lines of a job's ranks do not mix.
pub fn say(message: &str) {
    let line = format!("ummunotify: {}\n", tame(message));
    let stream = io::stderr();
    let has_room = || poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PATIENCE);
    if is_standard_error_intact() && has_room() != Ok(0) {
        let _ = without_signals(|| (&stream).write_all(line.as_bytes()));
    }
}

/// Runs `write` so that a closed pipe or a limit on file sizes is only an error, and no signal.
pub(super) fn without_signals(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGPIPE, Signal::SIGXFSZ]);
    let mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = write().inspect_err(|error| {
        let raised = match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EPIPE) => SigSet::from(Signal::SIGPIPE),
            Some(Errno::EFBIG) => SigSet::from(Signal::SIGXFSZ),
            _ => return,
        };
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: The set and the time are valid, and the details are optional.
        unsafe { libc::sigtimedwait(raised.as_ref(), ptr::null_mut(), &at_once) };
    });
    mask.thread_set_mask()?;
    result
}

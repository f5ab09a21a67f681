//! Writes a line to standard error, without ever harming the program for it.

use super::said;
use nix::{
    errno::Errno,
    fcntl::{fcntl, FcntlArg},
    poll::{poll, PollFd, PollFlags},
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        stat::fstat,
    },
};
use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixDatagram},
    ptr,
    sync::OnceLock,
};
use ummunotify_launch::job::{self, Job};

/// How many milliseconds a line waits for room in a pipe.
const PATIENCE: u16 = 1000;

/// Whether descriptor 2 is the file that it was at the first call. A program that has closed it may
/// have opened its data there. An inherited descriptor is never close-on-exec.
pub fn is_standard_error_intact() -> bool {
    static FIRST: OnceLock<Option<(libc::dev_t, libc::ino_t)>> = OnceLock::new();
    let now = fstat(io::stderr()).ok().map(|about| (about.st_dev, about.st_ino));
    *FIRST.get_or_init(|| now) == now && fcntl(io::stderr(), FcntlArg::F_GETFD) == Ok(0)
}

/// Whether a terminal would act on it, or reorder the text around it.
pub fn is_a_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Paths and names come from outside, so this spells out whatever [`is_a_control`].
pub fn escape_controls(text: &str) -> String {
    let spell = |c: char| if is_a_control(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

/// Prints one line with one write, so that the lines of a job's ranks do not mix.
pub fn say(message: &str) {
    let line = format!("ummunotify: {}\n", escape_controls(message));
    let stream = io::stderr();
    let has_room = || poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PATIENCE);
    if is_standard_error_intact() && has_room() != Ok(0) {
        let _ = without_signals(|| (&stream).write_all(line.as_bytes()));
    }
}

/// Says it, with the rank and the host if the job has ranks.
pub(super) fn say_as(job: &Job, message: &str) {
    match job.rank {
        Some(rank) => say(&format!("rank {rank} on {}: {message}", job::host())),
        None => say(message),
    }
}

/// Gives bad news, unless another rank of this run on this node has spoken of `topic`. Returns whether it
/// has. A site that protects every job gets it in the system's log too.
pub(super) fn say_once(job: &Job, topic: &str, message: &str) -> bool {
    let is_first =
        job.rank.is_none_or(|rank| said::is_first(&format!("{topic} {}", job.name), rank));
    if is_first {
        say_as(job, message);
    }
    if is_first && job.is_the_sites() {
        log(&format!("job {}: {message}", job.id.as_deref().unwrap_or("?")));
    }
    is_first
}

/// libc's `syslog` can wait for the daemon, and shares its state with the program.
pub fn log(message: &str) {
    const PRIORITY: i32 = libc::LOG_USER | libc::LOG_WARNING;
    let line =
        format!("<{PRIORITY}>ummunotify[{}]: {}", std::process::id(), escape_controls(message));
    let socket = UnixDatagram::unbound().and_then(|it| it.set_nonblocking(true).map(|()| it));
    let _ = socket.and_then(|socket| socket.send_to(line.as_bytes(), "/dev/log"));
}

/// Says something that is true of all the job's ranks, once for this node.
pub fn warn(message: &str) {
    say_once(&Job::current(), message, message);
}

/// Runs `write` so that a closed pipe or a limit on file sizes is only an error, and no signal.
pub(crate) fn without_signals(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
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

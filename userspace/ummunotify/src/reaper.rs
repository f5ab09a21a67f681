//! A thread that sleeps on the device, so that dead pins go while the application computes.

use crate::{memory::ForkWord, Error, Result};
use nix::{
    errno::Errno,
    poll::{poll, PollFd, PollFlags, PollTimeout},
    sys::{
        eventfd::{EfdFlags, EventFd},
        signal::{SigSet, SigmaskHow},
    },
};
use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    thread::{self, JoinHandle},
};

/// Runs a drain whenever a monitor's descriptor is readable, until it is dropped.
///
/// [`Builder::reaper`](crate::Builder::reaper) gives a cache one. The thread blocks all signals.
pub struct Reaper {
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
    process: ForkWord,
}

impl Reaper {
    /// Starts the thread. It ends early if `drain` fails, since it would otherwise spin.
    pub fn spawn(
        device: BorrowedFd<'_>,
        mut drain: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        const ACTION: &str = "start the reaper thread";
        let device = device.try_clone_to_owned().map_err(|error| Error::os(ACTION, error))?;
        let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
        let stop = Arc::new(stop.map_err(|errno| Error::os(ACTION, errno))?);
        let (process, stopped) = (ForkWord::new()?, stop.clone());
        let body = move || loop {
            let mut fds =
                [stopped.as_fd(), device.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut fds, PollTimeout::NONE) {
                Err(Errno::EINTR) => {}
                Ok(_) if fds[0].any() == Some(false) && drain().is_ok() => {}
                _ => return,
            }
        };

        // The thread inherits this mask, so it never takes a signal meant for the application.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
        let thread = thread::Builder::new().name("ummunotify".into()).spawn(body);
        let _ = mask.and_then(|mask| mask.thread_set_mask());
        let thread = Some(thread.map_err(|error| Error::os(ACTION, error))?);
        Ok(Self { stop, thread, process })
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.process.check().is_err() {
            // The thread is the parent's, and so is the other end of `stop`.
            std::mem::forget(thread);
        } else if let (Some(thread), Ok(_)) = (thread, self.stop.write(1)) {
            let _ = thread.join();
        }
    }
}

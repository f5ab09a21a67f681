//! A thread that sleeps on the device, so that dead pins go while the application computes.

use crate::{
    descriptor::Descriptor,
    memory::ForkWord,
    thread::{Thread, NAME},
    Error, Result,
};
use nix::{
    errno::Errno,
    fcntl::OFlag,
    poll::{poll, PollFd, PollFlags},
    unistd,
};
use std::{
    fs,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

/// How often an idle thread looks whether the program is still there.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Whether the program's own threads have all ended, as they can after `main` calls `pthread_exit`.
fn is_left_alone() -> bool {
    let is_ours = |task: &fs::DirEntry| {
        fs::read(task.path().join("comm")).is_ok_and(|name| name.trim_ascii() == NAME.to_bytes())
    };
    // The first thread stays in the list, and may have any name.
    let is_first = |task: &fs::DirEntry| task.file_name() == *std::process::id().to_string();
    crate::read_proc::<procfs_core::process::Stat>("/proc/self/stat")
        .is_some_and(|stat| stat.state == 'Z')
        && fs::read_dir("/proc/self/task")
            .is_ok_and(|tasks| tasks.flatten().all(|task| is_first(&task) || is_ours(&task)))
}

/// Runs a drain whenever a monitor's descriptor is readable, until it is dropped.
///
/// A process's caches share one. The thread blocks all signals. It
/// ends by itself within a second of the last of the program's own threads.
pub struct Reaper {
    files: Arc<Files>,
    thread: Option<Thread>,
    process: ForkWord,
}

struct Files {
    device: Descriptor,
    /// A byte in this pipe stops the thread.
    stopped: Descriptor,
    stop: Descriptor,
}

impl Files {
    /// A pipe's inode is its own, and what closes one of our descriptors takes its neighbours too.
    fn are_ours(&self) -> bool {
        [&self.device, &self.stopped, &self.stop].iter().all(|file| file.has_its_inode())
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        if !self.are_ours() {
            self.device.give_up();
        }
    }
}

impl Reaper {
    /// Starts the thread. It ends early if `drain` fails, since it would otherwise spin.
    pub fn spawn(
        device: BorrowedFd<'_>,
        mut drain: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        Self::ticking(device, move |woken| {
            (woken.is_none() || drain().is_ok()).then_some(Duration::MAX)
        })
    }

    /// The thread's own copy of the descriptor, unless other code has closed it.
    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.files.are_ours().then(|| self.files.device.as_fd())
    }

    /// `work` is also called after each sleep that nothing has ended, and then gets no descriptor. It
    /// returns the longest next sleep, or `None` to end the thread.
    pub(crate) fn ticking(
        device: BorrowedFd<'_>,
        mut work: impl FnMut(Option<BorrowedFd<'_>>) -> Option<Duration> + Send + 'static,
    ) -> Result<Self> {
        const ACTION: &str = "start the reaper thread";
        // Without this, the thread could not tell when to end.
        fs::metadata("/proc/self/stat").map_err(|error| Error::os(ACTION, error))?;
        let device = device.try_clone_to_owned().map_err(|error| Error::os(ACTION, error))?;
        let (stopped, stop) =
            unistd::pipe2(OFlag::O_CLOEXEC).map_err(|errno| Error::os(ACTION, errno))?;
        let [device, stopped, stop] = [device, stopped, stop].map(Descriptor::new);
        let files = Arc::new(Files { device: device?, stopped: stopped?, stop: stop? });
        let (process, theirs) = (ForkWord::new()?, files.clone());
        let mut sleep = Some(LONGEST_SLEEP);
        let body = move || {
            while let Some(milliseconds) = sleep.map(|it| it.min(LONGEST_SLEEP).as_millis() as u16)
            {
                let mut fds = [&theirs.stopped, &theirs.device]
                    .map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN));
                sleep = match poll(&mut fds, milliseconds) {
                    Err(Errno::EINTR) => sleep,
                    Ok(0) if theirs.are_ours() && !is_left_alone() => work(None),
                    Ok(1..) if fds[0].any() == Some(false) && theirs.are_ours() => {
                        work(Some(theirs.device.as_fd()))
                    }
                    _ => None,
                };
            }
        };
        let thread = Some(Thread::spawn(body).map_err(|error| Error::os(ACTION, error))?);
        Ok(Self { files, thread, process })
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.process.check().is_err() {
            // The thread is the parent's, and so is the other end of `stop`.
            std::mem::forget(thread);
        } else if self.files.are_ours() && unistd::write(&self.files.stop, &[0]).is_ok() {
            thread.into_iter().for_each(Thread::join);
        }
    }
}

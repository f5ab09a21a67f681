//! A thread that drains soon after each change, while the program may be calling no transport.
//!
//! It finds the pins that the program holds before those are released, and gets a missed change into the
//! report before the process is killed. It also tells libfabric of freed buffers, which would otherwise stay
//! pinned until a miss. Freshness never depends on it.

use super::trace;
use crate::pins::Watcher;
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    eventfd::{EfdFlags, EventFd},
    stat::fstat,
};
use std::{
    os::fd::AsFd,
    sync::{
        atomic::{AtomicBool, Ordering::SeqCst},
        OnceLock,
    },
    thread,
    time::Duration,
};
use ummunotify::Reaper;

/// A program that keeps freeing buffers wakes the thread only this often, unless it is traced.
const REST: Duration = Duration::from_millis(20);

pub(crate) struct Helper {
    /// Rings for an event that another thread has already read.
    bell: EventFd,
    /// The program may have closed the bell, and opened its data in that place.
    bell_inode: (libc::dev_t, libc::ino_t),
    is_listening: AtomicBool,
    pub(crate) purge: OnceLock<fn()>,
    _thread: Reaper,
}

impl Helper {
    pub(crate) fn start(watcher: &'static Watcher) -> Option<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok()?;
        let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok()?;
        for fd in [watcher.monitor.as_fd(), bell.as_fd()] {
            either.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).ok()?;
        }
        let wake = move || watcher.helper().map_or(Ok(()), |helper| helper.wake(watcher));
        Some(Self {
            bell_inode: fstat(&bell).map(|it| (it.st_dev, it.st_ino)).ok()?,
            _thread: Reaper::spawn(either.0.as_fd(), wake).ok()?,
            bell,
            is_listening: true.into(),
            purge: OnceLock::new(),
        })
    }

    /// A signal handler may call it.
    pub(crate) fn ring(&self) {
        if self.is_listening.swap(false, SeqCst)
            && fstat(&self.bell).is_ok_and(|it| (it.st_dev, it.st_ino) == self.bell_inode)
        {
            let _ = self.bell.write(1);
        }
    }

    fn wake(&self, watcher: &Watcher) -> ummunotify::Result<()> {
        self.is_listening.store(false, SeqCst);
        self.work(watcher)?;
        if !watcher.is_tracing {
            thread::sleep(REST);
        }
        let _ = self.bell.read();
        self.is_listening.store(true, SeqCst);
        self.work(watcher)
    }

    /// It fails if the device has been taken from us, which would then stay readable for ever.
    fn work(&self, watcher: &Watcher) -> ummunotify::Result<()> {
        let posted = trace::posted();
        watcher.catch_up()?;
        if !posted.is_empty() {
            trace::hand_out(watcher, posted);
        }
        self.purge.get().inspect(|purge| purge());
        Ok(())
    }
}

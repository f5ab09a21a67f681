//! A thread that tells a cache of freed buffers, which would otherwise stay pinned until a miss.
//!
//! Freshness never depends on it. It lives only as long as some thread that has used the cache, so
//! it cannot keep a process alive whose own threads have all ended.

use crate::host::lock;
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    eventfd::{EfdFlags, EventFd},
};
use std::{
    ffi::c_void,
    os::fd::AsFd,
    ptr,
    sync::{
        atomic::{AtomicBool, Ordering::SeqCst},
        Mutex,
    },
    thread,
    time::Duration,
};
use ummunotify::{Monitor, Reaper};

/// A program that keeps freeing buffers wakes the thread only this often.
const REST: Duration = Duration::from_millis(20);

pub(super) struct Purger {
    monitor: &'static Monitor,
    purge: fn(),
    /// Rings for an event that another thread has already read.
    bell: EventFd,
    /// Readable when the bell or the device is.
    either: Epoll,
    is_listening: AtomicBool,
    /// Its destructor is how we learn that an enlisted thread is ending.
    key: libc::pthread_key_t,
    /// How many threads are enlisted, and our own.
    threads: Mutex<(usize, Option<Reaper>)>,
}

impl Purger {
    pub(super) fn new(monitor: &'static Monitor, purge: fn()) -> Option<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok()?;
        let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok()?;
        for fd in [monitor.as_fd(), bell.as_fd()] {
            either.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).ok()?;
        }
        let mut key = 0;
        // SAFETY: The library is never unloaded, and `enlist` stores what `leave` expects.
        let has_key = unsafe { libc::pthread_key_create(&mut key, Some(leave)) } == 0;
        let (is_listening, threads) = (true.into(), Mutex::default());
        has_key.then_some(Self { monitor, purge, bell, either, is_listening, key, threads })
    }

    /// Keeps the thread running until the calling one ends.
    pub(super) fn enlist(&'static self) {
        // SAFETY: The key is ours, and is never deleted.
        let is_new = unsafe {
            libc::pthread_getspecific(self.key).is_null()
                && libc::pthread_setspecific(self.key, ptr::from_ref(self).cast()) == 0
        };
        if is_new {
            let (enlisted, ours) = &mut *lock(&self.threads);
            *enlisted += 1;
            if ours.is_none() {
                *ours = Reaper::spawn(self.either.0.as_fd(), || self.wake()).ok();
            }
        }
    }

    pub(super) fn ring(&self) {
        if self.is_listening.swap(false, SeqCst) {
            let _ = self.bell.write(1);
        }
    }

    fn wake(&self) -> ummunotify::Result<()> {
        self.is_listening.store(false, SeqCst);
        (self.purge)();
        thread::sleep(REST);
        let _ = self.bell.read();
        self.is_listening.store(true, SeqCst);
        (self.purge)();
        // If the device has been taken from us, it would stay readable for ever.
        super::Watcher::get().map_or(Ok(()), |watcher| watcher.drained().map(drop))
    }
}

/// # Safety
///
/// Only for libc to call, with what `enlist` stored.
unsafe extern "C" fn leave(purger: *mut c_void) {
    // SAFETY: A purger is never freed.
    let purger = unsafe { &*purger.cast::<Purger>() };
    if purger.monitor.check_process().is_ok() {
        let mut threads = lock(&purger.threads);
        threads.0 -= 1;
        let ours = (threads.0 == 0).then(|| threads.1.take());
        // Another thread may be waiting to enlist, with a lock that ours needs before it can stop.
        drop(threads);
        crate::host::uncancelled(|| drop(ours));
    }
}

//! The one thread that unpins freed memory for all of a process's caches, and how it is paused at
//! `fork` and at exit.

use super::{await_a_moment, Process};
use crate::{Reaper, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::{
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        Mutex, MutexGuard, Once, PoisonError,
    },
    thread,
    time::{Duration, Instant},
};

/// A program that goes on using its cache gets there first, and wakes the thread only this often.
const HEAD_START: Duration = Duration::from_millis(1);

/// How soon the thread comes back for what it could not finish.
const SOON: Duration = Duration::from_millis(20);

const BETWEEN_GPU_CHECKS: Duration = Duration::from_millis(100);

const BETWEEN_COUNTS: Duration = Duration::from_millis(900);

/// When the thread last did what no event asks for.
struct LastRuns {
    count: Instant,
    gpu_check: Instant,
    has_gpu_memory: bool,
}

#[derive(Default)]
pub(super) struct Reaping {
    /// It sleeps on an epoll set of the caches' descriptors.
    thread: Mutex<Option<Reaper>>,
    /// How many reasons it has to keep out of the backends.
    pauses: AtomicUsize,
    is_busy: AtomicBool,
}

impl Reaping {
    fn thread(&self) -> MutexGuard<'_, Option<Reaper>> {
        self.thread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn stop_if(&self, is_needless: impl FnOnce() -> bool) {
        let stopped = self.thread().take_if(|_| is_needless());
        drop(stopped);
    }

    fn pause(&self) {
        self.pauses.fetch_add(1, SeqCst);
        await_a_moment(|| !self.is_busy.load(SeqCst));
    }
}

impl Process {
    /// Has the thread wake when `device` becomes readable, and starts it if need be.
    pub(super) fn reap_for(&'static self, device: BorrowedFd<'_>) -> Result<()> {
        let failure = |errno| crate::Error::os("start the reaper thread", errno);
        let mut thread = self.reaping.thread();
        // Whoever has closed a cache's descriptor may have closed the thread's too.
        if thread.as_ref().and_then(Reaper::fd).is_none() {
            let set = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failure)?;
            let mut last = LastRuns {
                count: Instant::now(),
                gpu_check: Instant::now(),
                has_gpu_memory: false,
            };
            *thread = Some(Reaper::ticking(set.0.as_fd(), move |woken| {
                Some(self.reap(woken, &mut last))
            })?);
        }
        let set = thread.as_ref().and_then(Reaper::fd).map_or(-1, |set| set.as_raw_fd());
        let mut event =
            libc::epoll_event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, u64: 0 };
        // SAFETY: It only reads the event.
        let status =
            unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, device.as_raw_fd(), &mut event) };
        nix::errno::Errno::result(status).map(drop).map_err(failure)
    }

    /// `woken` is the epoll set, if that is readable. Returns how long to sleep at most.
    fn reap(&self, woken: Option<BorrowedFd<'_>>, last: &mut LastRuns) -> Duration {
        if let Some(set) = woken {
            thread::sleep(HEAD_START);
            let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
            // SAFETY: There is room for that many. Which they are does not matter.
            unsafe { libc::epoll_wait(set.as_raw_fd(), events.as_mut_ptr(), 64, 0) };
        }
        self.reaping.is_busy.store(true, SeqCst);
        let mut has_more = self.reaping.pauses.load(SeqCst) > 0;
        if !has_more {
            self.each(|cache| has_more |= cache.reap());
            if last.gpu_check.elapsed() >= BETWEEN_GPU_CHECKS {
                (last.gpu_check, last.has_gpu_memory) = (Instant::now(), false);
                self.each(|cache| last.has_gpu_memory |= cache.reap_gpu_memory());
            }
            if last.count.elapsed() > BETWEEN_COUNTS {
                last.count = Instant::now();
                self.pool.recount();
                while self.evict_from_pool(self.pool.bytes().saturating_sub(self.pool.share()), 0) {
                }
            }
        }
        self.reaping.is_busy.store(false, SeqCst);
        match (has_more, last.has_gpu_memory) {
            (true, _) => SOON,
            (false, true) => BETWEEN_GPU_CHECKS,
            (false, false) => Duration::MAX,
        }
    }
}

/// A child must not inherit a backend's lock from our thread, nor lack pages for an idle entry's sake.
/// And at exit, the program may be destroying what its backends need.
pub(super) fn install_handlers() {
    extern "C" fn before_fork() {
        Process::ours().inspect(|process| {
            process.reaping.pause();
            process.each(|cache| cache.prepare_for_a_fork());
        });
    }
    extern "C" fn after_fork() {
        let resume = |pauses: usize| pauses.checked_sub(1);
        Process::ours().inspect(|it| _ = it.reaping.pauses.fetch_update(SeqCst, SeqCst, resume));
    }
    extern "C" fn at_exit() {
        Process::ours().inspect(|process| process.reaping.pause());
    }
    static ONCE: Once = Once::new();
    // SAFETY: The functions take nothing, and may run on any thread.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork), None);
        libc::atexit(at_exit);
    });
}

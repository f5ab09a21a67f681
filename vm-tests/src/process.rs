//! Children, threads and signals.

use nix::{
    sys::{
        resource::{getrusage, UsageWho},
        signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal},
        wait::{waitpid, WaitStatus},
    },
    unistd::{self, ForkResult, Pid, Uid},
};
use std::{
    io::Write,
    panic::{catch_unwind, AssertUnwindSafe},
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

pub struct Child(pub Pid);

/// Forks, and runs `body` in the child. A panic there becomes a failing exit status.
pub fn fork(body: impl FnOnce()) -> Child {
    // SAFETY: Tests run one at a time, and glibc keeps its allocator usable in the child.
    match unsafe { unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Child(child),
        ForkResult::Child => {
            // Past the test runner's capture, which dies with the child.
            std::panic::set_hook(Box::new(|info| drop(writeln!(std::io::stderr(), "{info}"))));
            exit(i32::from(catch_unwind(AssertUnwindSafe(body)).is_err()))
        }
    }
}

pub fn exit(status: i32) -> ! {
    // SAFETY: It has no preconditions.
    unsafe { libc::_exit(status) }
}

impl Child {
    pub fn wait(self) -> WaitStatus {
        loop {
            match waitpid(self.0, None) {
                Err(nix::errno::Errno::EINTR) => {}
                status => return status.unwrap(),
            }
        }
    }

    #[track_caller]
    pub fn succeeds(self) {
        let status = self.wait();
        assert!(matches!(status, WaitStatus::Exited(_, 0)), "the child failed: {status:?}");
    }

    #[track_caller]
    pub fn is_killed(self) {
        let status = self.wait();
        assert!(matches!(status, WaitStatus::Signaled(_, Signal::SIGKILL, _)), "{status:?}");
    }

    #[track_caller]
    pub fn kill(self) {
        signal::kill(self.0, Signal::SIGKILL).unwrap();
        self.is_killed();
    }
}

#[track_caller]
pub fn in_child(body: impl FnOnce()) {
    fork(body).succeeds();
}

pub fn become_nobody() {
    become_user(65534);
}

pub fn become_user(id: u32) {
    unistd::setgid(id.into()).unwrap();
    unistd::setuid(Uid::from_raw(id)).unwrap();
    // Changing user took away our own /proc files.
    nix::sys::prctl::set_dumpable(true).unwrap();
}

/// Runs a shell command that must succeed, and returns all that it printed.
#[track_caller]
pub fn sh(command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "`{command}` failed with {}:\n{text}", output.status);
    text
}

/// Runs `body` while `count` threads each repeat `noise`.
pub fn beside<R>(count: usize, noise: impl Fn(usize) + Sync, body: impl FnOnce() -> R) -> R {
    let (stop, started) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        for index in 0..count {
            let (stop, started, noise) = (&stop, &started, &noise);
            scope.spawn(move || {
                started.fetch_add(1, Ordering::Relaxed);
                while !stop.load(Ordering::Relaxed) {
                    noise(index);
                }
            });
        }
        crate::eventually("the threads start", || started.load(Ordering::Relaxed) == count);
        let result = catch_unwind(AssertUnwindSafe(body));
        stop.store(true, Ordering::Relaxed);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Keeps the calling thread on one CPU.
pub fn run_on(cpu: usize) {
    let mut set = nix::sched::CpuSet::new();
    set.set(cpu).unwrap();
    nix::sched::sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}

/// Makes the calling thread run ahead of all ordinary ones.
pub fn become_real_time() {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: It only reads the priority.
    assert_eq!(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) }, 0);
}

/// Whether the calling thread went to sleep during `body`. Preemption does not count.
pub fn sleeps(body: impl FnOnce()) -> bool {
    let switches = || getrusage(UsageWho::RUSAGE_THREAD).unwrap().voluntary_context_switches();
    let before = switches();
    body();
    switches() != before
}

/// Counts `signal` from now on, without `SA_RESTART`. Use it in a child.
pub fn count_signals(signal: Signal) -> impl Fn() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        COUNT.fetch_add(1, Ordering::Relaxed);
    }
    let action = SigAction::new(SigHandler::Handler(count), SaFlags::empty(), SigSet::empty());
    // SAFETY: The handler only touches an atomic.
    unsafe { signal::sigaction(signal, &action) }.unwrap();
    || COUNT.load(Ordering::Relaxed)
}

/// Runs `body` while another thread keeps signalling this one. Use it in a child.
pub fn in_signal_storm(body: impl FnOnce()) {
    use nix::sys::pthread::{pthread_kill, pthread_self};
    let count = count_signals(Signal::SIGUSR1);
    let me = pthread_self();
    let noise = |_| {
        pthread_kill(me, Signal::SIGUSR1).unwrap();
        thread::sleep(std::time::Duration::from_millis(1));
    };
    beside(1, noise, body);
    assert!(count() > 0);
}

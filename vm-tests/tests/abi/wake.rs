use nix::{
    errno::Errno,
    fcntl::{fcntl, FcntlArg, OFlag},
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        signal::Signal,
    },
};
use std::{os::fd::AsRawFd, thread, time::Duration};
use vm_tests::{device::*, memory::*, process::*};

/// Calls `wait`, which must sleep until another thread has discarded `memory`.
fn woken_by_discard(memory: &Mapping, wait: impl FnOnce()) {
    let stat = format!("/proc/self/task/{}/stat", nix::unistd::gettid());
    thread::scope(|scope| {
        scope.spawn(|| {
            let asleep = || std::fs::read_to_string(&stat).unwrap().contains(") S ");
            vm_tests::eventually("the waiter sleeps", asleep);
            thread::sleep(Duration::from_millis(20));
            discard(memory.range());
        });
        assert!(sleeps(wait));
    });
}

#[test]
fn read_blocks_until_an_event() {
    let (memory, dev) = (Mapping::pages(1), Dev::with_flags(0).unwrap());
    dev.register(memory.range(), 1).unwrap();
    woken_by_discard(&memory, || assert_eq!(dev.read(4).unwrap().len(), 2));
}

#[test]
fn a_signal_interrupts_a_blocked_read() {
    in_child(|| {
        let dev = Dev::with_flags(0).unwrap();
        in_signal_storm(|| assert_eq!(dev.read(1), Err(Errno::EINTR)));
    });
}

#[test]
fn poll_and_epoll_are_ready_exactly_while_something_is_pending_or_owed() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
    epoll.add(&dev.file, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT, 0)).unwrap();
    let wait = |timeout| epoll.wait(&mut [EpollEvent::empty()], timeout).unwrap() == 1;
    let ready = || (dev.is_readable(), wait(EpollTimeout::ZERO));

    dev.register(memory.range(), 1).unwrap();
    assert_eq!(ready(), (false, false));
    woken_by_discard(&memory, || assert!(wait(EpollTimeout::NONE)));
    assert_eq!(ready(), (true, true));
    dev.read(1).unwrap();
    assert_eq!(ready(), (true, true), "a LAST is owed");
    dev.read(1).unwrap();
    assert_eq!(ready(), (false, false));
}

#[test]
fn sigio_comes_when_a_quiet_region_becomes_pending() {
    in_child(|| {
        let signals = count_signals(Signal::SIGIO);
        let (memory, dev) = (Mapping::pages(1), Dev::open());
        // SAFETY: The command takes an integer.
        unsafe { libc::fcntl(dev.file.as_raw_fd(), libc::F_SETOWN, std::process::id()) };
        fcntl(&dev.file, FcntlArg::F_SETFL(OFlag::O_ASYNC | OFlag::O_NONBLOCK)).unwrap();
        dev.register(memory.range(), 1).unwrap();
        for expected in [1, 2] {
            discard(memory.range());
            discard(memory.range());
            assert_eq!(signals(), expected);
            dev.drain();
        }
        fcntl(&dev.file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        discard(memory.range());
        assert_eq!(signals(), 2);
    });
}

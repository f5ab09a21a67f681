//! The crate's monitor, over the real device.

use nix::fcntl::{fcntl, FcntlArg};
use std::os::fd::AsFd;
use ummunotify::{Error, Event, Monitor};
use vm_tests::{device::is_readable, memory::*, process::*, system};

fn events(monitor: &Monitor) -> Vec<Event> {
    let mut events = Vec::new();
    monitor.process(|event| events.push(event)).unwrap();
    events
}

#[test]
fn it_reports_what_changed_and_why() {
    let (memory, monitor) = (Mapping::pages(4), Monitor::open().unwrap());
    assert_eq!(fcntl(&monitor, FcntlArg::F_GETFD), Ok(libc::FD_CLOEXEC));
    monitor.register(memory.range(), 7).unwrap();
    assert!(!monitor.changed());
    replace(memory.page(1));
    assert!(monitor.changed() && is_readable(monitor.as_fd()));
    let [event] = &events(&monitor)[..] else { panic!() };
    assert_eq!((event.cookie, &event.range), (7, &memory.page(1)));
    assert_eq!((event.exact, event.unmapped, event.replaced), (true, true, false));
    assert!(!monitor.changed() && !is_readable(monitor.as_fd()));

    discard(memory.range());
    monitor.deregister(7).unwrap();
    assert_eq!(events(&monitor), []);
    assert!(!monitor.changed());
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn bad_calls_are_told_apart() {
    let monitor = Monitor::open().unwrap();
    monitor.register(0..1, 1).unwrap();
    assert!(matches!(monitor.register(5..6, 1), Err(Error::CookieInUse(1))));
    assert!(matches!(monitor.deregister(2), Err(Error::UnknownCookie(2))));
    for range in [5..5, 6..5, 0x1ff << 55..usize::MAX] {
        assert!(matches!(monitor.register(range, 2), Err(Error::BadRange(_))));
    }
    monitor.register(5..6, 2).unwrap();
}

#[test]
fn hooks_refuse_memory_whose_changes_need_no_event() {
    let (memory, hooks) = (Mapping::pages(2), ummunotify::Hooks::from(Monitor::open().unwrap()));
    protect(memory.page(1), libc::PROT_NONE).unwrap();
    hooks.watch(memory.page(0)).unwrap();
    assert!(matches!(hooks.watch(memory.page(1)), Err(Error::NotOrdinary(_))));
}

#[test]
fn an_absent_denied_or_full_device_is_told_apart() {
    let _module = system::Module::unloaded();
    assert!(matches!(Monitor::open(), Err(Error::NotLoaded)));
    system::insmod("max_regions=0").unwrap();
    assert!(matches!(Monitor::open().unwrap().register(0..1, 1), Err(Error::LimitReached)));
    let _restricted = system::Module::restricted();
    in_child(|| {
        become_nobody();
        assert!(matches!(Monitor::open(), Err(Error::PermissionDenied)));
    });
}

#[test]
fn a_child_fails_at_once_and_leaves_the_parent_alone() {
    let memory = Mapping::shared(1);
    let mut monitor = Some(Monitor::open().unwrap());
    monitor.as_ref().unwrap().register(memory.range(), 1).unwrap();
    in_child(|| {
        let monitor = monitor.take().unwrap();
        assert!(monitor.changed());
        assert!(matches!(monitor.register(0..1, 2), Err(Error::Forked)));
        assert!(matches!(monitor.deregister(1), Err(Error::Forked)));
        assert!(matches!(monitor.process(drop), Err(Error::Forked)));
        drop(monitor);
        assert!(!Monitor::open().unwrap().changed());
    });
    let monitor = monitor.unwrap();
    assert!(!monitor.changed());
    discard(memory.range());
    assert_eq!(events(&monitor).len(), 1);
}

#[test]
fn a_drain_ends_while_a_thread_keeps_the_queue_full() {
    let (memory, monitor) = (Mapping::pages(1), Monitor::open().unwrap());
    (0..500).for_each(|cookie| monitor.register(memory.range(), cookie).unwrap());
    let drain_all = || {
        discard(memory.range());
        let seen: std::collections::BTreeSet<_> =
            events(&monitor).iter().map(|e| e.cookie).collect();
        assert_eq!(seen.len(), 500);
    };
    beside(1, |_| discard(memory.range()), || (0..5).for_each(|_| drain_all()));
}

//! The rules of a drain, over the simulator. The VM tests cover the real device.

use std::{
    panic::{catch_unwind, AssertUnwindSafe},
    sync::mpsc,
    thread,
};
use ummunotify::{Error, Monitor, Simulator};

/// A monitor with `count` ranges, which have all fired.
fn fired(count: u64) -> (Simulator, Monitor) {
    let (simulator, monitor) = Simulator::new().unwrap();
    (0..count).for_each(|cookie| monitor.register(10..20, cookie).unwrap());
    simulator.unmap(0..100);
    (simulator, monitor)
}

fn cookies(monitor: &Monitor) -> Vec<u64> {
    let mut cookies = Vec::new();
    monitor.process(|event| cookies.push(event.cookie)).unwrap();
    cookies
}

#[test]
fn a_drain_spans_many_reads() {
    for count in [1, 63, 64, 65, 1000] {
        let (_simulator, monitor) = fired(count);
        assert_eq!(cookies(&monitor), Vec::from_iter(0..count));
        assert!(!monitor.changed());
        assert_eq!(cookies(&monitor), []);
    }
}

#[test]
fn changed_stays_true_until_the_callback_returns() {
    let (_simulator, monitor) = fired(1);
    let (entered, has_entered) = mpsc::channel();
    let (leave, may_leave) = mpsc::channel();
    let monitor = &monitor;
    thread::scope(|scope| {
        scope.spawn(move || {
            monitor.process(|_| entered.send(()).map(|()| may_leave.recv().unwrap()).unwrap())
        });
        has_entered.recv().unwrap();
        assert!(monitor.changed());
        let second = scope.spawn(|| (cookies(monitor), monitor.changed()));
        leave.send(()).unwrap();
        assert_eq!(second.join().unwrap(), (vec![], false));
    });
}

#[test]
fn a_callback_cannot_drain() {
    let (_simulator, monitor) = fired(1);
    let mut inner = None;
    monitor.process(|_| inner = Some(monitor.process(drop))).unwrap();
    assert!(matches!(inner, Some(Err(Error::Reentered))));
}

#[test]
fn deregistering_drops_events_already_read_but_not_those_of_the_next_use() {
    let (simulator, monitor) = fired(3);
    let mut seen = Vec::new();
    let callback = |event: ummunotify::Event| {
        if event.cookie == 0 {
            monitor.deregister(1).unwrap();
            monitor.register(200..300, 1).unwrap();
            simulator.unmap(200..300);
        }
        seen.push(event.cookie);
    };
    monitor.process(callback).unwrap();
    assert_eq!(seen, [0, 2]);
    assert!(monitor.changed());
    assert_eq!(cookies(&monitor), [1]);
}

#[test]
fn a_panic_loses_no_event() {
    let (simulator, monitor) = fired(3);
    let drain = || monitor.process(|event| assert_ne!(event.cookie, 1));
    assert!(catch_unwind(AssertUnwindSafe(drain)).is_err());
    assert!(monitor.changed());
    simulator.unmap(0..100);
    assert_eq!(cookies(&monitor), [1, 2, 0, 1, 2]);
    assert!(!monitor.changed());
}

#[test]
fn a_drain_ends_while_the_queue_stays_full() {
    let (simulator, monitor) = fired(200);
    let mut seen = std::collections::BTreeSet::new();
    let callback = |event: ummunotify::Event| {
        seen.insert(event.cookie);
        simulator.unmap(0..100);
    };
    monitor.process(callback).unwrap();
    assert_eq!(seen.len(), 200);
    assert!(monitor.changed());
}

#[test]
fn a_watch_can_be_dropped_while_the_event_that_ends_it_waits() {
    use ummunotify::WatchOptions;
    let (simulator, monitor) = Simulator::new().unwrap();
    for cookie in 0..3 {
        monitor.register_with(0..9, cookie, WatchOptions::new().once()).unwrap();
    }
    simulator.unmap(0..1);
    let mut seen = Vec::new();
    let callback = |event: ummunotify::Event| {
        seen.push((event.cookie, event.ended));
        monitor.deregister(1).unwrap();
        monitor.register_with(20..30, 7, WatchOptions::new().replacing(2)).unwrap();
    };
    monitor.process(callback).unwrap();
    assert_eq!((seen, simulator.watches()), (vec![(0, true)], 1));
    assert!(matches!(monitor.deregister(0), Err(Error::UnknownCookie(0))));
}

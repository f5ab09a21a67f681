//! The ordering guarantee: a pin made after REGISTER, or after a read, is never silently stale.
//!
//! One thread zaps a long range. As soon as that has begun, another goes for its last page.

use serial_test::serial;
use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};
use vm_tests::{device::*, memory::*, pin::Pin, process::*, system, PAGE};

const PAGES: usize = 4096;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
pub enum Zap {
    DontNeed,
    HolePunch,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Racer {
    Register,
    Read,
}

/// Calls `body` once the zap of `memory` has started. Returns whether it was still under way.
fn during(zap: Zap, memory: &Mapping, body: impl FnOnce()) -> bool {
    memory.populate();
    let sentinel = Dev::open();
    sentinel.register(memory.page(0), 0).unwrap();
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        // A zap that is preempted by its racer would hardly race.
        run_on(0);
        scope.spawn(|| {
            run_on(1);
            match zap {
                Zap::DontNeed => discard(memory.range()),
                Zap::HolePunch => memory.punch(),
            }
            over.store(true, Ordering::SeqCst);
        });
        while sentinel.counter() == 0 {
            std::hint::spin_loop();
        }
        let under_way = !over.load(Ordering::SeqCst);
        body();
        under_way
    })
}

fn race_here(zap: Zap, racer: Racer) {
    let kind = if matches!(zap, Zap::DontNeed) { Kind::Anonymous } else { Kind::Memfd };
    let (memory, dev, pin) = (Mapping::new(kind, PAGES * PAGE), Dev::open(), Pin::default());
    let target = memory.page(PAGES - 1);
    // The first REGISTER subscribes, which would wait for the zap by itself.
    dev.register(0..1, 0).unwrap();
    let mut raced = 0;
    vm_tests::eventually("the race is entered", || {
        if racer == Racer::Read {
            dev.register(target.clone(), 1).unwrap();
        }
        let mut counter = dev.counter();
        raced += usize::from(during(zap, &memory, || {
            match racer {
                Racer::Register => dev.register(target.clone(), 1).unwrap(),
                Racer::Read => {
                    while dev.counter() == counter {}
                    assert_eq!(dev.cookies(), [1]);
                    counter += 1;
                }
            }
            pin.set(target.clone());
        }));
        assert!(pin.is_fresh(target.start) || dev.counter() != counter, "stale, with no event");
        dev.unregister(1).unwrap();
        raced == ROUNDS
    });
}

/// In a child, which keeps the CPU affinity to itself.
pub fn race(zap: Zap, racer: Racer) {
    in_child(|| race_here(zap, racer));
}

#[test]
fn register_against_dontneed() {
    race(Zap::DontNeed, Racer::Register);
}

#[test]
fn register_against_a_hole_punch() {
    race(Zap::HolePunch, Racer::Register);
}

#[test]
fn read_against_dontneed() {
    race(Zap::DontNeed, Racer::Read);
}

#[test]
fn read_against_a_hole_punch() {
    race(Zap::HolePunch, Racer::Read);
}

#[test]
fn signals_do_not_cut_the_wait_short() {
    for racer in [Racer::Register, Racer::Read] {
        in_child(|| in_signal_storm(|| race_here(Zap::DontNeed, racer)));
    }
}

#[test]
#[serial]
fn the_guarantee_holds_when_the_in_flight_table_overflows() {
    for parameters in ["in_flight_slots=0", "in_flight_slots=1"] {
        let _module = system::Module::with(parameters);
        for racer in [Racer::Register, Racer::Read] {
            in_child(|| {
                let others = Mapping::pages(3 * 64);
                let noise = |index: usize| {
                    let own = others.span(index * 64..index * 64 + 64);
                    advise(own.clone(), libc::MADV_POPULATE_WRITE).unwrap();
                    discard(own);
                };
                beside(3, noise, || race_here(Zap::DontNeed, racer));
            });
        }
    }
}

#[test]
fn unregister_does_not_wait_for_an_overlapping_zap() {
    in_child(|| {
        let (memory, dev) = (Mapping::pages(PAGES), Dev::open());
        vm_tests::eventually("the race is entered", || {
            dev.register(memory.range(), 1).unwrap();
            during(Zap::DontNeed, &memory, || assert!(!sleeps(|| dev.unregister(1).unwrap())))
        });
    });
}

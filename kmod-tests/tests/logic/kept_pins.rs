// SPDX-License-Identifier: GPL-2.0

//! The guarantee for certain regions: a client that keeps its pins on KEPT never holds an old frame
//! while the counter stands still.
//!
//! Invalidations start, act and end wherever a call lets go of the spinlock, and during its walks.
//! Many change nothing. Some come from another process, with so small a budget that most are deferred.

use crate::{
    device::*,
    settings::Limits,
    sys::{
        backend::{
            self,
            scheduler::{Pause, SCHEDULER},
        },
        helpers::{page, Page, IS_FOREIGN, PAGES, PERIOD},
        Invalidation, Kind,
    },
    uapi,
};
use fastrand::Rng;
use std::{cell::RefCell, collections::BTreeMap, ops::Range, rc::Rc};

/// Mostly a few pages near the border of two chunks, and at times several chunks.
fn random_pages(rng: &mut Rng) -> Range<usize> {
    let first = 512 * rng.usize(1..5) - 6 + rng.usize(..12);
    first..first + rng.usize(1..6) + if rng.u8(..32) == 0 { 1024 } else { 0 }
}

struct UnderWay {
    invalidation: Invalidation,
    /// The pages that it has yet to act on.
    victims: Vec<usize>,
}

struct Kernel {
    rng: Rng,
    under_way: Vec<UnderWay>,
    /// Makes keys and frames unique.
    serial: u64,
}

impl Kernel {
    fn start(&mut self) {
        let (rng, pages) = (&mut self.rng.fork(), random_pages(&mut self.rng));
        let kind = if rng.u8(..8) == 0 { Kind::Unmap } else { Kind::Other };
        let victims = Vec::from_iter((0..rng.usize(..3)).map(|_| rng.usize(pages.clone())));
        self.serial += 1;
        let invalidation = Invalidation { key: self.serial as usize, span: bytes(pages), kind };
        IS_FOREIGN.set(rng.bool());
        PERIOD.set(PERIOD.get() + u64::from(rng.u8(..4) == 0));
        backend::start(&invalidation);
        self.under_way.push(UnderWay { invalidation, victims });
    }

    fn act(&mut self, number: usize) {
        self.serial += 1;
        let new = match (self.rng.u8(..5), page(number)) {
            (0, _) => Page::Gone,
            (1, Page::Mapped(frame)) => Page::Reclaimed(frame),
            (4, Page::Mapped(frame)) => Page::Hidden(frame),
            (2, _) => Page::Reclaimed(self.serial << 32),
            _ => Page::Mapped(self.serial << 32),
        };
        PAGES.with_borrow_mut(|pages| pages.insert(number, new));
    }

    fn advance(&mut self) {
        assert!(!self.under_way.is_empty(), "a call sleeps with nothing under way");
        let which = self.rng.usize(..self.under_way.len());
        match self.under_way[which].victims.pop() {
            Some(number) => self.act(number),
            None => backend::end(&self.under_way.swap_remove(which).invalidation),
        }
    }

    fn run(&mut self, pause: Pause) {
        match (pause, self.rng.usize(..16)) {
            (Pause::Asleep, _) => self.advance(),
            (Pause::Subscribing, _) => {
                while !self.under_way.is_empty() {
                    self.advance();
                }
            }
            (_, 0) | (Pause::Unlocked, 1..4) => self.start(),
            (_, luck) if luck < 1 + 3 * self.under_way.len() => self.advance(),
            _ => {}
        }
    }

    fn pin(&mut self, number: usize) -> u64 {
        self.serial += 1;
        let frame = frame_of(number).unwrap_or(self.serial << 32);
        if page(number) != Page::Mapped(frame) {
            PAGES.with_borrow_mut(|pages| pages.insert(number, Page::Mapped(frame)));
        }
        frame
    }
}

fn frame_of(number: usize) -> Option<u64> {
    match page(number) {
        Page::Mapped(frame) | Page::Reclaimed(frame) | Page::Hidden(frame) => Some(frame),
        Page::Gone => None,
    }
}

struct Client {
    device: Device,
    kernel: Rc<RefCell<Kernel>>,
    pins: BTreeMap<u64, Vec<(usize, u64)>>,
    seen: u64,
    kept: usize,
}

impl Client {
    /// Reads once, and returns whether that reached the end. `new` has yet to have its first drain.
    fn read(&mut self, room: usize, new: Option<u64>) -> bool {
        let events = self.device.read(room).unwrap_or_default();
        for event in &events {
            let cookie = event.user_cookie_counter;
            if event.kind == uapi::EVENT_TYPE_LAST {
                self.seen = cookie;
            } else if event.flags & uapi::EVENT_FLAG_KEPT == 0 {
                assert!(event.flags & uapi::EVENT_FLAG_ENDED != 0);
                self.pins.remove(&cookie);
            } else if new == Some(cookie) {
                self.pins.remove(&cookie);
            } else {
                self.kept += 1;
            }
        }
        events.last().is_none_or(|event| event.kind == uapi::EVENT_TYPE_LAST)
    }

    fn step(&mut self, rng: &mut Rng) {
        match rng.u8(..8) {
            0..2 => {
                let (pages, cookie) = (random_pages(rng), rng.u64(..8));
                let span = bytes(pages.clone());
                self.device.request(span, cookie, CERTAIN_ONCE, Some(cookie)).unwrap();
                let mut kernel = self.kernel.borrow_mut();
                let pin = |number| {
                    if number % 512 < 8 {
                        kernel.run(Pause::Preempted);
                    }
                    (number, kernel.pin(number))
                };
                self.pins.insert(cookie, pages.map(pin).collect());
                drop(kernel);
                while !self.read(8, Some(cookie)) {}
            }
            2..5 => drop(self.read(rng.usize(1..6), None)),
            5 => assert!(self.device.read_into_a_bad_buffer().is_err()),
            _ => self.kernel.borrow_mut().run(Pause::Unlocked),
        }
        if self.device.counter() == self.seen {
            for &(number, frame) in self.pins.values().flatten() {
                assert_eq!(frame_of(number), Some(frame), "page {number} is stale");
            }
        }
    }
}

/// Returns how many events the client kept its pins through.
pub fn run(seed: u64, steps: usize) -> usize {
    let mut rng = Rng::with_seed(seed);
    let limits = Limits {
        in_flight_slots: rng.choice([0, 2, 16]).unwrap(),
        most_marks: rng.usize(1..10),
        most_pages: rng.choice([20, 600, 4096]).unwrap(),
        budget: rng.choice([0, 8, 2000]).unwrap(),
        free_marks: 1,
        free_pages: rng.choice([0, 20, 1100]).unwrap(),
        ..defaults()
    };
    PAGES.take();
    let kernel = Rc::new(RefCell::new(Kernel { rng: rng.fork(), under_way: vec![], serial: 0 }));
    let (device, pins) = (Device::open(limits, !0), BTreeMap::new());
    let mut client = Client { device, kernel: kernel.clone(), pins, seen: 0, kept: 0 };
    SCHEDULER.set(Some(Box::new(move |pause| {
        // The kernel's own steps take the spinlock too.
        kernel.try_borrow_mut().map(|mut kernel| kernel.run(pause)).ok();
        false
    })));
    (0..steps).for_each(|_| client.step(&mut rng));
    SCHEDULER.set(None);
    client.kept
}

#[test]
fn a_kept_pin_is_never_stale() {
    let runs = (0..200).inspect(|seed| println!("seed {seed}")).map(|seed| run(seed, 500));
    assert!(runs.sum::<usize>() > 1000, "too few were kept for this to prove anything");
}

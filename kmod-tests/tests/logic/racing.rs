// SPDX-License-Identifier: GPL-2.0

//! The guarantee, with invalidations that start and end at every point where a call lets go of
//! the spinlock. The in-flight table is tiny, most invalidations are deferred, and a second file takes
//! part in the scans. Extra events are allowed, and a missing
//! one is not.
//!
//! A client pins a region when the call that registered it, or that returned its event, is over.
//! Any invalidation that is under way then, or starts later, can replace the pinned page.

use crate::{
    device::*,
    quota::Quotas,
    settings::Limits,
    span::Span,
    sys::{
        backend::{
            self,
            scheduler::{Pause, SCHEDULER},
        },
        Error, Invalidation,
    },
    uapi::{self, Event},
};
use fastrand::Rng;
use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

/// The changes to a region that its client has not been told of.
#[derive(Clone, Copy)]
struct Untold {
    hull: Span,
    reasons: u32,
}

struct Region {
    span: Span,
    is_one_shot: bool,
    untold: Option<Untold>,
}

impl Region {
    fn invalidate(&mut self, span: Span, reasons: u32) {
        if span.overlaps(self.span) {
            let hull = span.clip(self.span);
            let old = self.untold.unwrap_or(Untold { hull, reasons });
            self.untold =
                Some(Untold { hull: hull.hull(old.hull), reasons: reasons | old.reasons });
        }
    }
}

/// The other tasks, and what the client is owed.
struct World {
    rng: Rng,
    regions: BTreeMap<u64, Region>,
    under_way: Vec<(Invalidation, u32)>,
    next_key: usize,
}

impl World {
    fn start(&mut self) {
        let (span, (kind, reason)) = (random_span(&mut self.rng), random_kind(&mut self.rng));
        self.next_key += 1;
        let invalidation = Invalidation { key: self.next_key, span, kind };
        backend::start(&invalidation);
        self.regions.values_mut().for_each(|region| region.invalidate(span, reason));
        self.under_way.push((invalidation, reason));
    }

    fn end(&mut self) {
        assert!(!self.under_way.is_empty(), "a call sleeps with nothing under way");
        let (invalidation, _) = self.under_way.swap_remove(self.rng.usize(..self.under_way.len()));
        backend::end(&invalidation);
    }

    fn run(&mut self, pause: Pause) {
        match self.rng.usize(..32) {
            _ if pause == Pause::Asleep => self.end(),
            0 | 1 => self.start(),
            luck if luck < 2 + self.under_way.len() => self.end(),
            _ => {}
        }
    }

    /// The client pins the region now.
    fn pin(&mut self, cookie: u64, span: Span, is_one_shot: bool) {
        let mut region = Region { span, is_one_shot, untold: None };
        self.under_way.iter().for_each(|(other, reason)| region.invalidate(other.span, *reason));
        self.regions.insert(cookie, region);
    }

    fn untold(&self) -> BTreeMap<u64, Untold> {
        self.regions.iter().filter_map(|(&cookie, region)| Some((cookie, region.untold?))).collect()
    }
}

struct Client {
    device: Device,
    world: Rc<RefCell<World>>,
    /// The counter in the latest LAST.
    seen: u64,
}

impl Client {
    /// Returns the cookies.
    fn read(&mut self, room: usize) -> Vec<u64> {
        let mut due = self.world.borrow().untold();
        let events = self.device.read(room).inspect_err(|error| assert_eq!(*error, Error::EAGAIN));
        let events = events.unwrap_or_default();
        let mut world = self.world.borrow_mut();
        for event in events.iter().filter(|event| event.kind == uapi::EVENT_TYPE_INVAL) {
            let cookie = event.user_cookie_counter;
            let Region { span, is_one_shot, .. } =
                world.regions.remove(&cookie).expect("a live cookie");
            assert_eq!(event.flags & uapi::EVENT_FLAG_ENDED != 0, is_one_shot);
            let told = Span::new(event.hint_start as usize, event.hint_end as usize).unwrap();
            assert_eq!(told.clip(span), told);
            assert!(event.flags & uapi::EVENT_FLAG_HINT != 0 || told == span);
            if let Some(Untold { hull, reasons }) = due.remove(&cookie) {
                // A one-shot region does not hear of invalidations while a failed read has it out.
                let reasons = if is_one_shot { 0 } else { reasons };
                assert_eq!((hull.clip(told), event.flags & reasons), (hull, reasons));
            }
            if !is_one_shot {
                world.pin(cookie, span, false);
            }
        }
        let invals = events.iter().filter(|event| event.kind == uapi::EVENT_TYPE_INVAL);
        let cookies = invals.map(|event| event.user_cookie_counter).collect();
        match events.last() {
            Some(event) if event.kind == uapi::EVENT_TYPE_INVAL => return cookies,
            Some(event) => {
                assert!(*event == Event::last(event.user_cookie_counter));
                assert!(event.user_cookie_counter > self.seen);
                self.seen = event.user_cookie_counter;
            }
            None => {}
        }
        assert!(due.is_empty(), "an event was lost");
        cookies
    }

    /// Drains as a client may that stops after as many events as the counter has gained.
    fn drain_by_the_counter(&mut self) {
        let mut due = self.world.borrow().untold();
        let mut budget = self.device.counter() - self.seen;
        while budget > 0 && !due.is_empty() {
            self.read(1).iter().for_each(|cookie| _ = due.remove(cookie));
            budget -= 1;
        }
        assert!(due.is_empty(), "the counter promised too few events");
    }

    fn step(&mut self, rng: &mut Rng) {
        let (span, cookie) = (random_span(rng), rng.u64(..24));
        let is_known = self.world.borrow().regions.contains_key(&cookie);
        match rng.u8(..16) {
            0..5 => {
                let (is_one_shot, old) = (rng.bool(), (rng.u8(..4) == 0).then(|| rng.u64(..24)));
                let flags = if is_one_shot { uapi::REGISTER_FLAG_ONE_SHOT } else { 0 };
                let is_added = self.device.request(span, cookie, flags, old).is_ok();
                assert_eq!(is_added, !is_known || old == Some(cookie));
                let mut world = self.world.borrow_mut();
                old.inspect(|old| _ = world.regions.remove(old));
                if is_added {
                    world.pin(cookie, span, is_one_shot);
                }
            }
            5..7 => {
                assert_eq!(self.device.unregister(cookie).is_ok(), is_known);
                self.world.borrow_mut().regions.remove(&cookie);
            }
            7..13 => drop(self.read(rng.usize(1..12))),
            13 => self.drain_by_the_counter(),
            14 => assert!(self.device.read_into_a_bad_buffer().is_err()),
            _ => {
                let is_owed = self.device.counter() != self.seen;
                assert!(self.device.file.is_readable() || !is_owed);
            }
        }
        let is_stale = self.world.borrow().regions.values().any(|region| region.untold.is_some());
        assert!(!is_stale || self.device.counter() != self.seen, "stale, and the counter is still");
    }
}

fn run(seed: u64, steps: usize) {
    let mut rng = Rng::with_seed(seed);
    let in_flight_slots = rng.choice([0, 1, 2, 16]).unwrap();
    let (most_marks, searches) = (rng.usize(1..6), rng.usize(1..6));
    let limits = Limits { regions: 25, in_flight_slots, searches, ..marking(most_marks) };
    let quotas = Quotas::new(limits).unwrap();
    let open = || Device::under(&quotas, !0).unwrap();
    let (device, mut other) = (open(), open());
    // This subscribes, which in a kernel waits for all that is under way.
    device.register(Span::default(), 0).and(device.unregister(0)).unwrap();

    let (regions, under_way) = Default::default();
    let world = Rc::new(RefCell::new(World { rng: rng.fork(), regions, under_way, next_key: 0 }));
    let mut client = Client { device, world: world.clone(), seen: 0 };
    SCHEDULER.set(Some(Box::new(move |pause| {
        world.borrow_mut().run(pause);
        false
    })));
    for _ in 0..steps {
        client.step(&mut rng);
        match rng.u8(..64) {
            0 => other = open(),
            1..5 => _ = other.register(random_span(&mut rng), rng.u64(..24)),
            5..7 => _ = other.unregister(rng.u64(..24)),
            7..12 => _ = other.read(rng.usize(1..4)),
            _ => {}
        }
    }
    SCHEDULER.set(None);
}

#[test]
fn no_change_goes_untold() {
    for seed in 0..300 {
        println!("seed {seed}");
        run(seed, 1000);
    }
}

/// For `make soak-model`.
#[test]
#[ignore = "it takes minutes"]
fn soak() {
    const STEPS: u64 = 100_000;
    let setting = |name, default| {
        std::env::var(name).map_or(default, |text| text.trim().parse().expect(name))
    };
    let (first, operations) = (setting("SEED", 1000), setting("OPERATIONS", 1_000_000_000u64));
    for seed in first..first + operations.div_ceil(STEPS) {
        let outcome = std::panic::catch_unwind(|| {
            run(seed, STEPS as usize);
            crate::kept_pins::run(seed, STEPS as usize / 20);
        });
        assert!(outcome.is_ok(), "failed: repeat it with SEED={seed}");
    }
    println!("{operations} operations, with seeds from {first}");
}

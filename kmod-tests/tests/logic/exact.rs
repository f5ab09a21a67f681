// SPDX-License-Identifier: GPL-2.0

//! With no races, the queue and the regions give exactly what `docs/abi.md` says.

use crate::{
    device::*,
    settings::Limits,
    span::Span,
    sys::Error,
    uapi::{self, Event},
};
use fastrand::Rng;
use std::collections::BTreeMap;

const LIMIT: usize = 20;

struct Region {
    span: Span,
    /// Its event, and the number of the invalidation that made it pending.
    pending: Option<(Event, u64)>,
}

#[derive(Default)]
struct Model {
    regions: BTreeMap<u64, Region>,
    invalidations: u64,
    counter: u64,
    signals: u64,
    owes_last: bool,
}

impl Model {
    fn register(&mut self, span: Span, cookie: u64) -> Result<(), Error> {
        if self.regions.contains_key(&cookie) {
            return Err(Error::EINVAL);
        }
        if self.regions.len() == LIMIT {
            return Err(Error::ENOSPC);
        }
        self.regions.insert(cookie, Region { span, pending: None });
        Ok(())
    }

    fn invalidate(&mut self, span: Span, reason: u32) {
        let before = self.counter;
        self.invalidations += 1;
        for (&cookie, region) in self.regions.iter_mut().filter(|(_, r)| r.span.overlaps(span)) {
            let (part, flags, age) = match region.pending {
                Some((event, age)) => (region.span, event.flags & !uapi::EVENT_FLAG_HINT, age),
                None => {
                    self.counter += 1;
                    (span.clip(region.span), uapi::EVENT_FLAG_HINT, self.invalidations)
                }
            };
            let event = Event {
                kind: uapi::EVENT_TYPE_INVAL,
                flags: flags | reason,
                hint_start: part.first as u64,
                hint_end: part.end() as u64,
                user_cookie_counter: cookie,
            };
            region.pending = Some((event, age));
        }
        self.owes_last |= self.counter != before;
        self.signals += u64::from(self.counter != before);
    }

    /// The age, the start and the cookie of each pending region, which order their events.
    fn waiting(&self) -> impl Iterator<Item = (u64, usize, u64)> + '_ {
        let regions = self.regions.iter();
        regions.filter_map(|(&cookie, region)| Some((region.pending?.1, region.span.first, cookie)))
    }

    fn check_read(&mut self, events: Result<Vec<Event>, Error>, room: usize) {
        if !self.owes_last {
            return assert_eq!(events, Err(Error::EAGAIN));
        }
        let events = events.unwrap();
        assert_eq!(events.len(), room.min(self.waiting().count() + 1));
        for event in events {
            let Some((age, _, cookie)) = self.waiting().min() else {
                self.owes_last = false;
                return assert_eq!(event, Event::last(self.counter));
            };
            let region = self.regions.get_mut(&cookie).unwrap();
            assert_eq!(region.pending.take(), Some((event, age)));
        }
    }

    fn step(&mut self, device: &Device, rng: &mut Rng) {
        let (span, cookie) = (random_span(rng), rng.u64(..32));
        match rng.u8(..20) {
            0..6 => assert_eq!(device.register(span, cookie), self.register(span, cookie)),
            6..9 => {
                let expected = self.regions.remove(&cookie).map(drop).ok_or(Error::EINVAL);
                assert_eq!(device.unregister(cookie), expected);
            }
            9..15 => {
                let (kind, reason) = random_kind(rng);
                invalidate(span, kind);
                self.invalidate(span, reason);
            }
            15..19 => {
                let room = rng.usize(1..8);
                self.check_read(device.read(room), room);
            }
            _ => {
                let error = if self.owes_last { Error::EFAULT } else { Error::EAGAIN };
                assert_eq!(device.read_into_a_bad_buffer(), Err(error));
            }
        }
        assert_eq!((device.counter(), device.page.signals.get()), (self.counter, self.signals));
        assert_eq!(device.file.is_readable(), self.owes_last);
        assert_eq!(device.info("regions"), self.regions.len() as u64);
        assert_eq!(device.info("pending"), self.waiting().count() as u64);
    }
}

#[test]
fn every_call_gives_what_the_model_does() {
    for seed in 0..200 {
        println!("seed {seed}");
        // As many regions as an invalidation may mark.
        let limits = Limits { regions: LIMIT, most_marks: LIMIT, ..defaults() };
        let device = Device::open(limits, uapi::FEATURE_REASONS);
        let (mut model, mut rng) = (Model::default(), Rng::with_seed(seed));
        (0..500).for_each(|_| model.step(&device, &mut rng));
    }
}

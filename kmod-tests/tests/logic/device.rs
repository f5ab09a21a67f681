// SPDX-License-Identifier: GPL-2.0

//! An open file, as a client sees it.

use crate::{
    file::OpenFile,
    settings::Settings,
    span::Span,
    sys::{backend::notify, user::Writer, Arc, Invalidation, Kind, Outlet, Result},
    uapi::{self, Event},
    watcher::Watcher,
};
use fastrand::Rng;

pub const DEFAULTS: Settings = Settings { max_regions: 1 << 22, in_flight_slots: 128 };

pub struct Device {
    pub file: OpenFile,
    pub outlet: Arc<Outlet>,
}

impl Device {
    pub fn open(settings: Settings, mut features: u32) -> Self {
        let outlet = Arc::<Outlet>::default();
        let file = OpenFile::open(settings, outlet.clone(), true).unwrap();
        file.ioctl(uapi::EXCHANGE_FEATURES, &raw mut features as usize).unwrap();
        Self { file, outlet }
    }

    pub fn register(&self, span: Span, user_cookie: u64) -> Result {
        let (start, end) = (span.first as u64, span.end() as u64);
        let request = uapi::RegisterIoctl { start, end, user_cookie, flags: 0, reserved: 0 };
        self.file.ioctl(uapi::REGISTER_REGION, &raw const request as usize)
    }

    pub fn unregister(&self, cookie: u64) -> Result {
        self.file.ioctl(uapi::UNREGISTER_REGION, &raw const cookie as usize)
    }

    pub fn read(&self, room: usize) -> Result<Vec<Event>> {
        let mut events = vec![Event::default(); room];
        let bytes = self.file.read(Writer::new(events.as_mut_ptr() as usize, room * 32), false)?;
        events.truncate(bytes / 32);
        Ok(events)
    }

    pub fn read_into_a_bad_buffer(&self) -> Result<usize> {
        self.file.read(Writer::new(8, 64), false)
    }

    pub fn counter(&self) -> u64 {
        self.outlet.counter.get()
    }

    pub fn info(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.file
            .fdinfo(|key, value| found = found.or((key.to_str() == Ok(wanted)).then_some(value)));
        found.expect(wanted)
    }
}

/// A whole invalidation, from its start to its end.
pub fn invalidate(span: Span, kind: Kind) {
    let invalidation = Invalidation::new(0, span.first, span.end(), kind).unwrap();
    notify(Watcher::start, &invalidation);
    notify(Watcher::end, &invalidation);
}

/// A span in a space so small that many overlap.
pub fn random_span(rng: &mut Rng) -> Span {
    let (first, longest) = (rng.usize(1..64), if rng.u8(..8) == 0 { 64 } else { 4 });
    Span { first, last: first + rng.usize(..longest) }
}

/// A kind that replaces pages, and the flag that its events have.
pub fn random_kind(rng: &mut Rng) -> (Kind, u32) {
    [(Kind::Unmap, uapi::EVENT_FLAG_UNMAPPED), (Kind::Other, uapi::EVENT_FLAG_REPLACED)]
        [rng.usize(..2)]
}

// SPDX-License-Identifier: GPL-2.0

//! An open file, as a client sees it.

use crate::{
    file::OpenFile,
    quota::Quotas,
    settings::{Limits, Settings},
    span::Span,
    sys::{backend, user::Writer, Arc, CounterPage, Invalidation, Kind, Result},
    uapi::{self, Event},
};
use fastrand::Rng;

pub const SETTINGS: Settings =
    Settings { max_regions: 1 << 22, in_flight_slots: 128, max_files: 1024, max_user_regions: 0 };

/// The inverse of the multiplier that scrambles cookies, with which a test can choose their paths.
pub const UNSCRAMBLE: u64 = 0xf1de_83e1_9937_733d;

pub const CERTAIN_ONCE: u32 = uapi::REGISTER_FLAG_CERTAIN | uapi::REGISTER_FLAG_ONE_SHOT;

pub fn bytes(pages: std::ops::Range<usize>) -> Span {
    Span { first: pages.start * 4096, last: pages.end * 4096 - 1 }
}

/// The module's own limits, but with a budget that never runs out: time stands still here.
pub fn defaults() -> Limits {
    Limits { budget: usize::MAX, ..SETTINGS.limits(64 << 30) }
}

/// The same, with every invalidation of more than `most_marks` regions deferred.
pub fn marking(most_marks: usize) -> Limits {
    Limits { most_marks, free_marks: most_marks.min(2), ..defaults() }
}

pub struct Device {
    pub file: OpenFile,
    pub page: Arc<CounterPage>,
}

impl Device {
    pub fn open(limits: Limits, features: u32) -> Self {
        Self::under(&Quotas::new(limits).unwrap(), features).unwrap()
    }

    pub fn under(quotas: &Arc<Quotas>, mut features: u32) -> Result<Self> {
        let page = Arc::<CounterPage>::default();
        let file = OpenFile::open(quotas, page.clone(), true)?;
        file.ioctl(uapi::EXCHANGE_FEATURES, &raw mut features as usize)?;
        Ok(Self { file, page })
    }

    pub fn register(&self, span: Span, cookie: u64) -> Result {
        self.request(span, cookie, 0, None)
    }

    /// A REGISTER, or with `old_cookie` a REPLACE.
    pub fn request(
        &self,
        span: Span,
        user_cookie: u64,
        flags: u32,
        old_cookie: Option<u64>,
    ) -> Result {
        let (start, end) = (span.first as u64, span.end() as u64);
        let region = uapi::RegisterIoctl { start, end, user_cookie, flags, reserved: 0 };
        let both = uapi::ReplaceIoctl { region, old_cookie: old_cookie.unwrap_or(0) };
        let command = old_cookie.map_or(uapi::REGISTER_REGION, |_| uapi::REPLACE_REGION);
        self.file.ioctl(command, &raw const both as usize)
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
        self.page.counter.get()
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
    let invalidation = Invalidation::new(1, span.first, span.end(), kind).unwrap();
    backend::start(&invalidation);
    backend::end(&invalidation);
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

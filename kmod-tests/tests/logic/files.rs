// SPDX-License-Identifier: GPL-2.0

//! Several files of one address space, which share a tree. However many invalidations are deferred,
//! each file gets events for exactly the regions that they overlap.

use crate::{device::*, quota::Quotas, settings::Limits, span::Span, sys::backend, uapi};
use fastrand::Rng;
use std::collections::BTreeMap;

struct File {
    device: Device,
    /// By their cookies, with the reasons that each is owed.
    regions: BTreeMap<u64, (Span, u32)>,
    seen: u64,
}

impl File {
    fn owed(&self) -> BTreeMap<u64, u32> {
        let reasons = self.regions.iter().map(|(&cookie, &(_, reasons))| (cookie, reasons));
        reasons.filter(|&(_, reasons)| reasons != 0).collect()
    }

    fn drain(&mut self) {
        let mut told = BTreeMap::new();
        for event in self.device.read(1000).unwrap_or_default() {
            if event.kind == uapi::EVENT_TYPE_LAST {
                self.seen = event.user_cookie_counter;
            } else {
                let reasons = event.flags & !uapi::EVENT_FLAG_HINT;
                assert_eq!(told.insert(event.user_cookie_counter, reasons), None);
            }
        }
        assert_eq!((told, self.seen), (self.owed(), self.device.counter()));
        self.regions.values_mut().for_each(|(_, reasons)| *reasons = 0);
    }
}

fn run(rng: &mut Rng) {
    let limits = Limits { searches: rng.usize(1..8), ..marking(rng.usize(1..12)) };
    let quotas = Quotas::new(limits).unwrap();
    let open = || {
        let device = Device::under(&quotas, uapi::FEATURE_REASONS).unwrap();
        File { device, regions: BTreeMap::new(), seen: 0 }
    };
    let mut files = Vec::from_iter((0..rng.usize(1..6)).map(|_| open()));
    for _ in 0..400 {
        let (at, cookie, span) = (rng.usize(..files.len()), rng.u64(..16), random_span(rng));
        match rng.u8(..32) {
            // A region that is registered before a scan may get an extra event, so scan first.
            0..3 => {
                files[at].drain();
                for file in &mut files {
                    for cookie in [cookie, rng.u64(..16), rng.u64(..16)] {
                        let span = if rng.bool() { span } else { random_span(rng) };
                        if file.device.register(span, cookie).is_ok() {
                            assert_eq!(file.regions.insert(cookie, (span, 0)), None);
                        }
                    }
                }
            }
            3..10 => {
                let was_known = files[at].regions.remove(&cookie).is_some();
                assert_eq!(files[at].device.unregister(cookie).is_ok(), was_known);
            }
            10 if rng.bool() => files[at] = open(),
            11 | 12 => files[at].drain(),
            _ => {
                let (kind, reason) = random_kind(rng);
                invalidate(span, kind);
                let regions = files.iter_mut().flat_map(|file| file.regions.values_mut());
                regions.filter(|(it, _)| it.overlaps(span)).for_each(|(_, it)| *it |= reason);
            }
        }
        for file in &files {
            assert!(file.owed().is_empty() || file.device.counter() != file.seen);
        }
    }
    files.iter_mut().for_each(File::drain);
    drop(files);
    assert_eq!(backend::subscribers(), 0);
}

#[test]
fn each_file_hears_of_exactly_its_own_regions() {
    for seed in 0..500 {
        println!("seed {seed}");
        run(&mut Rng::with_seed(seed));
    }
}

#[test]
fn many_files_may_use_the_same_cookie_for_the_same_range() {
    let quotas = Quotas::new(defaults()).unwrap();
    let mut devices = Vec::from_iter((0..1024).map(|_| Device::under(&quotas, 0).unwrap()));
    devices.iter().for_each(|device| device.register(bytes(1..2), 7).unwrap());
    Rng::with_seed(1).shuffle(&mut devices);
    devices.truncate(700);
    invalidate(bytes(1..2), crate::sys::Kind::Unmap);
    assert!(devices.iter().all(|device| device.counter() == 1 && device.page.signals.get() == 1));
}

// SPDX-License-Identifier: GPL-2.0

//! What one process's files can cost another, and another's jobs.

use crate::{
    device::*,
    quota::Quotas,
    settings::Limits,
    sys::{
        backend,
        helpers::{IS_FOREIGN, PERIOD, RECORDED_PAGES},
        Kind,
    },
    uapi,
};

fn fill(device: &Device, regions: u64) {
    (0..regions).for_each(|cookie| device.register(bytes(1..2), cookie).unwrap());
}

fn invals(device: &Device) -> usize {
    let events = device.read(4096).unwrap();
    events.iter().filter(|event| event.kind == uapi::EVENT_TYPE_INVAL).count()
}

fn real_limits() -> Limits {
    SETTINGS.limits(64 << 30)
}

/// The first page of each of 500 mappings, which are a chunk apart.
fn mappings() -> impl Iterator<Item = usize> {
    (1..=500).map(|mapping| mapping * 512)
}

#[test]
fn one_call_does_only_so_much_work_whoever_makes_it() {
    for (is_foreign, kind) in [(true, Kind::Other), (false, Kind::Other), (false, Kind::Unmap)] {
        let (limits, quotas) = (real_limits(), Quotas::new(real_limits()).unwrap());
        let devices = Vec::from_iter((0..100).map(|_| Device::under(&quotas, !0).unwrap()));
        for (device, page) in devices.iter().flat_map(|it| mappings().map(move |page| (it, page))) {
            let span = bytes(page..page + 512);
            device.request(span, page as u64, uapi::REGISTER_FLAG_CERTAIN, None).unwrap();
        }
        assert_eq!(backend::subscribers(), 1);
        IS_FOREIGN.set(is_foreign);
        RECORDED_PAGES.set(0);
        mappings().for_each(|page| invalidate(bytes(page..page + 1), kind));

        let marked: u64 = devices.iter().map(|device| device.info("pending")).sum();
        assert!(marked as usize <= limits.budget + 500 * limits.free_marks, "{marked}");
        assert!(RECORDED_PAGES.get() <= 8 * limits.budget + 500 * limits.free_pages);
        assert!(devices.iter().all(|device| device.counter() > 0 && invals(device) == 500));
    }
}

#[test]
fn no_number_of_calls_costs_a_region_that_they_do_not_overlap() {
    let device = Device::open(real_limits(), 0);
    for page in mappings() {
        (0..6).for_each(|n| device.register(bytes(page..page + 1), (page + n) as u64).unwrap());
        device.register(bytes(page + 1..page + 2), (page + 6) as u64).unwrap();
    }
    device.register(bytes(0..1 << 20), 0).unwrap();
    IS_FOREIGN.set(true);
    for _ in 0..10 {
        mappings().for_each(|page| invalidate(bytes(page..page + 1), Kind::Other));
    }
    let events = device.read(4096).unwrap();
    assert!(device.counter() > 1 << 22, "nothing was deferred");
    assert_eq!(events.len(), 500 * 6 + 2);
    assert!(events[..events.len() - 1].iter().all(|event| event.user_cookie_counter % 512 < 6));
}

#[test]
fn others_cannot_spend_a_processs_own_budget_and_each_is_renewed() {
    let device = Device::open(real_limits(), !0);
    (0..100).for_each(|cookie| device.request(bytes(1..2), cookie, CERTAIN_ONCE, None).unwrap());
    (100..200).for_each(|cookie| device.register(bytes(5..6), cookie).unwrap());
    let kept = |is_foreign| {
        IS_FOREIGN.set(is_foreign);
        invalidate(bytes(1..2), Kind::Other);
        let events = device.read(4096).unwrap();
        events.iter().filter(|event| event.flags & uapi::EVENT_FLAG_KEPT != 0).count()
    };
    IS_FOREIGN.set(true);
    (0..1000).for_each(|_| invalidate(bytes(5..6), Kind::Other));
    assert_eq!(kept(false), 100);
    PERIOD.set(1);
    assert_eq!(kept(true), 100);
    (0..1000).for_each(|_| invalidate(bytes(5..6), Kind::Other));
    assert_eq!(kept(true), 0);
}

#[test]
fn a_file_that_is_readable_already_wakes_nobody() {
    let device = Device::open(defaults(), 0);
    fill(&device, 1025);
    (0..3).for_each(|_| invalidate(bytes(1..2), Kind::Other));
    assert_eq!((device.page.wakes.get(), invals(&device)), (1, 1025));
    invalidate(bytes(1..2), Kind::Other);
    assert_eq!(device.page.wakes.get(), 2);
}

#[test]
fn the_quota_comes_back_while_the_file_stays_open() {
    let quotas = Quotas::new(Limits { user_regions: 20_000, ..defaults() }).unwrap();
    let [first, second] = [(); 2].map(|()| Device::under(&quotas, 0).unwrap());
    let room = |device: &Device| {
        (0..).take_while(|&cookie| device.register(bytes(1..2), cookie).is_ok()).count() as u64
    };
    let taken = room(&first);
    assert_eq!(room(&second), 0);
    (0..taken).for_each(|cookie| first.unregister(cookie).unwrap());
    assert!(room(&second) > taken * 9 / 10);
}

// SPDX-License-Identifier: GPL-2.0

//! What one process's files can cost another, and another's jobs.

use crate::{
    device::*,
    quota::Quotas,
    settings::Limits,
    sys::{
        backend,
        helpers::{IS_FOREIGN, IS_HOUSEKEEPING},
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

#[test]
fn another_process_marks_only_so_many_regions_and_none_is_lost() {
    let (limits, quotas) = (defaults(), Quotas::new(defaults()).unwrap());
    let devices = Vec::from_iter((0..100).map(|_| Device::under(&quotas, 0).unwrap()));
    devices.iter().for_each(|device| fill(device, 500));
    IS_FOREIGN.set(true);
    invalidate(bytes(1..2), Kind::Other);

    let marked: u64 = devices.iter().map(|device| device.info("pending")).sum();
    assert!(marked as usize <= limits.foreign_work + 500 + limits.free_files * limits.free_marks);
    assert_eq!(backend::subscribers(), limits.free_files);
    for _ in 0..2 {
        assert!(devices.iter().all(|device| invals(device) == 500));
        assert_eq!(backend::subscribers(), devices.len());
        IS_FOREIGN.set(false);
        invalidate(bytes(1..2), Kind::Other);
    }
}

#[test]
fn endless_calls_of_another_process_end_a_subscription_and_those_of_reclaim_do_not() {
    for is_housekeeping in [true, false] {
        let device = Device::open(defaults(), 0);
        fill(&device, 1);
        IS_FOREIGN.set(true);
        IS_HOUSEKEEPING.set(is_housekeeping);
        (0..5000).for_each(|_| invalidate(bytes(1..2), Kind::Other));
        assert_eq!((backend::subscribers(), invals(&device)), (is_housekeeping.into(), 1));
    }
}

#[test]
fn a_file_that_is_readable_already_wakes_nobody() {
    let device = Device::open(defaults(), 0);
    fill(&device, 1025);
    (0..3).for_each(|_| invalidate(bytes(1..2), Kind::Other));
    assert_eq!((device.outlet.wakes.get(), invals(&device)), (1, 1025));
    invalidate(bytes(1..2), Kind::Other);
    assert_eq!(device.outlet.wakes.get(), 2);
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

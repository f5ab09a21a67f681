// SPDX-License-Identifier: GPL-2.0

//! Single rules, among them those that only some kernels reach.

use crate::{
    device::*,
    quota::Quotas,
    settings::{Limits, Settings},
    span::Span,
    sys::{backend, Error, Invalidation, Kind},
    uapi,
};

const PUD: usize = 1 << 30;

fn fires(kind: Kind, start: usize, end: usize) -> bool {
    let device = Device::open(defaults(), 0);
    device.register(Span { first: start, last: start }, 1).unwrap();
    invalidate(Span::new(start, end).unwrap(), kind);
    device.counter() == 1
}

#[test]
fn write_protection_is_reported_only_where_a_store_would_copy_a_pin() {
    for copies in [false, true] {
        backend::COPIES_PROTECTED_PINS.set(copies);
        for kind in [Kind::ProtectionVma, Kind::ProtectionPage, Kind::SoftDirty] {
            assert_eq!(fires(kind, 4096, 8192), copies);
        }
    }
}

#[test]
fn a_protection_change_is_reported_if_it_holds_a_whole_pud() {
    assert!(fires(Kind::ProtectionVma, PUD, 2 * PUD));
    assert!(fires(Kind::ProtectionVma, PUD - 1, 2 * PUD + 1));
    assert!(!fires(Kind::ProtectionVma, PUD, 2 * PUD - 1));
    assert!(!fires(Kind::ProtectionVma, PUD + 1, 3 * PUD - 1));
}

#[test]
fn another_address_space_is_refused() {
    let device = Device::open(defaults(), 0);
    assert_eq!(device.file.check_mmap(0, 1, true), Ok(()));
    backend::CURRENT.set(1);
    assert_eq!(device.register(Span::default(), 1), Err(Error::EBADF));
    assert_eq!(device.read(1), Err(Error::EBADF));
    assert_eq!(device.file.check_mmap(0, 1, true), Err(Error::EBADF));
}

#[test]
fn too_many_in_flight_slots_or_files_stop_the_load() {
    assert_eq!(Settings { max_files: 65_536, ..SETTINGS }.objection(), None);
    assert!(Settings { max_files: 65_537, ..SETTINGS }.objection().is_some());
    assert_eq!(Settings { in_flight_slots: 1024, ..SETTINGS }.objection(), None);
    assert!(Settings { in_flight_slots: 1025, ..SETTINGS }.objection().is_some());
}

#[test]
fn cookies_that_share_a_long_path_are_told_apart() {
    let device = Device::open(defaults(), 0);
    let mut cookies = Vec::from_iter((0..500).map(|path| UNSCRAMBLE.wrapping_mul(path)));
    cookies.iter().for_each(|&cookie| device.register(Span::default(), cookie).unwrap());
    fastrand::Rng::with_seed(1).shuffle(&mut cookies);
    for cookie in cookies {
        assert_eq!(device.register(Span::default(), cookie), Err(Error::EINVAL));
        assert_eq!(
            (device.unregister(cookie), device.unregister(cookie)),
            (Ok(()), Err(Error::EINVAL))
        );
    }
}

#[test]
fn a_protection_change_from_address_0_is_not_waited_for() {
    let device = Device::open(defaults(), 0);
    device.register(Span::default(), 1).unwrap();
    backend::start(&Invalidation::new(1, 0, PUD, Kind::ProtectionVma).unwrap());
    assert_eq!((device.counter(), device.register(Span::default(), 2)), (1, Ok(())));
}

#[test]
fn an_interrupted_subscription_is_restarted_by_us_or_by_the_signal() {
    for (is_pending, expected) in [(false, Ok(())), (true, Err(Error::ERESTARTNOINTR))] {
        backend::INTERRUPTIONS.set((3, is_pending));
        assert_eq!(Device::open(defaults(), 0).register(Span::default(), 1), expected);
    }
}

#[test]
fn a_tagged_range_is_watched_at_its_plain_address() {
    let device = Device::open(defaults(), 0);
    device.register(Span { first: (0xab << 56) | 100, last: (0xab << 56) | 199 }, 1).unwrap();
    invalidate(Span { first: 0, last: 999 }, Kind::Unmap);
    let event = device.read(1).unwrap()[0];
    assert_eq!((event.hint_start, event.hint_end), (100, 200));
}

#[test]
fn a_flag_or_a_replacement_needs_its_feature() {
    let page = Span { first: 4096, last: 8191 };
    for flag in [uapi::REGISTER_FLAG_ONE_SHOT, uapi::REGISTER_FLAG_ORDINARY] {
        assert_eq!(
            Device::open(defaults(), !flag).request(page, 1, flag, None),
            Err(Error::EINVAL)
        );
        assert_eq!(Device::open(defaults(), flag).request(page, 1, flag, None), Ok(()));
    }
    let ordinary = |features| {
        Device::open(defaults(), features).request(
            Span::default(),
            1,
            uapi::REGISTER_FLAG_ORDINARY,
            None,
        )
    };
    assert_eq!((ordinary(!0), ordinary(0)), (Err(Error::ENXIO), Ok(())));
    let replace = |features| Device::open(defaults(), features).request(page, 1, 0, Some(1));
    assert_eq!((replace(!uapi::FEATURE_REPLACE), replace(!0)), (Err(Error::ENOTTY), Ok(())));
}

#[test]
fn an_address_space_has_only_so_many_files() {
    let quotas = Quotas::new(Limits { files: 2, ..defaults() }).unwrap();
    let open = || Device::under(&quotas, 0);
    let (first, _second) = (open().unwrap(), open().unwrap());
    assert_eq!((open().err(), first.info("files")), (Some(Error::ENOSPC), 2));
    drop(first);
    let _third = open().unwrap();
    // More address spaces than one block has room for.
    let others = (1..100).map(|space| (backend::CURRENT.set(space), open().unwrap()));
    assert!(Vec::from_iter(others).iter().all(|(_, device)| device.info("files") == 1));
}

#[test]
fn a_user_has_only_so_many_regions_over_all_files() {
    let quotas = Quotas::new(Limits { user_regions: 1000, ..defaults() }).unwrap();
    let fill = |device: &Device| {
        (0..).take_while(|&cookie| device.register(Span::default(), cookie).is_ok()).count()
    };
    let [first, second] = [(); 2].map(|()| Device::under(&quotas, 0).unwrap());
    assert!((700..1000).contains(&fill(&first)) && first.info("user-regions") <= 1000);
    assert_eq!(second.register(Span::default(), 0), Err(Error::ENOSPC));
    assert_eq!(Device::under(&quotas, 0).err(), Some(Error::ENOSPC));
    backend::USER.set(1);
    assert!(fill(&Device::under(&quotas, 0).unwrap()) > 700);
    drop(first);
    assert!(fill(&second) > 700);
}

#[test]
fn the_nodes_totals_outlive_a_file() {
    let quotas = Quotas::new(defaults()).unwrap();
    for _ in 0..2 {
        let device = Device::under(&quotas, 0).unwrap();
        device.register(Span::default(), 1).unwrap();
        device.register(Span::default(), 1).unwrap_err();
        invalidate(Span::default(), Kind::Unmap);
        assert_eq!(device.info("hits-unmapped"), 1);
    }
    let device = Device::under(&quotas, 0).unwrap();
    assert_eq!(
        ["node-unmapped", "node-replaced", "node-refused"].map(|key| device.info(key)),
        [2, 0, 2]
    );
}

#[test]
fn closes_are_counted_only_on_request() {
    for (features, expected) in [(uapi::FEATURE_CLOSES, 1), (uapi::FEATURE_REASONS, 0)] {
        let device = Device::open(defaults(), features);
        device.file.flush();
        assert_eq!(device.page.closes.get(), expected);
    }
}

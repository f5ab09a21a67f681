// SPDX-License-Identifier: GPL-2.0

//! Single rules, among them those that only some kernels reach.

use crate::{
    device::*,
    settings::Settings,
    span::Span,
    sys::{backend, Error, Kind},
};

const PUD: usize = 1 << 30;

fn fires(kind: Kind, start: usize, end: usize) -> bool {
    let device = Device::open(DEFAULTS, 0);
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
    let device = Device::open(DEFAULTS, 0);
    assert_eq!(device.file.check_mmap(0, 1, true), Ok(()));
    backend::CURRENT.set(1);
    assert_eq!(device.register(Span::default(), 1), Err(Error::EBADF));
    assert_eq!(device.read(1), Err(Error::EBADF));
    assert_eq!(device.file.check_mmap(0, 1, true), Err(Error::EBADF));
}

#[test]
fn too_many_in_flight_slots_stop_the_load() {
    assert_eq!(Settings { in_flight_slots: 1024, ..DEFAULTS }.objection(), None);
    assert!(Settings { in_flight_slots: 1025, ..DEFAULTS }.objection().is_some());
}

#[test]
fn cookies_that_share_a_long_path_are_told_apart() {
    /// The inverse of the multiplier that scrambles cookies, so these paths differ only at the end.
    const UNSCRAMBLE: u64 = 0xf1de_83e1_9937_733d;
    let device = Device::open(DEFAULTS, 0);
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

use nix::errno::Errno::{EAGAIN, EFAULT, EINVAL, ENOSPC, ENOTTY};
use vm_tests::{device::*, memory::*, page_size, system};

#[test]
fn features_are_exchanged_once_and_first() {
    let dev = Dev::open();
    assert_eq!(dev.exchange(u32::MAX), Ok(ALL_FEATURES));
    assert_eq!(dev.exchange(0), Err(EINVAL));
    assert_eq!(Dev::open().exchange(!ALL_FEATURES), Ok(0));

    let dev = Dev::open();
    dev.register(0..1, 1).unwrap();
    assert_eq!(dev.exchange(FEATURE_REASONS), Err(EINVAL));
    let dev = Dev::open();
    assert_eq!(dev.read(1), Err(EAGAIN));
    assert_eq!((dev.exchange(FEATURE_REASONS), dev.info("features")), (Err(EINVAL), 0));
}

#[test]
fn an_exchange_that_cannot_reply_does_not_count() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    protect(memory.range(), libc::PROT_READ).unwrap();
    assert_eq!(dev.ioctl(EXCHANGE_FEATURES, memory.start), Err(EFAULT));
    assert_eq!(dev.exchange(FEATURE_REASONS), Ok(FEATURE_REASONS));
}

#[test]
fn flags_are_ignored_only_without_features() {
    for (flags, reserved) in [(0xdead, 0), (0, 0xbeef)] {
        let request = RegisterIoctl { start: 0, end: 1, user_cookie: 1, flags, reserved };
        assert_eq!(Dev::open().request(request), Ok(()));
        assert_eq!(Dev::with_reasons().request(request), Err(EINVAL));
    }
}

#[test]
fn unaligned_overlapping_identical_and_endless_ranges_fire() {
    let (memory, dev) = (Mapping::pages(3), Dev::open());
    let strike = memory.page(1);
    let ranges = [
        (strike.start + 3..strike.start + 9, Some(strike.start + 3..strike.start + 9)),
        (strike.start + 3..strike.start + 9, Some(strike.start + 3..strike.start + 9)),
        (strike.start - 1..strike.start + 1, Some(strike.start..strike.start + 1)),
        (strike.end - 1..strike.end - 1, Some(strike.end - 1..strike.end)),
        (strike.start..usize::MAX, Some(strike.clone())),
        (strike.start - 1..strike.start, None),
        (strike.end..strike.end, None),
    ];
    for (range, hint) in ranges {
        let other = Dev::open();
        other.register(range.clone(), u64::MAX).unwrap();
        discard(strike.clone());
        let expected = hint.map(|hint| inval(u64::MAX, hint, EVENT_FLAG_HINT));
        assert_eq!(other.drain().first(), expected.as_ref(), "{range:x?}");
        dev.register(range, dev.info("regions")).unwrap();
    }
    discard(strike);
    assert_eq!(dev.drain().len(), 5);
}

#[test]
fn an_unmapped_range_is_watched_and_stays_so_after_firing() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    unmap(memory.range());
    dev.register(memory.range(), 1).unwrap();
    for _ in 0..3 {
        replace(memory.range());
        unmap(memory.range());
        assert_eq!(dev.cookies(), [1]);
    }
}

#[test]
fn unregister_drops_the_event_and_frees_the_cookie() {
    let (memory, dev) = (Mapping::pages(2), Dev::open());
    dev.register(memory.page(0), 1).unwrap();
    discard(memory.page(0));
    dev.unregister(1).unwrap();
    dev.register(memory.page(1), 1).unwrap();
    discard(memory.page(0));
    assert!(dev.cookies().is_empty());
    discard(memory.page(1));
    assert_eq!(dev.cookies(), [1]);
}

#[test]
fn each_bad_request_has_its_errno() {
    let dev = Dev::open();
    dev.register(0..page_size(), 1).unwrap();
    assert_eq!(dev.register(page_size()..2 * page_size(), 1), Err(EINVAL));
    assert_eq!(dev.unregister(2), Err(EINVAL));
    assert_eq!(dev.request(RegisterIoctl { start: 2, end: 1, ..Default::default() }), Err(EINVAL));
    // On arm64 the top byte is a tag, and bit 55 marks the kernel's addresses.
    let beyond =
        if cfg!(target_arch = "aarch64") { [1 << 53, 1 << 55] } else { [1 << 56, 1 << 63] };
    for start in [beyond[0], beyond[1], usize::MAX] {
        assert_eq!(dev.register(start..usize::MAX, 2), Err(EINVAL));
    }
    for command in [EXCHANGE_FEATURES, REGISTER_REGION, UNREGISTER_REGION, REPLACE_REGION] {
        assert_eq!(Dev::open().ioctl(command, BAD_POINTER), Err(EFAULT));
    }
    for command in [0, REGISTER_REGION + 2, REGISTER_REGION + (1 << 16)] {
        assert_eq!(dev.ioctl(command, BAD_POINTER), Err(ENOTTY));
    }
    assert_eq!(dev.info("regions"), 1);
}

#[test]
fn the_limit_is_per_file_and_gives_enospc() {
    assert_eq!(Dev::open().info("max-regions"), 4_194_304);
    let _module = system::Module::with("max_regions=3");
    let dev = Dev::open();
    (0..3).for_each(|cookie| dev.register(0..1, cookie).unwrap());
    assert_eq!(dev.register(0..1, 3), Err(ENOSPC));
    assert_eq!(Dev::open().register(0..1, 3), Ok(()));
    dev.unregister(0).unwrap();
    assert_eq!(dev.register(0..1, 3), Ok(()));
}

#[test]
fn a_bad_parameter_stops_the_load() {
    let _module = system::Module::unloaded();
    assert_eq!(system::insmod("in_flight_slots=5000"), Err(EINVAL));
    assert_eq!(system::insmod("max_regions=lots"), Err(EINVAL));
}

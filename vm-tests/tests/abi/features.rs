//! What a client must ask for: one-shot regions, REPLACE, the check for ordinary memory, and the
//! count of closes.

use nix::errno::Errno::{EFAULT, EINVAL, ENOTTY, ENXIO};
use vm_tests::{device::*, memory::*};

const ENDED_EXACTLY: u32 = EVENT_FLAG_HINT | EVENT_FLAG_REPLACED | EVENT_FLAG_ENDED;

#[test]
fn none_is_there_unless_it_is_asked_for() {
    let memory = Mapping::pages(1);
    for flag in [REGISTER_FLAG_ONE_SHOT, REGISTER_FLAG_ORDINARY] {
        assert_eq!(Dev::with_reasons().request(request(memory.range(), 1, flag)), Err(EINVAL));
    }
    assert_eq!(Dev::with_reasons().replace(0, request(memory.range(), 1, 0)), Err(ENOTTY));

    // A client of 2009 may leave anything in the flags.
    let dev = Dev::open();
    dev.request(request(memory.range(), 1, u32::MAX)).unwrap();
    for _ in 0..2 {
        discard(memory.range());
        assert_eq!(dev.drain(), [inval(1, memory.range(), EVENT_FLAG_HINT)]);
    }
}

#[test]
fn a_one_shot_region_leaves_as_its_event_is_read() {
    let (memory, dev) = (Mapping::pages(1), Dev::with_features());
    dev.request(request(memory.range(), 1, REGISTER_FLAG_ONE_SHOT)).unwrap();
    discard(memory.range());
    assert_eq!(dev.register(memory.range(), 1), Err(EINVAL));
    assert_eq!(dev.drain(), [inval(1, memory.range(), ENDED_EXACTLY)]);
    discard(memory.range());
    assert_eq!((dev.counter(), dev.info("regions"), dev.unregister(1)), (1, 0, Err(EINVAL)));
}

#[test]
fn a_one_shot_event_survives_a_bad_buffer() {
    let (memory, dev) = (Mapping::pages(1), Dev::with_features());
    dev.request(request(memory.range(), 1, REGISTER_FLAG_ONE_SHOT)).unwrap();
    discard(memory.range());
    assert_eq!((dev.read_at(BAD_POINTER, 64), dev.info("regions")), (Err(EFAULT), 1));
    assert_eq!((dev.cookies(), dev.info("regions")), (vec![1], 0));
}

#[test]
fn replace_drops_one_region_with_its_event_and_adds_another() {
    let (memory, dev) = (Mapping::pages(2), Dev::with_features());
    dev.replace(9, request(memory.page(0), 1, 0)).unwrap();
    discard(memory.page(0));
    // A bad request drops nothing.
    assert_eq!(dev.replace(1, request(memory.page(1), 2, 1 << 31)), Err(EINVAL));
    assert_eq!(dev.info("pending"), 1);
    dev.replace(1, request(memory.page(1), 2, 0)).unwrap();
    dev.replace(2, request(memory.page(1), 2, 0)).unwrap();
    discard(memory.range());
    assert_eq!((dev.cookies(), dev.info("regions")), (vec![2], 1));
}

#[test]
fn a_reservation_and_a_hole_are_not_ordinary() {
    let (memory, shared, dev) = (Mapping::pages(3), Mapping::shared(1), Dev::with_features());
    protect(memory.page(1), libc::PROT_NONE).unwrap();
    unmap(memory.page(2));
    let answers = [shared.range(), memory.page(0), memory.page(1), memory.page(2)].map(|range| {
        dev.request(request(range.clone(), range.start as u64, REGISTER_FLAG_ORDINARY))
    });
    assert_eq!(answers, [Ok(()), Ok(()), Err(ENXIO), Err(ENXIO)]);
}

#[test]
fn closed_descriptors_are_counted_beside_the_counter() {
    for (dev, expected) in [(Dev::with_features(), 2), (Dev::with_reasons(), 0)] {
        (0..2).for_each(|_| drop(dev.file.try_clone().unwrap()));
        assert_eq!((dev.counter(), load(dev.page.0 + 8)), (0, expected));
    }
}

#[cfg(target_arch = "aarch64")]
#[test]
fn a_tagged_pointer_is_watched_at_its_untagged_address() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    let tagged = memory.start | (0xab << 56);
    dev.register(tagged..tagged + memory.len, 1).unwrap();
    discard(memory.range());
    assert_eq!(dev.drain(), [inval(1, memory.range(), EVENT_FLAG_HINT)]);
}

/// A GPU's managed memory is such a mapping too.
#[test]
fn pages_that_a_driver_has_inserted_are_not_ordinary() {
    let dev = Dev::with_features();
    let counter = dev.page.0..dev.page.0 + 1;
    assert_eq!(dev.request(request(counter, 1, REGISTER_FLAG_ORDINARY)), Err(ENXIO));
}

#[test]
fn the_pages_of_a_ring_are_not_ordinary() {
    let (_ring, dev) = (io_uring::IoUring::new(2).unwrap(), Dev::with_features());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.ends_with("[io_uring]")).unwrap();
    let start = usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
    assert_eq!(dev.request(request(start..start + 1, 1, REGISTER_FLAG_ORDINARY)), Err(ENXIO));
}

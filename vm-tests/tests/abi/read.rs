use nix::errno::Errno::{EAGAIN, EFAULT, EINVAL};
use vm_tests::{device::*, memory::*, page_size, userfault::*};

/// A device with each of `count` pages registered under its number.
fn watched(dev: Dev, count: usize) -> (Mapping, Dev) {
    let memory = Mapping::pages(count);
    (0..count).for_each(|page| dev.register(memory.page(page), page as u64).unwrap());
    (memory, dev)
}

#[test]
fn events_come_oldest_first_once_each_and_then_last() {
    let (memory, dev) = watched(Dev::open(), 3);
    [2, 0, 2, 1].into_iter().for_each(|page| discard(memory.page(page)));
    let expected = [
        inval(2, memory.page(2), 0),
        inval(0, memory.page(0), EVENT_FLAG_HINT),
        inval(1, memory.page(1), EVENT_FLAG_HINT),
        Event::last(3),
    ];
    assert_eq!(dev.read(8).unwrap(), expected);
    assert_eq!(dev.read(8), Err(EAGAIN));
}

#[test]
fn last_comes_in_the_next_read_if_it_does_not_fit() {
    let (memory, dev) = watched(Dev::open(), 1);
    let buffer = Mapping::pages(1);
    discard(memory.range());
    assert_eq!(dev.read_at(buffer.start, 63), Ok(32));
    assert_eq!(dev.read(8).unwrap(), [Event::last(1)]);
}

#[test]
fn last_is_owed_even_after_the_region_is_unregistered() {
    let (memory, dev) = watched(Dev::open(), 1);
    discard(memory.range());
    dev.unregister(0).unwrap();
    assert_eq!(dev.read(8).unwrap(), [Event::last(1)]);
    assert_eq!(dev.read(8), Err(EAGAIN));
}

#[test]
fn several_strikes_give_the_whole_region_without_a_hint() {
    let (memory, dev) = (Mapping::pages(8), Dev::open());
    dev.register(memory.range(), 1).unwrap();
    [1, 3, 5].into_iter().for_each(|page| unmap(memory.page(page)));
    assert_eq!(dev.drain(), [inval(1, memory.range(), 0)]);
    unmap(memory.page(7));
    assert_eq!(dev.drain(), [inval(1, memory.page(7), EVENT_FLAG_HINT)]);
}

#[test]
fn reasons_add_up_over_any_sequence_of_strikes() {
    let (memory, dev) = watched(Dev::with_reasons(), 1);
    for length in 1..=4 {
        for sequence in 0..1 << length {
            let mut flags = if length == 1 { EVENT_FLAG_HINT } else { 0 };
            for step in 0..length {
                if (sequence >> step) & 1 == 1 {
                    replace(memory.range());
                    flags |= EVENT_FLAG_UNMAPPED;
                } else {
                    discard(memory.range());
                    flags |= EVENT_FLAG_REPLACED;
                }
            }
            assert_eq!(dev.drain(), [inval(0, memory.range(), flags)], "{sequence:b}");
        }
    }
}

#[test]
fn a_short_or_bad_buffer_loses_nothing() {
    let (memory, dev) = watched(Dev::open(), 2);
    let buffer = Mapping::pages(1);
    discard(memory.range());
    assert_eq!(dev.read_at(buffer.start, 31), Err(EINVAL));
    assert_eq!(dev.read_at(buffer.start, 0), Err(EINVAL));
    assert_eq!(dev.read_at(BAD_POINTER, 64), Err(EFAULT));
    // The second event straddles the end of the mapping.
    assert_eq!(dev.read_at(buffer.start + page_size() - 48, 96), Ok(32));
    assert_eq!(load(buffer.start + page_size() - 24), 0, "the oldest cookie comes first");
    assert_eq!(dev.read(1).unwrap(), [inval(1, memory.page(1), EVENT_FLAG_HINT)]);
    assert_eq!(dev.read_at(BAD_POINTER, 32), Err(EFAULT));
    assert_eq!(dev.read(2).unwrap(), [Event::last(2)]);
}

/// The copy stalls in a fault while the region is struck again, and then fails.
#[test]
fn a_failed_copy_merges_with_a_newer_strike_and_keeps_its_place() {
    let (memory, dev) = watched(Dev::with_reasons(), 2);
    let buffer = Mapping::new(Kind::Anonymous, page_size());
    let faults = Userfault::over(buffer.range()).unwrap();
    discard(memory.range());
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| dev.read_at(buffer.start, 32));
        faults.wait_for_message().unwrap();
        // Neither of these waits for the stalled reader.
        assert!(dev.is_readable() && dev.info("pending") == 1);
        replace(memory.page(0));
        protect(buffer.range(), libc::PROT_NONE).unwrap();
        drop(faults);
        assert_eq!(reader.join().unwrap(), Err(EFAULT));
    });
    let expected = [
        inval(0, memory.page(0), EVENT_FLAG_UNMAPPED | EVENT_FLAG_REPLACED),
        inval(1, memory.page(1), EVENT_FLAG_HINT | EVENT_FLAG_REPLACED),
    ];
    assert_eq!(dev.drain(), expected);
}

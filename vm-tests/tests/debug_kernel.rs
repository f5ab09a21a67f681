//! Tests that need the debug kernel's fault injection or leak detector.

use nix::errno::Errno;
use serial_test::serial;
use std::{fs::File, os::unix::fs::FileExt};
use vm_tests::{
    device::*,
    memory::*,
    process::*,
    system::{self, Knob},
};

/// Calls `call` with its first allocation failing, then its second, and so on until none does.
/// Returns what it then gave, and how many times it failed.
fn failing_each<T>(call: impl Fn() -> nix::Result<T>, after_failure: impl Fn()) -> (T, usize) {
    let nth = File::options().write(true).open("/proc/thread-self/fail-nth").unwrap();
    for failures in 0.. {
        nth.write_at((failures + 1).to_string().as_bytes(), 0).unwrap();
        let result = call();
        nth.write_at(b"0", 0).unwrap();
        match result {
            Ok(value) => return (value, failures),
            Err(errno) => assert_eq!(errno, Errno::ENOMEM),
        }
        after_failure();
    }
    unreachable!()
}

#[test]
#[serial]
fn each_allocation_fails_in_turn() {
    let _knobs = [
        Knob::set("/sys/kernel/debug/failslab/ignore-gfp-wait", "N"),
        Knob::set("/sys/kernel/debug/failslab/verbose", "0"),
        Knob::set("/sys/kernel/debug/fail_page_alloc/ignore-gfp-wait", "N"),
        Knob::set("/sys/kernel/debug/fail_page_alloc/min-order", "0"),
        Knob::set("/sys/kernel/debug/fail_page_alloc/verbose", "0"),
    ];
    in_child(|| {
        let memory = Mapping::pages(2);
        let open = || {
            let flags = nix::fcntl::OFlag::O_RDONLY | nix::fcntl::OFlag::O_NONBLOCK;
            nix::fcntl::open(ummunotify::DEVICE_PATH, flags, nix::sys::stat::Mode::empty())
        };
        let (fd, failures) = failing_each(open, || ());
        assert!(failures >= 4, "the table, the page, the watcher and the file: {failures}");
        let dev = Dev { file: fd.into(), ..Dev::open() };

        let regions = |count| assert_eq!(dev.info("regions"), count);
        let ((), failures) = failing_each(|| dev.register(memory.page(0), 0), || regions(0));
        assert!(failures >= 2, "the notifier and the region: {failures}");
        discard(memory.page(0));
        let ((), failures) = failing_each(|| dev.register(memory.page(1), 1), || regions(1));
        assert_eq!(failures, 2, "the two nodes of a region");

        // Nothing on the way from a hit to the reader allocates, and neither does UNREGISTER.
        let mut events = [Event::default(); 3];
        let buffer = events.as_mut_ptr().addr();
        assert_eq!(failing_each(|| advise(memory.page(1), libc::MADV_DONTNEED), || ()).1, 0);
        assert_eq!(failing_each(|| dev.read_at(buffer, 96), || ()), (96, 0));
        assert_eq!(failing_each(|| dev.unregister(0), || ()).1, 0);
        assert_eq!([load(buffer + 24), load(buffer + 56), load(buffer + 88)], [0, 1, 2]);
    });
}

/// The harness runs this after all the others.
#[test]
#[serial]
fn nothing_has_leaked() {
    const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
    // An object is reported once it is five seconds old, and two scans found it unchanged.
    std::thread::sleep(std::time::Duration::from_secs(6));
    system::write(KMEMLEAK, "scan");
    system::write(KMEMLEAK, "scan");
    assert_eq!(std::fs::read_to_string(KMEMLEAK).unwrap(), "");
}

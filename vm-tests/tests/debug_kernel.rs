//! Tests that need the debug kernel's fault injection or leak detector.

use nix::errno::Errno;
use std::{cell::RefCell, fs::File, os::unix::fs::FileExt};
use vm_tests::{
    device::*,
    memory::*,
    process::*,
    system::{self, Knob},
};

/// How many regions share one allocation.
const BLOCK: u64 = 36;

/// Calls `call` with its first allocation failing, then its second, and so on until none does.
/// Returns what it then gave, how many times it failed, and how many allocations it made.
fn failing_each<T>(call: impl Fn() -> nix::Result<T>, undo: impl Fn(bool)) -> (T, usize, usize) {
    let nth = File::options().read(true).write(true).open("/proc/thread-self/fail-nth").unwrap();
    let (mut failures, mut left) = (0, [0]);
    for turn in 1usize.. {
        nth.write_at(turn.to_string().as_bytes(), 0).unwrap();
        let result = call();
        nth.read_at(&mut left, 0).and(nth.write_at(b"0", 0)).unwrap();
        match result {
            Ok(value) if left != *b"0" => return (value, failures, turn - 1),
            // The kernel can do without some allocations, such as a slab's first choice of page.
            Ok(_) => undo(true),
            Err(errno) => {
                assert_eq!(errno, Errno::ENOMEM);
                failures += 1;
                undo(false);
            }
        }
    }
    unreachable!()
}

#[test]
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
        let (fd, failures, _) = failing_each(open, drop);
        assert!(failures >= 4, "the table, the page, the watcher and the file: {failures}");
        drop(fd);

        // A new file for each turn, so that each reaches the same allocations. The old one closes
        // first, or the new one would share its notifier.
        for (cookie, allocations) in [(0, 2), (BLOCK, 1)] {
            let prepare = || {
                let dev = Dev::open();
                (0..cookie).for_each(|earlier| dev.register(memory.page(0), earlier).unwrap());
                discard(memory.page(0));
                dev
            };
            let dev = RefCell::new(Some(prepare()));
            let check = |registered: bool| {
                let (place, dev) = (&dev, dev.take().unwrap());
                assert_eq!(dev.info("regions"), cookie + u64::from(registered));
                assert_eq!(dev.cookies(), Vec::from_iter(0..cookie));
                if !registered {
                    dev.register(memory.page(1), cookie).unwrap();
                }
                discard(memory.page(1));
                assert_eq!(dev.cookies(), [cookie]);
                drop(dev);
                place.replace(Some(prepare()));
            };
            let register = || dev.borrow().as_ref().unwrap().register(memory.page(1), cookie);
            let ((), failures, _) = failing_each(register, check);
            assert!(
                failures >= allocations,
                "a block of nodes, and at first the notifier: {failures}"
            );
        }

        // The notifier would hide a failure, so count its allocations, beside the kernel's own.
        let discard_one = || failing_each(|| advise(memory.page(1), libc::MADV_DONTNEED), drop).2;
        let (unwatched, dev) = (discard_one(), Dev::open());
        (0..2).for_each(|page| dev.register(memory.page(page), page as u64).unwrap());
        discard(memory.page(0));
        // Nothing on the way from a hit to the reader allocates, and neither does UNREGISTER.
        let mut events = [Event::default(); 3];
        let buffer = events.as_mut_ptr().addr();
        assert_eq!(discard_one(), unwatched);
        assert_eq!(failing_each(|| dev.read_at(buffer, 96), drop), (96, 0, 0));
        assert_eq!(failing_each(|| dev.unregister(0), drop).2, 0);
        assert_eq!([load(buffer + 24), load(buffer + 56), load(buffer + 88)], [0, 1, 2]);
    });
}

#[test]
fn a_read_after_a_neighbours_flood_allocates_nothing() {
    let _knob = Knob::set("/sys/kernel/debug/failslab/ignore-gfp-wait", "N");
    in_child(|| {
        let (memory, dev) = (Mapping::shared(1), Dev::open());
        (0..1100).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
        in_child(|| (0..20).for_each(|_| memory.punch().map(|()| memory.populate()).unwrap()));
        let mut event = Event::default();
        let buffer = (&raw mut event).addr();
        assert_eq!(failing_each(|| dev.read_at(buffer, 32), drop), (32, 0, 0));
    });
}

/// The harness runs this after all the others.
#[test]
fn nothing_has_leaked() {
    const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
    // An object is reported once it is five seconds old, and two scans found it unchanged.
    std::thread::sleep(std::time::Duration::from_secs(6));
    system::write(KMEMLEAK, "scan");
    system::write(KMEMLEAK, "scan");
    assert_eq!(std::fs::read_to_string(KMEMLEAK).unwrap(), "");
}

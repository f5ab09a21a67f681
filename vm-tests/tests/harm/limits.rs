//! What one user can take of the node is bounded, and what real jobs bring fits.

use nix::errno::Errno::ENOSPC;
use ummunotify::{Error, Monitor};
use vm_tests::{device::*, memory::*, page_size, process::*, system};

/// Registers until the device refuses, and returns how many it took.
fn fill(dev: &Dev) -> u64 {
    let refusal = (0..100_000).find_map(|cookie| Some((cookie, dev.register(0..1, cookie).err()?)));
    assert!(matches!(refusal, Some((_, ENOSPC))), "{refusal:?}");
    dev.info("regions")
}

#[test]
fn a_strike_marks_1024_regions_exactly_and_leaves_the_rest_to_the_reader() {
    for count in [1024, 5000] {
        let (memory, dev) = (Mapping::pages(2), Dev::open());
        (0..count).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
        discard(memory.page(1));
        assert_eq!(dev.info("pending"), 1024);
        assert!(dev.counter() == count || count > 1024 && dev.counter() > count);

        let events = dev.drain();
        let exact = events.iter().filter(|event| event.flags == EVENT_FLAG_HINT).count();
        let mut cookies = Vec::from_iter(events.iter().map(|event| event.user_cookie_counter));
        cookies.sort_unstable();
        assert!(cookies.into_iter().eq(0..count) && !dev.is_readable());
        assert!(count > 1024 || exact == 1024);
    }
}

#[test]
fn an_address_space_may_have_1024_files() {
    in_child(|| {
        system::allow_descriptors(2048);
        let mut files = Vec::from_iter((0..1024).map(|_| Dev::open()));
        assert_eq!([files[0].info("files"), files[0].info("max-files")], [1024, 1024]);
        assert_eq!(Dev::with_flags(0).err(), Some(ENOSPC));
        assert!(matches!(Monitor::open(), Err(Error::TooManyMonitors)));
        in_child(|| assert_eq!(Dev::open().info("files"), 1));
        files.pop();
        assert_eq!(Dev::open().info("files"), 1024);
    });
}

#[test]
fn a_user_s_regions_are_limited_over_all_files_and_processes() {
    let limit = Dev::open().info("max-user-regions");
    let memory = system::number("/proc/meminfo", "MemTotal:") << 10;
    assert!(limit.abs_diff(memory / 8 / 128) < limit / 100 && limit > 2_000_000, "{limit}");

    let _module = system::Module::with("max_user_regions=5000");
    let (first, second) = (Dev::open(), Dev::open());
    assert!((3000..5000).contains(&fill(&first)));
    assert_eq!((fill(&second), Dev::with_flags(0).err()), (0, Some(ENOSPC)));
    assert!(second.info("user-regions") <= 5000);
    in_child(|| assert_eq!(Dev::with_flags(0).err(), Some(ENOSPC)));
    in_child(|| {
        become_nobody();
        assert!(fill(&Dev::open()) > 3000);
    });
    drop(first);
    assert!(fill(&second) > 3000);
}

/// The kernel starts an invalidation for this `mprotect`, and never ends it.
#[test]
fn protecting_a_mapping_at_address_0_leaves_nobody_waiting() {
    in_child(|| {
        nix::unistd::alarm::set(120);
        let (range, dev) = (0..1 << 30, Dev::open());
        dev.register(0..1, 0).unwrap();
        let flags = ANONYMOUS | libc::MAP_FIXED_NOREPLACE | libc::MAP_NORESERVE;
        map(range.clone(), READ_WRITE, flags, None).unwrap();
        store(page_size(), 1);
        protect(range, libc::PROT_READ).unwrap();
        assert_eq!(dev.register(page_size()..2 * page_size(), 1), Ok(()));
    });
}

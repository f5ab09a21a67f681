//! Tests at full scale, which the debug kernel is too slow for.

use vm_tests::{device::*, memory::*, page_size, process::*, system};

/// The harness fails the run on any stall warning.
#[test]
fn two_million_regions_register_fire_drain_and_close() {
    const COUNT: usize = 2_000_000;
    let (memory, dev) = (Mapping::reserve(COUNT * page_size(), page_size()), Dev::open());
    (0..COUNT).for_each(|page| dev.register(memory.page(page), page as u64).unwrap());
    unmap(memory.range());
    // Keep the allocator out of the hole.
    map(memory.range(), libc::PROT_NONE, ANONYMOUS | libc::MAP_FIXED_NOREPLACE, None).unwrap();
    assert!(dev.counter() >= COUNT as u64);
    // Splitting the mapping has an event of its own, which brings some regions forward.
    let mut cookies = dev.cookies();
    cookies.sort_unstable();
    assert!(cookies.into_iter().eq(0..COUNT as u64));
}

#[test]
fn a_reader_can_be_killed_while_it_finishes_a_large_invalidation() {
    const COUNT: u64 = 300_000;
    let left_pending = Mapping::shared(1);
    vm_tests::eventually("the reader dies before it has found every region", || {
        store(left_pending.start, 0);
        fork(|| {
            let (memory, dev, reader) = (Mapping::shared(1), Dev::open(), nix::unistd::getpid());
            (0..COUNT).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
            discard(memory.range());
            fork(|| {
                vm_tests::eventually("the read begins", || dev.info("pending") > 1024);
                nix::sys::signal::kill(reader, nix::sys::signal::SIGKILL).unwrap();
                vm_tests::eventually("the reader dies", || nix::unistd::getppid() != reader);
                store(left_pending.start, dev.info("pending"));
            });
            dev.read(1).unwrap();
            nix::unistd::pause();
        })
        .is_killed();
        vm_tests::eventually("the killer reports", || load(left_pending.start) != 0);
        load(left_pending.start) < COUNT - 1
    });
}

#[test]
fn a_million_unread_unmaps_use_no_kernel_memory() {
    let cgroup = system::Cgroup::new("unread", 256 << 20);
    in_child(|| {
        cgroup.join();
        let (memory, dev) = (Mapping::pages(2), Dev::open());
        dev.register(memory.page(0), 1).unwrap();
        let slab = || system::number("/proc/meminfo", "SUnreclaim:") << 10;
        let before = (cgroup.number("memory.stat", "slab "), slab());
        // To the module a discard is an unmap, and the emulator does it ten times faster.
        (0..20_000).for_each(|_| replace(memory.page(0)));
        (0..980_000).for_each(|_| discard(memory.page(0)));
        // Older kernels add their NUMA hinting.
        let hits = dev.info("hits-unmapped") + dev.info("hits-replaced");
        assert!((1_000_000..1_001_000).contains(&hits), "{hits}");
        assert!(cgroup.number("memory.stat", "slab ") < before.0 + (1 << 20));
        assert!(slab() < before.1 + (4 << 20));
        assert_eq!((dev.counter(), dev.drain().len()), (1, 1));
    });
}

#[test]
fn only_the_greedy_cgroup_suffers() {
    let (memory, bystander) = (Mapping::pages(1), Dev::open());
    bystander.register(memory.range(), 1).unwrap();
    let (cgroup, progress) =
        (system::Cgroup::new("greedy", 8 << 20), Mapping::new(Kind::Memfd, page_size()));
    fork(|| {
        cgroup.join();
        let dev = Dev::open();
        for cookie in 0..1_000_000 {
            store(progress.start, cookie);
            while dev.register(0..1, cookie) == Err(nix::errno::Errno::ENOMEM) {}
        }
    })
    .is_killed();
    assert_eq!(cgroup.number("memory.events", "oom_kill "), 1);
    assert!((10_000..(8 << 20) / 96).contains(&load(progress.start)));
    bystander.register(memory.range(), 2).unwrap();
    discard(memory.range());
    assert_eq!(bystander.cookies(), [1, 2]);
}

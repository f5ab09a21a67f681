use vm_tests::{
    device::*, huge_size, is_offered, memory::*, page_size, pin::Pin, process::*, system,
};

fn pud_size() -> usize {
    huge_size() / page_size() * huge_size()
}

/// Where a store would copy a write-protected pin, they are reported instead.
#[test]
fn mprotect_fork_and_soft_dirty_are_silent_where_pins_stay() {
    let (memory, dev) = (Mapping::pages(4), Dev::open());
    dev.register(memory.range(), 1).unwrap();
    let pin = Pin::new(memory.range());
    let protect_and_restore = || {
        protect(memory.range(), libc::PROT_NONE).and(protect(memory.range(), READ_WRITE)).unwrap()
    };
    let mut actions: Vec<&dyn Fn()> = vec![&protect_and_restore];
    let (fork, clear) =
        (|| in_child(|| store(memory.start, 1)), || system::write("/proc/self/clear_refs", "4"));
    actions.push(&fork);
    actions.extend(is_offered("soft-dirty").then_some(&clear as &dyn Fn()));
    let is_silent = is_offered("silent-protection");
    for action in actions {
        let filtered = dev.info("hits-filtered");
        action();
        assert_eq!(
            (dev.info("hits-filtered") > filtered, dev.drain().is_empty()),
            (is_silent, is_silent)
        );
    }
    assert_eq!((pin.is_fresh(), dev.counter() == 0), (is_silent, is_silent));
}

#[test]
fn a_copy_on_write_after_fork_is_reported() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    dev.register(memory.range(), 1).unwrap();
    let before = frame(memory.start);
    let child = fork(nix::unistd::pause);
    let at_fork = dev.cookies();
    store(memory.start, 1);
    child.kill();
    assert_eq!(at_fork.is_empty(), is_offered("silent-protection"));
    assert_ne!(frame(memory.start), before);
    assert_eq!(dev.cookies(), [1]);
}

#[test]
fn mprotect_is_reported_only_over_a_whole_aligned_pud() {
    for (from, to, reported) in [
        (0, pud_size(), true),
        (0, pud_size() - page_size(), false),
        (page_size(), pud_size() + huge_size(), false),
    ] {
        let (memory, dev) = (Mapping::reserve(2 * pud_size(), pud_size()), Dev::open());
        let range = memory.start + from..memory.start + to;
        map(range.clone(), READ_WRITE, ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE, None)
            .unwrap();
        advise(range.clone(), libc::MADV_NOHUGEPAGE).unwrap();
        store(range.start, 1);
        dev.register(range.start..range.start + 1, 1).unwrap();
        protect(range, libc::PROT_READ).unwrap();
        let reported = reported || !is_offered("silent-protection");
        assert_eq!(dev.counter() == 1, reported, "{from:#x}..{to:#x}");
    }
}

/// The case that the exception is for.
#[test]
fn mprotect_that_drops_shared_hugetlb_tables_is_reported() {
    system::provide_huge_pages();
    let (mut memory, dev) = (Mapping::reserve(pud_size(), pud_size()), Dev::open());
    memory.file = Some(memfd(pud_size(), libc::MFD_HUGETLB).unwrap());
    let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_NORESERVE;
    map(memory.range(), READ_WRITE, flags, memory.file.as_ref()).unwrap();
    store(memory.start, 1);
    let sharer = fork(|| {
        store(memory.start, 2);
        nix::unistd::pause();
    });
    vm_tests::eventually("the child shares the table", || load(memory.start) == 2);
    dev.register(memory.page(0), 1).unwrap();
    let pin = Pin::new(memory.page(0));

    protect(memory.page(0).start..memory.start + pud_size(), libc::PROT_READ).unwrap();
    assert_eq!(frame(memory.start), None, "the shared table was dropped");
    assert_eq!(dev.cookies(), [1]);
    protect(memory.range(), READ_WRITE).unwrap();
    in_child(|| memory.punch().unwrap());
    sharer.kill();
    assert!(!pin.is_fresh());
}

//! Kernel activity that a pin would prevent, or that takes a background task.
//!
//! For unpinned pages the oracle is the physical frame: when it changes, there must be an event.

use vm_tests::{
    device::*,
    eventually, huge_size,
    memory::*,
    page_size,
    pin::Pin,
    process::*,
    system::{self, Knob},
    userfault::*,
};

/// Repeats `action` until the frame of page 5 changes, which must have been reported.
fn moves(memory: &Mapping, action: impl Fn(usize)) {
    let (page, dev) = (memory.page(5), Dev::open());
    dev.register(page.clone(), 1).unwrap();
    let before = frame(page.start).expect("the page is present");
    eventually("the page moves", || {
        action(page.start);
        frame(page.start) != Some(before)
    });
    assert_eq!(dev.cookies(), [1]);
}

#[test]
fn migration() {
    for kind in Kind::ALL {
        let memory = Mapping::new(kind, huge_size());
        stamp(memory.page(5).start);
        // Older kernels move a huge page only when they are given its first address.
        let head = |page| if kind.is_hugetlb() { memory.start } else { page };
        moves(&memory, |page| migrate(head(page)).unwrap());
    }
}

#[test]
fn swap_and_lazy_free() {
    system::provide_swap();
    moves(&Mapping::pages(8), |page| advise(page..page + page_size(), libc::MADV_PAGEOUT).unwrap());
    // The page is dropped by reclaim, well after MADV_FREE and its event.
    let memory = Mapping::pages(8);
    advise(memory.range(), libc::MADV_FREE).unwrap();
    moves(&memory, |page| advise(page..page + page_size(), libc::MADV_PAGEOUT).unwrap());
}

#[test]
fn collapse() {
    let memory = Mapping::pages(huge_size() / page_size());
    moves(&memory, |_| {
        // This wakes khugepaged, which must not get there before the watch does.
        advise(memory.range(), libc::MADV_HUGEPAGE).unwrap();
        _ = advise(memory.range(), libc::MADV_COLLAPSE);
    });
}

#[test]
fn userfaultfd_move() {
    moves(&Mapping::pages(8), |page| move_with_userfaultfd(page).unwrap());
}

#[test]
fn first_write_to_the_zero_page_or_a_private_file() {
    for kind in [Kind::Anonymous, Kind::Thp, Kind::PrivateFile] {
        let memory = Mapping::new(kind, huge_size());
        load(memory.page(5).start);
        moves(&memory, |page| store(page, 1));
    }
}

#[test]
fn same_page_merging() {
    let _run = Knob::set("/sys/kernel/mm/ksm/run", "1");
    let memory = Mapping::pages(8);
    // One page becomes the shared copy, in place. Ours must join it.
    advise(memory.span(0..4), libc::MADV_MERGEABLE).unwrap();
    eventually("pages merge", || frame(memory.page(0).start) == frame(memory.page(1).start));
    moves(&memory, |_| advise(memory.range(), libc::MADV_MERGEABLE).unwrap());
}

#[test]
fn khugepaged_leaves_a_pin_fresh_or_is_reported() {
    const SCANS: &str = "/sys/kernel/mm/transparent_hugepage/khugepaged/full_scans";
    let _eager =
        Knob::set("/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs", "5");
    let (memory, dev) = (Mapping::pages(2 * huge_size() / page_size()), Dev::open());
    let (pinned, loose) = (memory.page(5), memory.page(huge_size() / page_size() + 5));
    dev.register(pinned.clone(), 1).unwrap();
    dev.register(loose.clone(), 2).unwrap();
    let (pin, before) = (Pin::new(pinned.clone()), frame(loose.start));
    let scans = system::number(SCANS, "");
    advise(memory.range(), libc::MADV_HUGEPAGE).unwrap();
    eventually("khugepaged collapses the loose half", || frame(loose.start) != before);
    eventually("khugepaged ends its scan", || system::number(SCANS, "") > scans);
    assert!(pin.is_fresh());
    assert!(dev.cookies().contains(&2));
}

#[test]
fn numa_balancing_leaves_a_pin_fresh_or_is_reported() {
    let _on = Knob::set("/proc/sys/kernel/numa_balancing", "1");
    in_child(|| {
        run_on(0);
        let (memory, dev) = (Mapping::pages(64), Dev::open());
        dev.register(memory.page(0), 1).unwrap();
        dev.register(memory.page(40), 2).unwrap();
        let (pin, before) = (Pin::new(memory.page(0)), frame(memory.page(40).start));
        run_on(1);
        eventually("balancing moves the loose page", || {
            // The scanner runs on this task's own CPU time.
            (0..1_000_000).for_each(|step| store(memory.page(step % 64).start, 1));
            frame(memory.page(40).start) != before
        });
        assert_eq!(dev.info("hits-filtered") > 0, vm_tests::is_offered("silent-protection"));
        assert!(dev.cookies().contains(&2));
        assert!(pin.is_fresh());
    });
}

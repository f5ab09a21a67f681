//! Every way to replace memory, over every kind of memory, with a real pin as the oracle.

use serial_test::serial;
use std::os::unix::fs::FileExt;
use vm_tests::{device::*, memory::*, pin::Pin, process::*, system, userfault::*, HUGE, PAGE};
use Kind::*;

const SHARED_FILES: [Kind; 3] = [HugetlbFile, Memfd, Tmpfs];

/// Registers a page, pins it, and acts. Returns whether the pin went stale, and whether the device
/// had said so by the time that `action` returned. A stale pin with no event fails the test.
fn observe(kind: Kind, action: &dyn Fn(&Mapping)) -> (bool, bool) {
    let (memory, dev) = (Mapping::new(kind, HUGE), Dev::open());
    let page = memory.page(5);
    stamp(page.start);
    dev.register(page.clone(), 1).unwrap();
    let pin = Pin::new(page.clone());
    dev.drain();
    assert!(pin.is_fresh(page.start), "{kind:?}");
    let before = dev.counter();
    action(&memory);
    let reported = dev.counter() != before;
    let stale = !pin.is_fresh(page.start);
    assert!(!stale || dev.counter() != before, "{kind:?}: stale, with no event");
    (stale, reported)
}

/// `action` must be reported on all of `kinds`, and must really make a pin stale on one at least.
fn replaces(kinds: &[Kind], action: impl Fn(&Mapping)) {
    let mut any_stale = false;
    for &kind in kinds {
        let (stale, reported) = observe(kind, &action);
        assert!(reported, "{kind:?}: not reported");
        any_stale |= stale;
    }
    assert!(any_stale, "the action replaced nothing");
}

/// `action` may do as it likes, so long as no pin goes stale in silence.
fn is_safe(action: impl Fn(&Mapping)) {
    for kind in Kind::ALL {
        observe(kind, &action);
    }
}

#[test]
#[serial]
fn d1_raw_munmap() {
    replaces(&Kind::ALL, |memory| {
        unmap(memory.range());
        replace(memory.range());
    });
}

#[test]
fn d1_free_brk_thread_exit_and_dlclose_even_when_static() {
    assert_eq!(sh("release"), "free munmap brk thread dlclose ");
    assert_eq!(sh("release-static"), "free munmap brk thread ");
}

#[test]
fn d1_free() {
    // Beyond the most that glibc ever keeps on its heap.
    let buffer = Vec::<u8>::with_capacity(64 << 20);
    let start = buffer.as_ptr().addr().next_multiple_of(PAGE);
    let (page, dev) = (start..start + PAGE, Dev::open());
    dev.register(page.clone(), 1).unwrap();
    let pin = Pin::new(page.clone());
    drop(buffer);
    assert_eq!(dev.counter(), 1);
    map(page.clone(), READ_WRITE, ANONYMOUS | libc::MAP_FIXED_NOREPLACE, None).unwrap();
    assert!(!pin.is_fresh(start));
    unmap(page);
}

#[test]
#[serial]
fn d2_dontneed() {
    replaces(&Kind::ALL, |memory| discard(memory.range()));
}

#[test]
#[serial]
fn d2_remove() {
    let kinds = [HugetlbFile, Memfd, Tmpfs, SystemV];
    replaces(&kinds, |memory| advise(memory.range(), libc::MADV_REMOVE).unwrap());
}

#[test]
#[serial]
fn d2_free_then_reclaim() {
    system::provide_swap();
    let action = |memory: &Mapping| {
        advise(memory.range(), libc::MADV_FREE).unwrap();
        advise(memory.range(), libc::MADV_PAGEOUT).unwrap();
    };
    for kind in [Anonymous, Thp] {
        assert!(observe(kind, &action).1, "{kind:?}: not reported");
    }
}

#[test]
#[serial]
fn d3_map_fixed() {
    replaces(&Kind::ALL, |memory| replace(memory.range()));
}

#[test]
#[serial]
fn d3_shmat_remap() {
    replaces(&Kind::ALL, |memory| attach_segment(memory.range()));
}

#[test]
fn d3_shmdt() {
    replaces(&[SystemV], |memory| {
        detach_segment(memory.start);
        attach_segment(memory.range());
    });
}

#[test]
#[serial]
fn d3_mremap_reports_both_ranges() {
    replaces(&Kind::ALL, |source| {
        let (target, dev) = (Mapping::pages(HUGE / PAGE), Dev::open());
        dev.register(target.page(0), 2).unwrap();
        let pin = Pin::new(target.page(0));
        remap(source.range(), target.range(), 0).unwrap();
        replace(source.range());
        assert_eq!(dev.cookies(), [2]);
        assert!(!pin.is_fresh(target.start));
    });
}

#[test]
#[serial]
fn d4_another_process_punches_a_hole() {
    replaces(&SHARED_FILES, |memory| in_child(|| memory.punch()));
}

#[test]
#[serial]
fn d4_another_process_truncates() {
    replaces(&[HugetlbFile, Memfd, Tmpfs, PrivateFile], |memory| {
        in_child(|| memory.truncate_and_regrow())
    });
}

#[test]
#[serial]
fn d4_another_process_removes_part_of_a_segment() {
    replaces(&[SystemV], |memory| in_child(|| advise(memory.page(5), libc::MADV_REMOVE).unwrap()));
}

#[test]
#[serial]
fn d5_fork_and_mprotect() {
    is_safe(|memory| {
        let child = fork(nix::unistd::pause);
        stamp(memory.page(5).start);
        child.kill();
    });
    is_safe(|memory| {
        protect(memory.range(), libc::PROT_NONE).unwrap();
        protect(memory.range(), READ_WRITE).unwrap();
    });
}

#[test]
#[serial]
fn d5_migration_compaction_and_collapse() {
    is_safe(|memory| migrate(memory.page(5).start));
    is_safe(|_| system::write("/proc/sys/vm/compact_memory", "1"));
    is_safe(|memory| {
        // Each fails on some kinds, and the collapse fails over a pin.
        let _ = advise(memory.range(), libc::MADV_HUGEPAGE);
        let _ = advise(memory.range(), libc::MADV_COLLAPSE);
    });
}

#[test]
#[serial]
fn reclaim_and_huge_page_splits() {
    system::provide_swap();
    is_safe(|memory| _ = advise(memory.range(), libc::MADV_PAGEOUT));
    is_safe(|memory| _ = advise(memory.page(9), libc::MADV_DONTNEED));
}

#[test]
fn guard_markers() {
    replaces(&[Anonymous, Thp, Memfd, PrivateFile], |memory| guard_and_release(memory.page(5)));
}

#[test]
fn mremap_that_leaves_the_mapping() {
    replaces(&[Anonymous, Thp, Memfd], |memory| {
        let target = Mapping::reserve(HUGE, HUGE);
        remap(memory.range(), target.range(), libc::MREMAP_DONTUNMAP).unwrap();
    });
}

#[test]
fn remap_file_pages() {
    replaces(&[Memfd, Tmpfs, SystemV], |memory| {
        let address = memory.page(5).start as *mut _;
        // SAFETY: The page is in a mapping that this test made.
        assert_eq!(unsafe { libc::remap_file_pages(address, PAGE, 0, 7, 0) }, 0);
    });
}

#[test]
#[serial]
fn a_debugger_writes_or_userfaultfd_moves() {
    is_safe(|memory| {
        let process = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
        process.write_at(&[1], memory.page(5).start as u64).unwrap();
    });
    // Linux 7.2 tries for ever to split a pinned huge page, with or without the module.
    let livelocks = |kind| kind == Thp && sh("uname -r").starts_with("7.2.");
    for kind in Kind::ALL.into_iter().filter(|&kind| !livelocks(kind)) {
        observe(kind, &|memory| _ = move_with_userfaultfd(memory.page(5).start));
    }
}

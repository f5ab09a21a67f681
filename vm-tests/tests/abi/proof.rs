//! A pinned page that has only lost its entry is never called changed, and one that a store would copy
//! is never called kept.

use std::ops::Range;
use std::time::{Duration, Instant};
use vm_tests::{device::*, huge_size, memory::*, pin::Pin, process::*, userfault::Userfault};

const OUTCOME: u32 = EVENT_FLAG_KEPT | EVENT_FLAG_CHANGED;

fn watch(range: Range<usize>) -> Dev {
    let dev = Dev::with_features();
    dev.request(request(range, 1, REGISTER_FLAG_CERTAIN)).unwrap();
    dev
}

#[test]
fn a_shared_huge_page_that_loses_its_entry_is_kept() {
    let memory = Mapping::new(Kind::HugetlbFile, 2 * huge_size());
    let second = memory.start + huge_size()..memory.range().end;
    let (pin, dev) = (Pin::new(second.clone()), watch(second.clone()));
    let before = dev.ids::<1>(second.start);
    discard(memory.range());
    assert_eq!(dev.drain()[0].flags, EVENT_FLAG_REPLACED | EVENT_FLAG_KEPT);
    discard(memory.range());
    assert!(dev.ids(second.start) == before && pin.is_fresh());
}

#[test]
fn a_shared_huge_page_that_is_punched_out_has_changed() {
    let memory = Mapping::new(Kind::HugetlbFile, huge_size());
    let (_pin, dev) = (Pin::new(memory.page(0)), watch(memory.page(0)));
    in_child(|| memory.punch().unwrap());
    assert_eq!(dev.drain()[0].flags, EVENT_FLAG_REPLACED | EVENT_FLAG_CHANGED);
    assert_eq!(dev.ids(memory.start), [PAGE_ID_NONE]);
}

/// The kernel unmaps all pages first, and takes the last one out of the file much later.
#[test]
fn a_page_has_changed_though_its_truncation_or_punch_is_still_under_way() {
    const PAGES: usize = 4096;
    for is_truncated in [true, false] {
        let memory = Mapping::shared(PAGES);
        let last = memory.page(PAGES - 1);
        let (_pin, dev) = (Pin::new(last.clone()), watch(last));
        let child = fork(|| match is_truncated {
            true => memory.file.as_ref().unwrap().set_len(0).unwrap(),
            false => memory.punch().unwrap(),
        });
        // A sleep here would let the child finish first.
        let (mut outcome, began) = (EVENT_FLAG_KEPT, Instant::now());
        while outcome == EVENT_FLAG_KEPT && began.elapsed() < Duration::from_secs(60) {
            let events = if dev.counter() > 0 { dev.drain() } else { Vec::new() };
            outcome = events.first().map_or(outcome, |event| event.flags & OUTCOME);
        }
        child.succeeds();
        assert_eq!(outcome, EVENT_FLAG_CHANGED, "truncated: {is_truncated}");
    }
}

#[test]
fn under_userfaultfd_a_page_without_its_entry_is_unknown() {
    let memory = Mapping::shared(1);
    let (pin, faults) = (Pin::new(memory.range()), Userfault::over(memory.range()).unwrap());
    let dev = watch(memory.range());
    discard(memory.range());
    assert_eq!(dev.drain()[0].flags & OUTCOME, 0);
    assert_eq!(dev.ids(memory.start), [PAGE_ID_UNKNOWN]);
    drop(faults);
    assert!(pin.is_fresh());
}

#[test]
fn another_threads_migration_or_mprotect_is_never_taken_for_a_change() {
    for memory in [Mapping::pages(64), Mapping::shared(64)] {
        let (_pin, dev) = (Pin::new(memory.range()), watch(memory.range()));
        let (before, frame_before) = (dev.ids::<64>(memory.start), frame(memory.start));
        let noise = |_| {
            migrate(memory.start).unwrap();
            for protection in [libc::PROT_READ, READ_WRITE].repeat(20) {
                protect(memory.range(), protection).unwrap();
            }
        };
        beside(1, noise, || {
            for _ in 0..3000 {
                let now = dev.ids::<64>(memory.start);
                assert!(now
                    .iter()
                    .zip(before)
                    .all(|(&id, old)| id == old || id == PAGE_ID_UNKNOWN));
                let events = dev.read(2).unwrap_or_default();
                assert!(events.iter().all(|event| event.flags & EVENT_FLAG_CHANGED == 0));
            }
        });
        load(memory.start);
        assert_eq!(frame(memory.start), frame_before);
    }
}

#[test]
fn a_private_huge_page_is_kept_across_a_fork_only_if_the_pin_stays_good() {
    let memory = Mapping::new(Kind::Hugetlb, huge_size());
    let (pin, dev) = (Pin::new(memory.page(0)), watch(memory.page(0)));
    let child = fork(nix::unistd::pause);
    let is_kept = dev.drain()[0].flags & OUTCOME == EVENT_FLAG_KEPT;
    let is_fresh = pin.is_fresh();
    child.kill();
    assert_eq!(is_kept, is_fresh);
}

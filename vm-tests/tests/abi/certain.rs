//! Certain regions. That no real change is called kept is in `stale::matrix`, and in `races`.

use std::ops::Range;
use vm_tests::{device::*, huge_size, is_offered, memory::*, page_size, pin::Pin, process, system};

const VERDICT: u32 = EVENT_FLAG_KEPT | EVENT_FLAG_CHANGED | EVENT_FLAG_ENDED;

/// Pins `range`, and returns the verdict of the event that `action` causes, if it causes one.
fn verdict(range: Range<usize>, action: impl FnOnce()) -> Option<u32> {
    let (dev, pin) = (Dev::with_features(), Pin::new(range.clone()));
    dev.request(request(range, 1, REGISTER_FLAG_CERTAIN | REGISTER_FLAG_ONE_SHOT)).unwrap();
    action();
    let has_moved = dev.counter() > 0;
    let verdict = dev.drain().first().map(|event| event.flags & VERDICT);
    assert_eq!(has_moved, verdict.is_some());
    let stays = verdict.is_none_or(|verdict| verdict == EVENT_FLAG_KEPT);
    assert!(dev.info("regions") == u64::from(stays) && (!stays || pin.is_fresh()));
    verdict
}

/// The event must come, unless this kernel is listed as not raising that false alarm.
#[track_caller]
fn stays(alarm: &str, verdict: Option<u32>) {
    assert_eq!(verdict, is_offered(alarm).then_some(EVENT_FLAG_KEPT));
}

#[test]
fn freeing_a_neighbour_keeps_a_region() {
    let pages = huge_size() / page_size();
    let memory = Mapping::new(Kind::Anonymous, 4 * huge_size());
    let (start, end) = (pages / 2, 3 * pages + pages / 2);
    stays(
        "alarm-at-table-free",
        verdict(memory.span(start..end), || {
            replace(memory.span(0..start));
            replace(memory.span(end..4 * pages));
        }),
    );
}

#[test]
fn splitting_a_huge_page_keeps_a_region() {
    let memory = Mapping::new(Kind::Thp, huge_size());
    stamp(memory.start);
    let split = || replace(memory.page(100));
    assert_eq!(verdict(memory.span(0..8), split), Some(EVENT_FLAG_KEPT));
}

#[test]
fn reclaim_of_a_pinned_shared_page_keeps_a_region() {
    system::provide_swap();
    process::in_child(|| {
        // Reclaim passes over new pages that are still in another CPU's batch.
        process::run_on(0);
        let memory = Mapping::shared(8);
        let reclaim = || advise(memory.range(), libc::MADV_PAGEOUT).unwrap();
        stays("alarm-at-reclaim", verdict(memory.range(), reclaim));
    });
}

#[test]
fn a_protection_change_of_gigabytes_keeps_a_region_where_it_is_harmless() {
    let memory = Mapping::new(Kind::Anonymous, 2 << 30);
    let middle = memory.len / page_size() / 2;
    let protect_all = || {
        protect(memory.range(), libc::PROT_READ).and(protect(memory.range(), READ_WRITE)).unwrap();
    };
    let expected = if is_offered("silent-protection") { EVENT_FLAG_KEPT } else { EVENT_FLAG_ENDED };
    assert_eq!(
        verdict(memory.page(middle), protect_all),
        is_offered("alarm-at-protection").then_some(expected)
    );
}

#[test]
fn a_real_change_says_so_and_ends_the_region() {
    let (private, shared) = (Mapping::pages(8), Mapping::shared(8));
    let verdicts = [
        verdict(private.range(), || discard(private.page(7))),
        verdict(private.range(), || replace(private.page(7))),
        verdict(shared.range(), || shared.punch().unwrap()),
    ];
    assert_eq!(verdicts, [Some(EVENT_FLAG_CHANGED | EVENT_FLAG_ENDED); 3]);
}

#[test]
fn a_region_that_does_not_ask_gets_no_verdict() {
    let (memory, dev) = (Mapping::pages(8), Dev::with_features());
    dev.register(memory.range(), 1).unwrap();
    discard(memory.page(1));
    assert_eq!(dev.drain(), [inval(1, memory.page(1), EVENT_FLAG_HINT | EVENT_FLAG_REPLACED)]);
    let unasked = Dev::with_reasons().request(request(memory.range(), 1, REGISTER_FLAG_CERTAIN));
    assert_eq!(unasked, Err(nix::errno::Errno::EINVAL));
}

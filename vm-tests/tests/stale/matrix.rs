//! Every way to replace memory, over every kind of memory, with a real pin as the oracle.
//!
//! The ways are those of `ummunotify selftest`. Here more is asked of them: each must run unless
//! it is listed as not offered, and must then really be refused.

use ummunotify_selftest::{
    pin::Oracle,
    ways::{self, keeps, Way, WAYS},
    Obstacle,
};
use vm_tests::{
    device::*,
    is_offered,
    memory::*,
    page_size,
    pin::{oracles, Pin},
    process::*,
    system,
};

/// Returns what is wrong with `way`, so that one run shows every problem.
fn problems(way: &Way, oracles: &[Oracle]) -> Vec<String> {
    let (mut problems, mut went_stale) = (Vec::new(), Vec::new());
    for &kind in way.kinds {
        let case = format!("{}/{}", way.name, kind.name());
        match (way.try_on(kind, oracles), is_offered(&case)) {
            (Ok(seen), true) if seen.reported || !(way.replaces || seen.went_stale) => {
                went_stale.push(seen.went_stale);
            }
            (Err(Obstacle::NotOffered(_)), false) => {}
            (trial, offered) => problems.push(format!("{case} (offered: {offered}): {trial:?}")),
        }
    }
    if way.replaces && !went_stale.is_empty() && !went_stale.contains(&true) {
        problems.push(format!("{} replaced nothing", way.name));
    }
    problems
}

fn check(ways: &[Way], oracles: &[Oracle]) {
    system::provide_huge_pages();
    system::provide_swap();
    let problems = Vec::from_iter(ways.iter().flat_map(|way| problems(way, oracles)));
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn every_way_is_caught_under_a_long_term_pin() {
    check(WAYS, &oracles());
}

#[test]
fn every_way_is_caught_under_vmsplice() {
    check(WAYS, &[Oracle::Vmsplice]);
}

#[test]
fn compaction_is_caught() {
    let compact = keeps("compaction", &Kind::ALL, |_| {
        Ok(std::fs::write("/proc/sys/vm/compact_memory", "1")?)
    });
    check(&[compact], &oracles());
}

#[test]
fn moving_part_of_a_pinned_huge_page_is_caught() {
    check(&[keeps("uffdio-move", &[Kind::Thp], ways::move_the_page)], &oracles());
}

#[test]
fn a_lazy_free_is_reported_though_the_pinned_page_stays() {
    let way = WAYS.iter().find(|way| way.name == "madv-free").unwrap();
    assert!(way.kinds.iter().all(|&kind| way.try_on(kind, &oracles()).unwrap().reported));
}

#[test]
fn free_brk_thread_exit_and_dlclose_are_reported_even_when_static() {
    assert_eq!(sh("release"), "free munmap brk thread dlclose ");
    assert_eq!(sh("release-static"), "free munmap brk thread ");
}

#[test]
fn freeing_a_large_vector_is_reported() {
    // Beyond the most that glibc ever keeps on its heap.
    let buffer = Vec::<u8>::with_capacity(64 << 20);
    let start = buffer.as_ptr().addr().next_multiple_of(page_size());
    let (page, dev) = (start..start + page_size(), Dev::open());
    dev.register(page.clone(), 1).unwrap();
    let pin = Pin::new(page.clone());
    drop(buffer);
    assert_eq!(dev.counter(), 1);
    map(page.clone(), READ_WRITE, ANONYMOUS | libc::MAP_FIXED_NOREPLACE, None).unwrap();
    assert!(!pin.is_fresh());
    unmap(page);
}

//! The ids of pages. They tell a page from its successor, and nothing about either's frame.

use nix::errno::Errno::{EFAULT, EINVAL, ENOTTY};
use std::collections::BTreeSet;
use vm_tests::{device::*, huge_size, memory::*, page_size, pin::Pin, process::*};

fn is_known(id: u32) -> bool {
    id != PAGE_ID_NONE && id != PAGE_ID_UNKNOWN
}

#[test]
fn an_id_changes_with_its_page_and_means_nothing_in_another_process() {
    let (memory, dev) = (Mapping::shared(3), Dev::with_features());
    let (_pin, before) = (Pin::new(memory.range()), dev.ids::<3>(memory.start));
    assert_eq!(Dev::with_features().ids(memory.start), before);
    in_child(|| {
        let ids = Dev::with_features().ids::<3>(memory.start);
        assert!(ids.iter().zip(before).all(|(&id, old)| id != old && is_known(id)));
    });
    discard(memory.page(0));
    replace(memory.page(1));
    replace(memory.page(2));
    stamp(memory.page(1).start);
    let after = dev.ids::<3>(memory.start);
    assert!(after[0] == before[0] && is_known(after[1]) && after[1] != before[1]);
    assert_eq!(after[2], PAGE_ID_NONE);
}

#[test]
fn a_pages_id_does_not_depend_on_which_others_are_asked_about() {
    let (memory, dev) = (Mapping::new(Kind::Thp, 2 * huge_size()), Dev::with_features());
    let first = huge_size() / page_size() - 40;
    (first..first + 80).for_each(|page| _ = stamp(memory.page(page).start));
    replace(memory.page(first + 45));
    let singly = std::array::from_fn(|at| dev.ids::<1>(memory.page(first + at).start)[0]);
    assert_eq!(dev.ids::<80>(memory.page(first).start), singly);
    assert!((0..80).all(|at| is_known(singly[at]) == (at != 45)));
}

#[test]
fn a_bad_request_for_ids_is_refused() {
    let (memory, dev) = (Mapping::pages(1), Dev::with_features());
    assert_eq!(Dev::open().identify_into(memory.start, 1, memory.start), Err(ENOTTY));
    assert_eq!(dev.identify_into(memory.start + 1, 1, memory.start), Err(EINVAL));
    assert_eq!(dev.identify_into(memory.start, 513, memory.start), Err(EINVAL));
    assert_eq!(dev.identify_into(memory.start, 1, BAD_POINTER), Err(EFAULT));
    assert_eq!(dev.ids(0usize.wrapping_sub(page_size())), [PAGE_ID_NONE; 3]);
}

/// Maps a pinned page again, at the address that `place` gives for its physical one.
fn map_by_frame(page: &Mapping, place: impl Fn(usize) -> usize) -> std::ops::Range<usize> {
    let start = place(frame(page.start).unwrap() as usize * page_size());
    let (range, flags) = (start..start + page_size(), libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE);
    assert_eq!(map(range.clone(), READ_WRITE, flags, page.file.as_ref()), Ok(start));
    stamp(start);
    range
}

/// Only root can read frames from `pagemap`. Anyone else could try one address after another.
#[test]
fn no_relation_of_an_address_to_its_frame_shows_in_an_id_or_an_event() {
    const BASE: usize = 1 << 40;
    in_child(|| {
        let (pages, dev) = ([(); 16].map(|()| Mapping::shared(1)), Dev::with_features());
        let _pins = pages.each_ref().map(|page| Pin::new(page.range()));
        let places: [&dyn Fn(usize) -> usize; 3] = [&|it| it, &|it| it ^ BASE, &|it| 3 * BASE - it];
        let mut ids = BTreeSet::new();
        for (place, page) in places.iter().flat_map(|it| pages.iter().map(move |page| (it, page))) {
            let range = map_by_frame(page, place);
            let [id] = dev.ids(range.start);
            assert!(is_known(id) && ids.insert(id), "{range:x?} has the id {id}");
            dev.replace(1, request(range.clone(), 1, REGISTER_FLAG_CERTAIN)).unwrap();
            discard(range);
            assert_eq!(dev.drain()[0].flags, EVENT_FLAG_REPLACED | EVENT_FLAG_KEPT);
        }
    });
}

#[test]
fn the_pages_of_a_huge_page_have_ids_of_their_own() {
    let (memory, dev) = (Mapping::new(Kind::Hugetlb, huge_size()), Dev::with_features());
    stamp(memory.start);
    assert_eq!(frame(memory.page(63).start), frame(memory.start).map(|first| first + 63));
    assert_eq!(BTreeSet::from(dev.ids::<64>(memory.start)).len(), 64);
}

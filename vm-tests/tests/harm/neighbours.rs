//! Two ordinary users who map one file. Neither can hold the other up, or cost the other a region.

use nix::sys::wait::WaitStatus;
use std::{fs::File, os::fd::AsRawFd, time::Duration};
use vm_tests::{device::*, eventually, memory::*, page_size, process::*, system};

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const PAGES: usize = 1024;

/// A file whose pages exist, and are mapped nowhere.
fn shared_file() -> Mapping {
    let memory = Mapping::shared(PAGES);
    discard(memory.range());
    memory
}

/// Maps the first page of `file` over and over, and touches only the first mapping.
fn map_many(file: &File, count: usize) -> Mapping {
    let room = Mapping::reserve(count * page_size(), page_size());
    for at in 0..count {
        map(room.page(at), libc::PROT_READ, libc::MAP_SHARED | libc::MAP_FIXED, Some(file))
            .unwrap();
    }
    load(room.start);
    room
}

/// Migrates the page at `address`, which has the kernel visit every mapping of it.
fn really_migrate(address: usize) {
    let node = || node_of(address).unwrap();
    let before = node();
    eventually("the page moves", || migrate(address).is_ok() && node() == 1 - before);
}

/// Runs `action` beside `count` processes of `user`'s. Each watches the last page of `memory` from 30
/// files, and must get no event.
fn beside_bystanders(memory: &Mapping, user: u32, count: u64, action: impl FnOnce() -> WaitStatus) {
    let steps = Mapping::shared(1);
    let (ready, over) = (steps.start, steps.start + 8);
    let start = |number| {
        let child = fork(|| {
            become_user(user);
            let (page, devs) = (memory.page(PAGES - 1), [(); 30].map(|()| Dev::open()));
            devs.iter().for_each(|dev| dev.register(page.clone(), 1).unwrap());
            store(ready, number);
            while load(over) == 0 {
                std::thread::sleep(Duration::from_millis(500));
            }
            assert!(devs.iter().all(|dev| dev.counter() == 0 && dev.drain().is_empty()));
            discard(page);
            assert!(devs.iter().all(|dev| dev.cookies() == [1]));
        });
        eventually("the bystander is ready", || load(ready) == number);
        child
    };
    let (children, status) = (Vec::from_iter((1..=count).map(start)), action());
    store(over, 1);
    children.into_iter().for_each(Child::succeeds);
    assert!(matches!(status, WaitStatus::Exited(_, 0)), "{status:?}");
}

#[test]
fn the_owners_own_call_marks_no_more_than_a_neighbours_would() {
    let memory = shared_file();
    let alice = || {
        become_user(ALICE);
        let room = map_many(memory.file.as_ref().unwrap(), 500);
        let devs = [(); 16].map(|()| Dev::with_features());
        for (dev, cookie) in devs.iter().flat_map(|dev| (0..1024).map(move |it| (dev, it))) {
            dev.request(request(room.range(), cookie, REGISTER_FLAG_CERTAIN)).unwrap();
        }
        really_migrate(room.start);
        assert!(devs.iter().map(|dev| dev.info("pending")).sum::<u64>() <= 1024);
        for events in devs.iter().map(Dev::drain) {
            assert!(
                events.len() == 1024 && events.iter().all(|it| it.flags & EVENT_FLAG_KEPT == 0)
            );
        }
    };
    beside_bystanders(&memory, BOB, 1, || fork(alice).wait());
}

#[test]
fn a_reader_of_the_file_costs_those_who_watch_other_pages_nothing() {
    let memory = shared_file();
    let path = format!("/proc/self/fd/{}", memory.file.as_ref().unwrap().as_raw_fd());
    let read_only = File::open(path).unwrap();
    let bob = || {
        become_user(BOB);
        let (room, dev) = (map_many(&read_only, 100), Dev::open());
        (0..1000).for_each(|cookie| dev.register(room.range(), cookie).unwrap());
        (0..50).for_each(|_| really_migrate(room.start));
        assert_eq!(dev.drain().len(), 1000);
    };
    beside_bystanders(&memory, ALICE, 32, || fork(bob).wait());
}

#[test]
fn a_writer_of_the_file_costs_only_the_regions_that_it_overlaps() {
    in_child(|| {
        system::allow_descriptors(1024);
        let (memory, go) = (Mapping::shared(200), Mapping::shared(1));
        let bob = fork(|| {
            become_user(BOB);
            eventually("the regions are there", || load(go.start) == 1);
            for page in (0..200).step_by(2) {
                advise(memory.page(page), libc::MADV_REMOVE).unwrap();
            }
        });
        become_user(ALICE);
        let devs = Vec::from_iter((0..100).map(|_| Dev::with_features()));
        for (dev, page) in devs.iter().flat_map(|dev| (0..200).map(move |page| (dev, page))) {
            dev.request(request(memory.page(page), page as u64, REGISTER_FLAG_CERTAIN)).unwrap();
        }
        store(go.start, 1);
        bob.succeeds();
        for events in devs.iter().map(Dev::drain) {
            let mut cookies = Vec::from_iter(events.iter().map(|it| it.user_cookie_counter));
            cookies.sort_unstable();
            assert!(cookies.into_iter().eq((0..200).step_by(2)));
            assert!(events
                .iter()
                .all(|it| it.flags & (EVENT_FLAG_KEPT | EVENT_FLAG_UNMAPPED) == 0));
        }
    });
}

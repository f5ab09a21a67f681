//! Another process's invalidation reaches more of our files than it may work for.

use vm_tests::{device::*, memory::*, process::*, system};

#[test]
fn files_that_it_had_no_time_for_lose_no_event_and_go_on_working() {
    in_child(|| {
        system::allow_descriptors(1024);
        let (memory, other) = (Mapping::shared(1), Mapping::pages(1));
        let files = Vec::from_iter((0..100).map(|_| Dev::open()));
        for dev in &files {
            (0..500).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
        }
        for _ in 0..2 {
            memory.populate();
            in_child(|| memory.punch().unwrap());
            assert!(files.iter().any(|dev| dev.info("pending") < 500), "it did all the work");
            assert!(files.iter().all(|dev| dev.is_readable() && dev.cookies().len() >= 500));
        }
        files.iter().for_each(|dev| dev.register(other.range(), 500).unwrap());
        discard(other.range());
        assert!(files.iter().all(|dev| dev.cookies() == [500]));
    });
}

//! Another process's invalidation reaches more of our files than it may work for.

use vm_tests::{device::*, eventually, memory::*, process::*, system};

#[test]
fn files_that_it_had_no_time_for_lose_no_event_and_go_on_working() {
    in_child(|| {
        system::allow_descriptors(1024);
        let (punched, other) = (Mapping::shared(2048), Mapping::shared(1));
        let files = Vec::from_iter((0..100).map(|_| Dev::with_features()));
        for dev in &files {
            dev.request(request(punched.range(), 1, REGISTER_FLAG_CERTAIN)).unwrap();
            dev.register(other.range(), 2).unwrap();
        }
        eventually("a file takes all of its regions for struck", || {
            punched.populate();
            in_child(|| punched.punch().unwrap());
            let events = Vec::from_iter(files.iter().map(Dev::drain));
            let is_told =
                |it: &Event| it.user_cookie_counter == 1 && it.flags & EVENT_FLAG_KEPT == 0;
            assert!(events.iter().all(|events| events.iter().any(is_told)));
            events.last().unwrap().len() == 2
        });
        discard(other.range());
        assert!(files.iter().all(|dev| dev.cookies() == [2]));
    });
}

//! Watching never blocks the watched, and never piles up work.

use std::{
    os::fd::AsFd,
    sync::atomic::{AtomicU64, Ordering},
};
use vm_tests::{device::*, memory::*, page_size, process::*, system};

#[test]
fn untouched_pages_and_a_stack_can_be_touched() {
    let (memory, dev) = (Mapping::new(Kind::Anonymous, 64 * page_size()), Dev::open());
    dev.register(memory.range(), 1).unwrap();
    assert_eq!(frame(memory.start), None, "watching touches nothing");
    (0..64).for_each(|page| store(memory.page(page).start, 1));
    assert_eq!(dev.counter(), 0);

    #[inline(never)]
    fn deep() -> u8 {
        std::hint::black_box(&mut [7u8; 512 << 10])[0]
    }
    let here = (&raw const dev).addr();
    dev.register(here - (1 << 20)..here, 2).unwrap();
    assert_eq!(deep(), 7);
}

#[test]
fn calls_on_unfaulted_buffers_during_unmaps_and_reclaim() {
    system::provide_swap();
    let (memory, buffer, dev) = (Mapping::pages(4), Mapping::pages(1), Dev::open());
    // A file page keeps its contents when it is unmapped.
    let request = Mapping::new(Kind::Memfd, page_size());
    for (index, word) in [memory.start, memory.page(0).end, 1].into_iter().enumerate() {
        store(request.start + 8 * index, word as u64);
    }
    dev.register(0..usize::MAX, 0).unwrap();
    let noise = |index| {
        if index == 0 {
            replace(memory.span(1..4));
            store(memory.page(2).start, 1);
        } else {
            advise(buffer.range(), libc::MADV_PAGEOUT).unwrap();
            advise(request.range(), libc::MADV_PAGEOUT).unwrap();
        }
    };
    beside(2, noise, || {
        for _ in 0..200 {
            discard(request.range());
            dev.ioctl(REGISTER_REGION, request.start).unwrap();
            discard(buffer.range());
            discard(memory.page(0));
            let bytes = dev.read_at(buffer.start, page_size()).unwrap();
            let mut events = (buffer.start..buffer.start + bytes).step_by(32);
            assert!(events.any(|event| load(event) as u32 == 0 && load(event + 24) == 1));
            discard(request.range());
            dev.ioctl(UNREGISTER_REGION, request.start + 16).unwrap();
        }
    });
}

#[test]
fn a_signal_storm_never_fails_register() {
    in_child(|| {
        // Subscribing walks every mapping, and many make it slower than the signals come.
        let memory = Mapping::pages(4000);
        (0..4000).step_by(2).for_each(|page| protect(memory.page(page), libc::PROT_READ).unwrap());
        in_signal_storm(|| {
            for _ in 0..30 {
                let dev = Dev::open();
                (0..20).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
                assert_eq!(dev.info("refused"), 0);
            }
        });
    });
}

/// Stops cannot be blocked, and undoing a mask must not lose the restart that they cause.
#[test]
fn a_storm_of_stops_never_fails_register() {
    use nix::sys::signal::{kill, Signal};
    let done = Mapping::new(Kind::Memfd, page_size());
    let child = fork(|| {
        nix::sys::signal::SigSet::all().thread_block().unwrap();
        let memory = Mapping::pages(5000);
        (0..5000).step_by(2).for_each(|page| protect(memory.page(page), libc::PROT_READ).unwrap());
        let results: Vec<_> = (0..40).map(|_| Dev::open().register(0..1, 1)).collect();
        store(done.start, 1);
        assert_eq!(results, [Ok(()); 40]);
    });
    for _ in (0..3000).take_while(|_| load(done.start) == 0) {
        kill(child.0, Signal::SIGSTOP).and(kill(child.0, Signal::SIGCONT)).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    child.succeeds();
}

/// The unmap cannot end while we watch, since its thread has the lower priority on our CPU.
#[test]
fn reading_a_one_shot_event_does_not_wait_for_the_unmap() {
    in_child(|| {
        let (memory, dev) = (Mapping::pages(8192), Dev::with_features());
        dev.request(request(memory.page(0), 1, REGISTER_FLAG_ONE_SHOT)).unwrap();
        let mut events = [Event::default(); 2];
        let buffer = events.as_mut_ptr().addr();
        let read = || assert_eq!(dev.read_at(buffer, 64), Ok(64));
        sleeps(|| _ = dev.read_at(buffer, 64));
        run_on(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(200));
                discard(memory.range());
            });
            become_real_time();
            wait_until_readable(dev.file.as_fd());
            assert!(!sleeps(read));
            assert!(sleeps(|| dev.register(memory.page(0), 1).unwrap()), "the unmap had ended");
        });
    });
}

#[test]
fn calls_never_sleep_for_32_threads_that_discard_other_memory() {
    in_child(|| {
        let (others, own, dev) = (Mapping::pages(32 * 16), Mapping::pages(1), Dev::open());
        let discards = AtomicU64::new(0);
        let noise = |index: usize| {
            let range = others.span(index * 16..index * 16 + 16);
            range.clone().step_by(page_size()).for_each(|page| store(page, 1));
            discard(range);
            discards.fetch_add(1, Ordering::Relaxed);
        };
        let mut buffer = [Event::default(); 2];
        let buffer = buffer.as_mut_ptr().addr();
        let round = || {
            let mut slept = sleeps(|| dev.register(own.range(), 1).unwrap());
            discard(own.range());
            slept |= sleeps(|| assert_eq!(dev.read_at(buffer, 64), Ok(64)));
            slept | sleeps(|| dev.unregister(1).unwrap())
        };
        // The first round subscribes, and faults our own code in.
        round();
        beside(32, noise, || {
            let mut rounds = 0;
            while rounds < 300 || discards.load(Ordering::Relaxed) < 3000 {
                assert!(!round(), "slept in round {rounds}");
                rounds += 1;
            }
        });
    });
}

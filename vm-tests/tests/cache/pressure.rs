//! Programs that fit their limits with no cache, and so must fit them with one, by default.

use super::*;
use nix::sys::resource::{setrlimit, Resource};
use vm_tests::{memory::*, page_size, process::*};

const MIB: usize = 1 << 20;

/// Runs `body` as most distributions run a user: with 8 MiB of memlock.
pub fn with_8_mib(body: impl FnOnce()) {
    in_child(|| {
        setrlimit(Resource::RLIMIT_MEMLOCK, 8 << 20, 8 << 20).unwrap();
        // The allowance is the user's, and an earlier test's ring can outlive its process.
        let user = 100_000 + std::process::id();
        become_user(user);
        body();
    });
}

fn buffer(bytes: usize) -> Mapping {
    Mapping::pages(bytes / page_size())
}

#[test]
fn a_stream_with_64_chunks_in_flight_fits() {
    with_8_mib(|| {
        let (memory, rig, mut held) = (buffer(9 * MIB), Rig::with(1024, |b| b), Vec::new());
        for start in (memory.start + 16..).step_by(16 << 10).take(512) {
            held.truncate(63);
            held.insert(0, rig.get(start..start + (16 << 10)));
        }
        assert!(rig.cache.stats().pinned_bytes <= default_budget(8 * MIB));
    });
}

#[test]
fn two_caches_in_one_process_take_turns() {
    with_8_mib(|| {
        let buffers = [(); 3].map(|()| buffer(3 * MIB));
        let rigs = [(); 2].map(|()| Rig::with(8, |b| b.max_bytes(usize::MAX)));
        buffers[..2].iter().for_each(|buffer| drop(rigs[0].get(buffer.range())));
        assert!(rigs[1].get(buffers[2].range()).is_cached());
        assert!(rigs[0].cache.stats().evictions > 0);
    });
}

#[test]
fn a_sleeping_threads_own_cache_gives_way() {
    with_8_mib(|| {
        let (buffers, turn) =
            ([3, 3, 5].map(|size| buffer(size * MIB)), std::sync::Barrier::new(2));
        let builder = |adapter: &Adapter| caching(adapter.backend(8)).max_bytes(6 * MIB);
        let is_cached = std::thread::scope(|scope| {
            scope.spawn(|| {
                let cache = builder(&Adapter::default()).build_local().unwrap();
                buffers[..2].iter().for_each(|it| drop(try_get(&cache, it.range(), Access::READ)));
                (0..2).for_each(|_| _ = turn.wait());
            });
            turn.wait();
            let cache = builder(&Adapter::default()).build_local().unwrap();
            let result = try_get(&cache, buffers[2].range(), Access::READ).map(|it| it.is_cached());
            (result, turn.wait()).0
        });
        assert!(is_cached.unwrap());
    });
}

#[test]
fn a_handle_to_one_page_leaves_room_for_the_rest_of_the_limit() {
    with_8_mib(|| {
        let (buffers, rig) = ([2 * MIB, 7 * MIB].map(buffer), Rig::new());
        assert!(rig.get(buffers[0].range()).is_cached());
        let _held = rig.get(buffers[0].page(0));
        rig.get(buffers[1].range());
    });
}

#[test]
fn caches_share_the_default_budget_and_leave_one_with_its_own_alone() {
    with_8_mib(|| {
        let half = default_budget(8 * MIB) / 2;
        let (large, apart) = (buffer(4 * MIB - half), Rig::with(4, |b| b.max_bytes(usize::MAX)));
        apart.get(large.range());
        let (buffers, rigs) = ([(); 3].map(|()| buffer(half)), [(); 2].map(|()| Rig::new()));
        (0..3).for_each(|index| assert!(rigs[index / 2].get(buffers[index].range()).is_cached()));
        assert_eq!(rigs.each_ref().map(|rig| rig.cache.stats().pinned_bytes), [half; 2]);
        assert_eq!(apart.cache.stats().entries, 1);
    });
}

#[test]
fn two_processes_of_one_user_both_fit() {
    with_8_mib(|| {
        let work = || {
            let (buffers, rig) = ([(); 2].map(|()| buffer(3 * MIB)), Rig::new());
            buffers.iter().for_each(|buffer| drop(rig.get(buffer.range())));
            (buffers, rig)
        };
        let _idle = work();
        if !vm_tests::is_offered("prompt-unpinning") {
            vm_tests::eventually("the kernel unpins", || pinned_bytes() < MIB);
        }
        in_child(|| drop(work()));
    });
}

#[test]
fn a_program_that_locks_all_its_memory_can_build_caches() {
    with_8_mib(|| {
        use nix::sys::mman::{mlockall, MlockAllFlags};
        let memory = buffer(7 * MIB + MIB / 2);
        // SAFETY: Locking changes no byte.
        assert_eq!(unsafe { libc::mlock(memory.start as _, memory.range().len()) }, 0);
        mlockall(MlockAllFlags::MCL_FUTURE).unwrap();
        for policy in [Policy::Required, Policy::Off] {
            let cache = caching(AcceptsAnything).policy(policy).build().unwrap();
            let handle = try_get(&cache, memory.page(0), Access::READ).unwrap();
            assert_eq!(handle.is_cached(), policy == Policy::Required);
        }
    });
}

#[test]
fn a_dead_pin_does_not_get_a_job_killed() {
    let cgroup = system::Cgroup::new("dead-pin", 64 * MIB);
    in_child(|| {
        cgroup.join();
        let (first, rig) = (buffer(15 * MIB), Rig::new());
        assert!(rig.get(first.range()).is_cached());
        drop(first);
        if !vm_tests::is_offered("prompt-unpinning") {
            vm_tests::eventually("the kernel unpins", || {
                cgroup.number("memory.current", "") < 5 << 20
            });
        }
        buffer(54 * MIB);
    });
}

#[test]
fn processes_that_no_launcher_counts_share_a_quarter_of_their_job() {
    let (cgroup, totals) =
        (system::Cgroup::new("census", 160 * MIB), Mapping::new(Kind::Memfd, page_size()));
    let work = |index: usize| {
        cgroup.join();
        let (memory, cache) =
            (Mapping::reserve(40 * MIB, page_size()), caching(AcceptsAnything).build().unwrap());
        protect(memory.range(), READ_WRITE).unwrap();
        for start in memory.range().step_by(MIB) {
            try_get(&cache, start..start + MIB, Access::READ).unwrap();
        }
        while load(totals.start + 32) == 0 {
            store(totals.start + 8 * index, cache.stats().pinned_bytes as u64);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    };
    (0..5).for_each(|index| store(totals.start + 8 * index, 0));
    let children = [0, 1, 2, 3].map(|index| fork(|| work(index)));
    vm_tests::eventually("each has its share", || {
        (0..4).all(|index| (8 << 20..=10 << 20).contains(&load(totals.start + 8 * index)))
    });
    store(totals.start + 32, 1);
    children.into_iter().for_each(Child::succeeds);
}

#[test]
fn a_get_that_can_never_fit_evicts_nothing() {
    with_8_mib(|| {
        let (small, large, rig) = (Mapping::pages(500), buffer(16 * MIB), Rig::with(512, |b| b));
        (0..500).for_each(|page| drop(rig.get(small.page(page))));
        let error = try_get(&rig.cache, large.range(), Access::READ).unwrap_err();
        assert!(error.to_string().contains("ulimit -l"), "{error}");
        assert_eq!(rig.cache.stats().entries, 500);
    });
}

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
        nix::unistd::setuid(user.into()).unwrap();
        nix::sys::prctl::set_dumpable(true).unwrap();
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
        assert!(rig.cache.stats().pinned_bytes <= 2 * MIB);
    });
}

#[test]
fn two_caches_in_one_process_take_turns() {
    for max_bytes in [None, Some(usize::MAX)] {
        with_8_mib(|| {
            let buffers = [(); 3].map(|()| buffer(3 * MIB));
            let rigs = [(); 2]
                .map(|()| Rig::with(8, |b| max_bytes.into_iter().fold(b, Builder::max_bytes)));
            buffers.iter().for_each(|buffer| drop(rigs[0].get(buffer.range())));
            rigs[1].get(buffers[0].range());
        });
    }
}

#[test]
fn caches_share_the_default_budget_and_leave_one_with_its_own_alone() {
    with_8_mib(|| {
        let (large, apart) = (buffer(3 * MIB), Rig::with(4, |b| b.max_bytes(usize::MAX)));
        apart.get(large.range());
        let (buffers, rigs) = ([(); 3].map(|()| buffer(MIB)), [(); 2].map(|()| Rig::new()));
        (0..3).for_each(|index| assert!(rigs[index / 2].get(buffers[index].range()).is_cached()));
        assert_eq!(rigs.each_ref().map(|rig| rig.cache.stats().pinned_bytes), [MIB; 2]);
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
    let cgroup = system::Cgroup::new("dead-pin", 160 * MIB);
    in_child(|| {
        cgroup.join();
        let (first, rig) = (buffer(100 * MIB), Rig::new());
        assert!(!rig.get(first.range()).is_cached());
        drop(first);
        if !vm_tests::is_offered("prompt-unpinning") {
            vm_tests::eventually("the kernel unpins", || {
                cgroup.number("memory.current", "") < 50 << 20
            });
        }
        buffer(100 * MIB);
    });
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

//! The debug kernel has no seccomp.

use super::*;
use std::sync::atomic::{AtomicUsize, Ordering};
use vm_tests::{eventually, memory::*, process::*};

/// That throughput rises with threads is for `make bench` to show.
#[test]
fn hits_from_many_threads_make_no_system_call() {
    fn forbid_system_calls() {
        let code = (libc::BPF_RET | libc::BPF_K) as u16;
        let mut kill = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_KILL_PROCESS };
        let program = libc::sock_fprog { len: 1, filter: &mut kill };
        // SAFETY: The program is valid. It binds only this thread.
        assert_eq!(
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) },
            0
        );
    }
    in_child(|| {
        let (memory, rig, done) = (Mapping::pages(8), Rig::new(), AtomicUsize::new(0));
        (0..8).for_each(|page| drop(rig.get(memory.page(page))));
        let hit = |_| {
            forbid_system_calls();
            (0..10_000).for_each(|i| drop(try_get(&rig.cache, memory.page(i % 8), Access::READ)));
            done.fetch_add(1, Ordering::Release);
            loop {
                std::hint::spin_loop();
            }
        };
        beside(4, hit, || {
            eventually("the threads finish", || done.load(Ordering::Acquire) == 4);
            exit(i32::from(rig.cache.stats().hits != 40_000))
        })
    });
}

use super::*;
use nix::sys::resource::{setrlimit, Resource};
use ummunotify::Error;
use vm_tests::{device::is_readable, eventually, huge_size, memory::*, page_size, process::*};

/// Not counting io_uring's workers.
fn threads() -> usize {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
    let names = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    names.filter(|name| !name.starts_with("iou-")).count()
}

#[track_caller]
fn unpins_to(bytes: usize) {
    if !vm_tests::is_offered("prompt-unpinning") {
        eventually("the kernel unpins", || pinned_bytes() == bytes);
    }
    assert_eq!(pinned_bytes(), bytes);
}

#[test]
fn a_held_handle_survives_dontneed() {
    in_child(|| {
        become_nobody();
        let (memory, rig) = (Mapping::pages(16), Rig::new());
        let (baseline, old) = (pinned_bytes(), rig.get(memory.range()));
        let (clone, value) = (old.clone(), load(memory.start));
        discard(memory.page(0));
        rig.get(memory.range());
        assert_eq!(rig.adapter.load(old.key(), memory.start), value);
        assert_eq!(rig.cache.stats().invalidations.replaced, 1);
        drop(old);
        assert_eq!(pinned_bytes() - baseline, 32 * page_size());
        drop(clone);
        assert_eq!(rig.cache.stats().pinned_bytes, 16 * page_size());
        unpins_to(baseline + 16 * page_size());
    });
}

#[test]
fn an_entry_outlives_the_split_of_its_huge_page() {
    let (memory, rig) = (Mapping::new(Kind::Thp, huge_size()), Rig::new());
    stamp(memory.start);
    rig.get(memory.span(0..8));
    replace(memory.page(100));
    rig.get(memory.span(0..8));
    assert_eq!(rig.cache.stats().registrations, 1);
}

#[test]
fn huge_pages_are_cached_only_while_their_pool_could_replace_them() {
    system::provide_huge_pages();
    let (rig, pool) = (Rig::new(), system::number("/proc/meminfo", "HugePages_Free:") as usize);
    let few = Mapping::new(Kind::Hugetlb, huge_size());
    assert!(rig.get(few.range()).is_cached());
    for _ in 0..5 {
        let rest = Mapping::new(Kind::Hugetlb, (pool - 1) * huge_size());
        assert!(!rig.get(rest.range()).is_cached());
        if !vm_tests::is_offered("prompt-unpinning") {
            drop(rest);
            eventually("the kernel unpins", || {
                system::number("/proc/meminfo", "HugePages_Free:") as usize == pool - 1
            });
        }
    }
    assert!(rig.get(Mapping::pages(4).range()).is_cached());
    assert_eq!(rig.cache.stats().invalidations.requested, 1);
}

#[test]
fn dropping_the_old_handle_leaves_the_new_watch() {
    let (memory, rig) = (Mapping::pages(4), Rig::new());
    let a = rig.get(memory.range());
    replace(memory.range());
    let b = rig.get(memory.range());
    drop(a);
    replace(memory.range());
    rig.get(memory.range());
    assert!(!b.is_cached());
    assert_eq!(rig.cache.stats().invalidations.unmapped, 2);
}

#[test]
fn a_low_memlock_limit_evicts_idle_entries_only() {
    // With the default the cache stays under the limit. Without, the backend runs into it.
    for max_bytes in [None, Some(usize::MAX)] {
        in_child(|| {
            setrlimit(Resource::RLIMIT_MEMLOCK, 256 << 10, 256 << 10).unwrap();
            become_nobody();
            let memory = Mapping::pages(40 * 8);
            let rig = Rig::with(64, |b| max_bytes.into_iter().fold(b, Builder::max_bytes));
            let held = rig.get(memory.span(0..8));
            (1..40).for_each(|buffer| drop(rig.get(memory.span(buffer * 8..buffer * 8 + 8))));
            assert!(held.is_cached() && rig.adapter.is_fresh(held.key(), memory.start));
            let stats = rig.cache.stats();
            assert!(stats.evictions >= 32, "{stats}");
            if vm_tests::is_offered("prompt-unpinning") {
                let is_at_budget = stats.pinned_bytes == default_budget(256 << 10);
                assert_eq!(is_at_budget, max_bytes.is_none(), "{stats}");
            }
            let error = try_get(&rig.cache, memory.range(), Access::READ).unwrap_err();
            assert!(error.to_string().contains("ulimit -l"), "{error}");
        });
    }
}

#[test]
fn freed_memory_is_unpinned_with_no_further_call() {
    fn check<S: ummunotify::Sharing>(
        build: impl Fn(Builder<Pins>) -> ummunotify::Result<Cache<Pins, S>>,
    ) {
        in_child(|| {
            become_nobody();
            let (memory, adapter, baseline) =
                (Mapping::pages(2048), Adapter::default(), pinned_bytes());
            let cache = build(caching(adapter.backend(4))).unwrap();
            try_get(&cache, memory.range(), Access::READ).unwrap();
            assert_eq!((pinned_bytes() - baseline, threads()), (memory.len, 2));
            drop(memory);
            eventually("the pins go", || pinned_bytes() == baseline);
            drop(cache);
            eventually("the thread ends", || threads() == 1);
        });
    }
    check(Builder::build);
    check(Builder::build_local);
}

#[test]
fn the_reaper_takes_no_signal_and_keeps_no_process_alive() {
    use nix::sys::signal::{kill, SigSet, Signal};
    in_child(|| {
        let (memory, cache) = (Mapping::pages(1), caching(AcceptsAnything).build().unwrap());
        try_get(&cache, memory.range(), Access::READ).unwrap();
        assert_eq!(threads(), 2);
        let signals = SigSet::from(Signal::SIGUSR1);
        signals.thread_block().and(kill(nix::unistd::getpid(), Signal::SIGUSR1)).unwrap();
        assert_eq!(signals.wait(), Ok(Signal::SIGUSR1));
        // SAFETY: It ends this thread alone, whose stack nothing else uses.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
}

#[test]
fn polling_unpins_freed_memory_with_no_thread() {
    in_child(|| {
        become_nobody();
        let (memory, rig) = (Mapping::pages(16), Rig::with(4, |b| b.reaper(false)));
        let (baseline, fd) = (pinned_bytes(), rig.cache.fd().unwrap());
        rig.get(memory.range());
        assert!(!is_readable(fd) && threads() == 1);
        drop(memory);
        assert!(is_readable(fd) && pinned_bytes() > baseline);
        rig.cache.drain().unwrap();
        assert!(!is_readable(fd));
        unpins_to(baseline);
    });
}

#[test]
fn a_merge_that_fails_falls_back_to_the_exact_pages() {
    let (memory, rig) = (Mapping::pages(11), Rig::new());
    rig.get(memory.span(0..8));
    protect(memory.page(0), libc::PROT_NONE).unwrap();
    assert_eq!(rig.get(memory.span(3..11)).registered_range(), memory.span(3..11));
}

#[test]
fn two_caches_watch_one_range() {
    for survivor in 0..2 {
        let (memory, mut rigs) = (Mapping::pages(2), vec![Rig::new(), Rig::new()]);
        for _ in 0..2 {
            rigs.iter().for_each(|rig| drop(rig.get(memory.range())));
            replace(memory.range());
        }
        rigs[survivor].get(memory.range());
        rigs.remove(1 - survivor);
        replace(memory.range());
        rigs[0].get(memory.range());
        assert_eq!(rigs[0].cache.stats().invalidations.unmapped, 3);
    }
}

#[test]
fn threads_that_keep_replacing_their_buffers_are_never_stale() {
    let (memory, rig) =
        (Mapping::pages(16), Rig::with(64, |b| b.max_entries(3).alignment(16 << 10)));
    let work = |thread: usize| {
        let mut rng = fastrand::Rng::with_seed(thread as u64);
        for _ in 0..300 {
            // The alignment makes each entry cover a neighbour's pages too.
            let page = memory.page(thread * 2 + rng.usize(..2));
            [discard, replace, drop, drop][rng.usize(..4)](page.clone());
            rig.get(page);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || work(thread))));
    assert!(rig.cache.stats().hits > 0);
}

#[test]
fn a_pin_that_breaks_copy_on_write_is_cached_on_the_second_try() {
    let (memory, rig) = (Mapping::new(Kind::PrivateFile, page_size()), Rig::new());
    load(memory.start);
    assert!(rig.get(memory.range()).is_cached());
    assert_eq!(rig.cache.stats().registrations, 2);
}

#[test]
fn alignment_widens_where_the_mapping_allows() {
    let rig = Rig::with(4, |b| b.alignment(huge_size()));
    let (arena, small) = (Mapping::new(Kind::Thp, huge_size()), Mapping::pages(4));
    assert_eq!(rig.get(arena.page(7)).registered_range(), arena.range());
    assert_eq!(rig.get(small.page(1)).registered_range(), small.page(1));
}

#[test]
fn unmapped_ranges_fail_and_leave_no_watch() {
    let (memory, rig, credulous) =
        (Mapping::pages(3), Rig::new(), caching(AcceptsAnything).build().unwrap());
    unmap(memory.page(1));
    for range in [memory.range(), memory.page(1), 1 << 57..(1 << 57) + 1] {
        let errors = [
            try_get(&rig.cache, range.clone(), Access::READ).err(),
            try_get(&credulous, range, Access::READ).err(),
        ];
        assert!(
            errors.iter().all(|e| matches!(e, Some(Error::Unmapped(_) | Error::BadRange(_)))),
            "{errors:?}"
        );
    }
    for fd in [rig.cache.fd(), credulous.fd()] {
        let path = format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&fd.unwrap()));
        assert_eq!(system::number(&path, "ummunotify-regions:"), 0);
    }
}

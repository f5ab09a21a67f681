use super::*;
use ummunotify::{Error, Hooks, Mode, Support};
use vm_tests::{memory::*, process::*};

#[test]
fn forking_while_threads_use_the_cache() {
    let (memory, rig) = (Mapping::pages(8), Rig::with(64, |b| b.max_entries(4).reaper(true)));
    let noise = |thread: usize| {
        replace(memory.page(thread));
        (0..2).for_each(|_| drop(rig.get(memory.page(thread))));
    };
    beside(2, noise, || {
        for _ in 0..25 {
            let mut held = Some(rig.get(memory.page(5)));
            in_child(|| {
                assert!(matches!(
                    try_get(&rig.cache, memory.page(5), Access::READ),
                    Err(Error::Forked)
                ));
                assert!(matches!(
                    (rig.cache.flush(), rig.cache.drain()),
                    (Err(Error::Forked), Err(Error::Forked))
                ));
                assert!(
                    matches!(rig.cache.mode(), Mode::Uncached(Error::Forked))
                        && rig.cache.stats().entries == 0
                );
                held = None;
                let own = Rig::new();
                own.get(memory.page(5));
                replace(memory.page(5));
                own.get(memory.page(5));
            });
            assert!(rig.adapter.is_fresh(held.unwrap().key(), memory.page(5).start));
            replace(memory.page(5));
        }
    });
}

/// The child shares the ring, so a deregistration there would empty the parent's slots.
#[test]
fn a_childs_drops_leave_the_parent_alone() {
    for policy in [Policy::Required, Policy::Off] {
        let (memory, rig) = (Mapping::pages(2), Rig::with(4, |b| b.policy(policy).reaper(true)));
        let dead = rig.get(memory.page(0));
        rig.cache.flush().unwrap();
        rig.get(memory.page(1));
        let mut all = Some((rig, dead));
        in_child(|| all = None);

        let (rig, dead) = all.unwrap();
        assert!(rig.adapter.is_fresh(dead.key(), memory.start));
        rig.get(memory.page(1));
        replace(memory.page(1));
        vm_tests::eventually("the reaper still works", || rig.cache.stats().entries == 0);
    }
}

#[test]
fn both_sides_of_a_fork_see_the_right_bytes() {
    let (memory, rig, go) = (Mapping::pages(2), Rig::new(), nix::unistd::pipe().unwrap());
    rig.get(memory.range());
    let value = load(memory.start);
    let child = fork(|| {
        nix::unistd::read(&go.0, &mut [0]).unwrap();
        assert_eq!(load(memory.start), value);
    });
    stamp(memory.start);
    rig.get(memory.range());
    nix::unistd::write(&go.1, &[0]).unwrap();
    child.succeeds();
}

#[test]
fn hooks_work_on_the_device_but_not_in_a_child() {
    let (memory, hooks, (sender, heard)) =
        (Mapping::shared(2), Hooks::new(), std::sync::mpsc::channel());
    hooks.subscribe(move |event| sender.send(event.range.clone()).unwrap()).unwrap();
    hooks.watch(memory.page(1)).unwrap();
    discard(memory.range());
    in_child(|| {
        assert_eq!(hooks.support(), Support::None);
        assert!(matches!(hooks.drain(), Err(Error::Forked)));
    });
    hooks.drain().unwrap();
    assert_eq!(Vec::from_iter(heard.try_iter()), [memory.page(1)]);
}

#[test]
fn a_childs_drop_of_the_last_handle_leaves_the_backend_alone() {
    /// Its destructor leaves a mark in memory that both processes share.
    struct Marking(usize);
    impl Backend for Marking {
        type Region = ();
        unsafe fn register(&self, _: Range<usize>, _: Access) -> std::io::Result<()> {
            Ok(())
        }
    }
    impl Drop for Marking {
        fn drop(&mut self) {
            store(self.0, 42);
        }
    }
    let memory = Mapping::shared(1);
    let cache = caching(Marking(memory.start)).build().unwrap();
    let mut handle = Some(try_get(&cache, memory.range(), Access::READ).unwrap());
    drop(cache);
    store(memory.start, 0);
    in_child(|| handle = None);
    assert_eq!(load(memory.start), 0);
    drop(handle);
    assert_eq!(load(memory.start), 42);
}

#[test]
fn a_child_that_returns_from_a_callback_still_sees_a_change() {
    let (memory, monitor) = (Mapping::shared(1), ummunotify::Monitor::open().unwrap());
    monitor.register(memory.range(), 1).unwrap();
    discard(memory.range());
    let mut child = None;
    // SAFETY: Tests run one at a time, and the child only exits.
    let result = monitor.process(|_| child = Some(unsafe { nix::unistd::fork() }.unwrap()));
    match child.unwrap() {
        nix::unistd::ForkResult::Parent { child } => Child(child).succeeds(),
        _ => exit(i32::from(!monitor.changed() || !matches!(result, Err(Error::Forked)))),
    }
    assert!(!monitor.changed());
}

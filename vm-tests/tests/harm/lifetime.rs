//! Processes die at awkward moments, and the module can still be unloaded.

use nix::errno::Errno;
use std::{thread, time::Duration};
use vm_tests::{device::*, eventually, memory::*, page_size, process::*, system, userfault::*};

/// Keeps threads inside every call and wait of the module. Sets the word at `ready` once it does.
fn churn(ready: usize, more: impl Fn()) {
    let (memory, dev) = (Mapping::pages(256), Dev::with_flags(0).unwrap());
    dev.register(memory.range(), 0).unwrap();
    let noise = |index| match index {
        0 => {
            memory.populate();
            discard(memory.range());
        }
        1 => drop(dev.read(4)),
        _ => Dev::open().register(memory.range(), 1).unwrap(),
    };
    beside(3, noise, || loop {
        dev.register(memory.page(255), 1).unwrap();
        dev.unregister(1).unwrap();
        store(ready, 1);
        more();
    })
}

#[test]
fn sigkill_mid_call_leaves_nothing_behind() {
    let ready = Mapping::new(Kind::Memfd, page_size());
    for round in 0..25 {
        store(ready.start, 0);
        let child = fork(|| churn(ready.start, || ()));
        eventually("the child is busy", || load(ready.start) == 1);
        thread::sleep(Duration::from_millis(round));
        child.kill();
    }
    drop(system::Module::unloaded());
}

#[test]
fn the_oom_killer_mid_call_leaves_nothing_behind() {
    let (ready, cgroup) =
        (Mapping::new(Kind::Memfd, page_size()), system::Cgroup::new("oom", 12 << 20));
    for _ in 0..3 {
        let hog = || std::mem::forget(Mapping::pages(256));
        fork(|| {
            cgroup.join();
            churn(ready.start, hog);
        })
        .is_killed();
    }
    assert!(cgroup.number("memory.events", "oom_kill ") >= 3);
    drop(system::Module::unloaded());
}

/// One thread holds the file's mutex in a fault that never ends, and another waits behind it.
#[test]
fn sigkill_ends_a_stalled_read() {
    let ready = Mapping::new(Kind::Memfd, page_size());
    let child = fork(|| {
        let (buffer, dev) = (Mapping::new(Kind::Anonymous, page_size()), Dev::open());
        dev.register(buffer.range(), 1).unwrap();
        discard(buffer.range());
        let faults = Userfault::over(buffer.range()).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| dev.read_at(buffer.start, 32));
            faults.wait_for_message().unwrap();
            store(ready.start, 1);
            let _ = dev.unregister(1);
        });
    });
    let stat = format!("/proc/{}/stat", child.0);
    let waiting = || std::fs::read_to_string(&stat).unwrap().contains(") D ");
    eventually("the child waits", || load(ready.start) == 1 && waiting());
    child.kill();
    drop(system::Module::unloaded());
}

#[test]
fn the_opener_exits_or_execs_while_another_holds_the_file() {
    for exec in [false, true] {
        let (shared, (reader, writer)) =
            (Mapping::new(Kind::Memfd, page_size()), nix::unistd::pipe().unwrap());
        in_child(|| {
            let dev = Dev::open();
            dev.register(0..usize::MAX, 1).unwrap();
            let _holder = fork(|| {
                nix::unistd::read(&reader, &mut [0]).unwrap();
                assert_eq!((dev.read(1), dev.info("regions")), (Err(Errno::EBADF), 1));
                assert_eq!(dev.is_readable(), dev.counter() > 0);
                store(shared.start, 1);
            });
            if exec {
                let Err(errno) = nix::unistd::execvp(c"true", &[c"true"]);
                panic!("{errno}");
            }
        });
        assert_eq!(system::rmmod(), Err(Errno::EAGAIN));
        nix::unistd::write(&writer, &[0]).unwrap();
        eventually("the holder is done", || load(shared.start) == 1);
    }
    drop(system::Module::unloaded());
}

#[test]
fn rmmod_waits_for_files_and_mappings_100_times() {
    let (memory, _module) = (Mapping::pages(1), system::Module::unloaded());
    for round in 0..100 {
        system::insmod("").unwrap();
        let dev = Dev::open();
        dev.register(memory.range(), 1).unwrap();
        discard(memory.range());
        let Dev { file, page } = dev;
        let (mut file, mut page) = (Some(file), Some(page));
        if round % 2 == 0 {
            file = None;
        } else {
            page = None;
        }
        assert_eq!(system::rmmod(), Err(Errno::EAGAIN));
        drop((file, page));
        assert_eq!(system::rmmod(), Ok(()));
    }
}

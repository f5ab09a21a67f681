//! A program that closes the cache's descriptor, as `close_range` does, and reuses its number.

use super::*;
use std::{
    fs::File,
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
};
use vm_tests::{memory::*, process::*};

/// Gives the number of the cache's descriptor to `thief`, and checks that the cache goes on without it.
fn steal(thief: &impl AsRawFd) {
    let (memory, rig) = (Mapping::pages(2), Rig::new());
    let number = rig.cache.fd().unwrap().as_raw_fd();
    rig.get(memory.page(0));
    // SAFETY: It breaks the cache's ownership of that descriptor, which is the test.
    assert_eq!(unsafe { libc::dup2(thief.as_raw_fd(), number) }, number);
    assert!(rig.get(memory.page(0)).is_cached());
    for page in [1, 0, 1, 0] {
        assert!(rig.get(memory.page(page)).is_cached());
        replace(memory.page(page));
    }
    assert_ne!(rig.cache.fd().unwrap().as_raw_fd(), number);
    drop(rig);
    assert!(std::fs::read_link(format!("/proc/self/fd/{number}")).is_ok(), "it closed the thief's");
}

#[test]
fn a_socket_keeps_its_bytes_and_dev_null_causes_no_spin() {
    in_child(|| {
        let (mut sender, mut receiver) = UnixStream::pair().unwrap();
        sender.write_all(&[1; 64]).unwrap();
        receiver.set_nonblocking(true).unwrap();
        steal(&receiver);
        assert_eq!(receiver.read(&mut [0; 99]).unwrap(), 64);
        steal(&File::open("/dev/null").unwrap());
    });
}

#[test]
fn another_cache_keeps_its_watches() {
    in_child(|| {
        let (memory, other) = (Mapping::pages(1), Rig::new());
        other.get(memory.range());
        steal(&other.cache.fd().unwrap());
        replace(memory.range());
        other.get(memory.range());
    });
}

#[test]
fn a_reaper_whose_descriptors_have_gone_neither_hangs_nor_writes_to_their_heirs() {
    in_child(|| {
        let first = File::open("/dev/null").unwrap().as_raw_fd();
        let cache = caching(AcceptsAnything).build().unwrap();
        let memory = Mapping::pages(1);
        try_get(&cache, memory.range(), Access::READ).unwrap();
        discard(memory.range());
        vm_tests::eventually("the reaper runs", || cache.stats().entries == 0);
        // SAFETY: It breaks the ownership of those descriptors, which is the test.
        assert_eq!(unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) }, 0);
        let heirs = [(); 4].map(|()| UnixStream::pair().unwrap());
        drop(cache);
        for mut heir in heirs.iter().flat_map(|(one, other)| [one, other]) {
            heir.set_nonblocking(true).unwrap();
            assert_eq!(heir.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        }
    });
}

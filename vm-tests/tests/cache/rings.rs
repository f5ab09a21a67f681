//! The io_uring backend on rings that are not ours, and its messages.

use super::*;
use io_uring::{cqueue, opcode, squeue, types::Fd, IoUring};
use std::{io::Read, os::fd::AsRawFd};
use ummunotify::backend::io_uring::{FixedBuffers, RingSlots};
use vm_tests::{memory::*, page_size, process::*};

#[test]
fn some_slots_of_a_ring_that_its_owner_keeps_borrowing_mutably() {
    let (memory, (reader, writer)) = (Mapping::pages(3), nix::unistd::pipe().unwrap());
    let mut ring = IoUring::new(4).unwrap();
    let owners = libc::iovec { iov_base: memory.page(2).start as *mut _, iov_len: page_size() };
    let empty = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
    // SAFETY: The ring only reads the page.
    unsafe { ring.submitter().register_buffers(&[owners, empty]) }.unwrap();
    let too_many = RingSlots::new(&ring, 1..3).err().unwrap();
    assert!(too_many.to_string().contains("fewer than 3 slots"), "{too_many}");
    let cache = caching(RingSlots::new(&ring, 1..2).unwrap()).build_local().unwrap();

    let mut reader = std::fs::File::from(reader);
    let mut send = |start: usize, len: u32, slot: u16| {
        let value = stamp(start).to_ne_bytes();
        let write = opcode::WriteFixed::new(Fd(writer.as_raw_fd()), start as *const u8, len, slot);
        // SAFETY: The buffer outlives the wait below.
        unsafe { ring.submission().push(&write.build()) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(ring.completion().next().unwrap().result(), len as i32);
        let mut sent = vec![0; len as usize];
        reader.read_exact(&mut sent).unwrap();
        assert_eq!(sent, value[..len as usize]);
    };
    for (page, len) in [(0, 8), (1, 8), (0, 0)] {
        let start = memory.page(page).start;
        // SAFETY: The ring only reads the page.
        let handle =
            unsafe { cache.get_at(start as *const u8, len as usize, Access::READ) }.unwrap();
        send(start, len, handle.index());
    }
    drop(cache);
    send(memory.page(2).start, 8, 0);
}

#[test]
fn a_ring_with_large_entries_and_no_table() {
    let ring = IoUring::<squeue::Entry128, cqueue::Entry32>::builder().build(4).unwrap();
    let (memory, cache) = (Mapping::pages(1), caching(RingSlots::new(&ring, 5..9).unwrap()));
    assert_eq!(try_get(&cache.build().unwrap(), memory.range(), Access::READ).unwrap().index(), 5);
}

#[test]
fn a_single_issuer_releases_what_other_threads_dropped() {
    in_child(|| {
        become_nobody();
        let ring: IoUring = IoUring::builder().setup_single_issuer().build(4).unwrap();
        let cache = caching(RingSlots::new(&ring, 0..4).unwrap()).reaper(true).build().unwrap();
        let (memory, baseline) = (Mapping::pages(3), pinned_bytes());
        let get = |page| try_get(&cache, memory.page(page), Access::READ).unwrap();
        let held = [0, 1, 2].map(get).into_iter().next();
        discard(memory.span(0..2));
        vm_tests::eventually("the reaper drains", || cache.stats().entries == 1);
        std::thread::spawn(|| drop(held)).join().unwrap();
        assert_eq!([cache.stats().pinned_bytes, pinned_bytes() - baseline], [3 * page_size(); 2]);
        vm_tests::eventually("our hit releases both", || {
            get(2);
            [cache.stats().pinned_bytes, pinned_bytes() - baseline] == [page_size(); 2]
        });
    });
}

#[test]
fn read_only_memory_and_a_full_table_are_named_as_the_cause() {
    let (memory, rig) = (Mapping::pages(3), Rig::with(1, |b| b));
    let failure = |page| try_get(&rig.cache, memory.page(page), Access::READ).unwrap_err();
    protect(memory.page(0), libc::PROT_READ).unwrap();
    let error = failure(0);
    assert!(
        error.errno() == libc::EFAULT && error.to_string().contains("make it writable"),
        "{error}"
    );
    let _held = rig.get(memory.page(1));
    let text = failure(2).to_string();
    assert!(text.contains("more slots") && !text.contains("memlock"), "{text}");
}

#[test]
fn a_mapped_file_is_pinned_or_the_error_says_why_not() {
    let (memory, rig) = (Mapping::reserve(page_size(), page_size()), Rig::new());
    let (file, flags) =
        (std::fs::File::open("/proc/self/exe").unwrap(), libc::MAP_PRIVATE | libc::MAP_FIXED);
    map(memory.range(), READ_WRITE, flags, Some(&file)).unwrap();
    let error = try_get(&rig.cache, memory.range(), Access::READ).err();
    let said =
        error.map(|error| (error.errno(), error.to_string().contains("cannot pin a mapped file")));
    assert_eq!(said, (!vm_tests::is_offered("file-pins")).then_some((libc::EOPNOTSUPP, true)));
}

#[test]
fn a_full_table_evicts_and_retries() {
    let (memory, rig) = (Mapping::pages(9), Rig::with(2, |b| b));
    (0..9).for_each(|page| drop(rig.get(memory.page(page))));
    assert_eq!(rig.cache.stats().evictions, 7);
    for slots in [0, 16_385] {
        assert!(FixedBuffers::new(IoUring::new(2).unwrap().into(), slots).is_err());
    }
    Rig::with(16_384, |b| b).get(memory.range());
}

#[test]
fn the_example_of_a_stale_fixed_buffer_runs() {
    assert_eq!(sh("stale").matches("STALE").count(), 1);
}

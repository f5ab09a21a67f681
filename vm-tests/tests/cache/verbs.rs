//! The verbs backend, on Soft-RoCE.

#[path = "../../../userspace/ummunotify/examples/transport/link.rs"]
mod link;

use super::*;
use ummunotify::backend::{
    raw_verbs::{RawVerbs, RELAXED_ORDERING},
    verbs::Verbs,
};
use vm_tests::{memory::*, page_size, process::*};

/// A queue pair that is connected to itself.
struct Loop {
    cache: Cache<Verbs>,
    link: link::Link,
    inbox: Mapping,
}

impl Loop {
    fn new() -> Self {
        let mut link = link::Link::open().unwrap();
        link.connect(link.endpoint).unwrap();
        let cache = caching(Verbs::new(link.domain.clone()));
        Self { cache: cache.build().unwrap(), link, inbox: Mapping::pages(1) }
    }

    /// RDMA-writes the word at `from` to `to`.
    fn copy(&mut self, from: usize, to: usize) {
        let source = try_get(&self.cache, from..from + 8, Access::READ).unwrap();
        let target = try_get(&self.cache, to..to + 8, Access::REMOTE_WRITE).unwrap();
        self.link.write(from..from + 8, source.lkey(), to, target.rkey()).unwrap();
    }

    /// The word at `address`, as the device sees it.
    fn load(&mut self, address: usize) -> u64 {
        self.copy(address, self.inbox.start);
        load(self.inbox.start)
    }
}

#[test]
fn read_only_memory_can_be_sent_and_stays_fresh() {
    let (memory, mut rdma) = (Mapping::new(Kind::PrivateFile, page_size()), Loop::new());
    protect(memory.range(), libc::PROT_READ).unwrap();
    assert_eq!(rdma.load(memory.start), 0);
    let before = frame(memory.start);
    let is_cached = try_get(&rdma.cache, memory.range(), Access::READ).unwrap().is_cached();
    if vm_tests::is_offered("read-only-pins") {
        assert!(is_cached && frame(memory.start) == before);
    } else {
        assert!(is_cached || frame(memory.start) != before, "uncached, though no pin copied it");
        // Such a kernel copies the page for a new pin if anything else refers to it. Its own lists do
        // so for a while, which decides whether that get was cached. Another pin always does.
        // SAFETY: Nothing is sent through them.
        let pin = || unsafe { rdma.cache.get_uncached(memory.range(), Access::READ) }.unwrap();
        let _first = pin();
        let pinned = frame(memory.start);
        let _second = pin();
        assert_ne!(frame(memory.start), pinned);
    }
    protect(memory.range(), READ_WRITE).unwrap();
    assert_eq!(stamp(memory.start), rdma.load(memory.start));
}

#[test]
fn a_refused_pin_does_not_blame_io_uring() {
    let (memory, rdma) = (Mapping::new(Kind::PrivateFile, page_size()), Loop::new());
    protect(memory.range(), libc::PROT_READ).unwrap();
    let error = try_get(&rdma.cache, memory.range(), Access::WRITE).unwrap_err().to_string();
    assert!(!error.contains("io_uring"), "{error}");
}

#[test]
fn a_stronger_get_never_reuses_a_weaker_entry() {
    let (memory, mut rdma) = (Mapping::pages(2), Loop::new());
    let weak = try_get(&rdma.cache, memory.range(), Access::READ).unwrap();
    let value = stamp(memory.page(1).start);
    rdma.copy(memory.page(1).start, memory.start);
    assert_eq!(load(memory.start), value);
    let strong = try_get(&rdma.cache, memory.range(), Access::READ | Access::WRITE).unwrap();
    assert_ne!(strong.lkey(), weak.lkey());
    assert_eq!(try_get(&rdma.cache, memory.page(1), Access::READ).unwrap().lkey(), strong.lkey());
}

#[test]
fn a_peer_cannot_write_with_a_key_that_has_been_put() {
    let (memory, mut rdma) = (Mapping::pages(2), Loop::new());
    let (from, to) = (memory.start, memory.page(1).start);
    let source = try_get(&rdma.cache, memory.page(0), Access::READ).unwrap();
    let key = try_get(&rdma.cache, memory.page(1), Access::REMOTE_WRITE).unwrap().rkey();
    let (_, value) = (stamp(from), stamp(to));
    assert!(rdma.link.write(from..from + 8, source.lkey(), to, key).is_err());
    assert_eq!(load(to), value);
}

#[test]
fn both_sides_of_a_fork_see_the_right_bytes_on_verbs() {
    let (memory, mut rdma, go) = (Mapping::pages(1), Loop::new(), nix::unistd::pipe().unwrap());
    let value = stamp(memory.start);
    assert_eq!(rdma.load(memory.start), value);
    let child = fork(|| {
        nix::unistd::read(&go.0, &mut [0]).unwrap();
        assert_eq!(load(memory.start), value);
    });
    assert_eq!(stamp(memory.start), rdma.load(memory.start));
    nix::unistd::write(&go.1, &[0]).unwrap();
    child.succeeds();
}

#[test]
fn a_fork_is_right_with_rdmav_fork_safe_too() {
    assert!(sh("RDMAV_FORK_SAFE=1 vm-tests see_the_right_bytes_on_verbs").contains("1 passed"));
}

#[test]
fn a_raw_domain_gives_keys_that_move_bytes_and_takes_extra_flags() {
    let (memory, mut rdma) = (Mapping::pages(2), Loop::new());
    // SAFETY: The link outlives the caches.
    let raw = || unsafe { RawVerbs::new(rdma.link.domain.pd().as_ptr()) }.unwrap();
    let [cache, unknown, remote] = [RELAXED_ORDERING, 1 << 15, 2 | 1]
        .map(|flags| caching(raw().with_flags(flags)).build().unwrap());
    assert!(try_get(&unknown, memory.range(), Access::READ).is_err());
    let error = try_get(&remote, memory.range(), Access::READ).unwrap_err();
    assert!(error.to_string().contains("in each get"), "{error}");
    for _ in 0..2 {
        replace(memory.range());
        let (value, to) = (stamp(memory.start), memory.page(1).start);
        let source = try_get(&cache, memory.page(0), Access::READ).unwrap();
        let target = try_get(&cache, memory.page(1), Access::REMOTE_WRITE).unwrap();
        rdma.link.write(memory.start..memory.start + 8, source.lkey(), to, target.rkey()).unwrap();
        assert_eq!(load(to), value);
    }
}

#[test]
fn the_examples_run() {
    assert_eq!(sh("readme"), "registration 7 is stale\n");
    assert_eq!(sh("attach"), "200 of 200 messages were right, through 3 attachments\n");
    assert!(sh("transport").contains("ummunotify"));
}

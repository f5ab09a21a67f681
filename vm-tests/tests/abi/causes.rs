//! What caused an event, the signal for it, and the ids of pages.

use nix::{
    errno::Errno::{EFAULT, EINVAL, ENOTTY},
    sys::signal::{SigSet, Signal::SIGURG},
};
use vm_tests::{device::*, memory::*, page_size, pin::Pin, process::*};

/// The cause and the thread of the event that `action` gives a shared buffer.
fn blame(flag: u32, action: impl FnOnce(&Mapping)) -> (u32, u32) {
    let (memory, dev) = (Mapping::shared(4), Dev::with_features());
    dev.request(request(memory.range(), 1, flag)).unwrap();
    action(&memory);
    let flags = dev.drain()[0].flags;
    ((flags >> EVENT_CAUSE_SHIFT) & EVENT_CAUSE_MASK, flags >> EVENT_THREAD_SHIFT)
}

fn move_onto(from: usize, to: usize) {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: Both pages belong to the test, which holds no reference into them.
    let moved = unsafe { libc::mremap(from as _, page_size(), page_size(), flags, to) };
    assert_eq!(moved as usize, to);
}

#[test]
fn an_event_names_the_kind_of_call() {
    let cause = |action: &dyn Fn(&Mapping)| blame(REGISTER_FLAG_CAUSE, action).0;
    let other = Mapping::pages(2);
    assert_eq!(cause(&|it| unmap(it.page(1))), CAUSE_RELEASE);
    assert_eq!(cause(&|it| move_onto(it.start, other.start)), CAUSE_RELEASE);
    assert_eq!(cause(&|it| move_onto(other.start, it.start)), CAUSE_MOVED_OVER);
    assert_eq!(cause(&|it| replace(it.page(1))), CAUSE_MAPPED_OVER);
    assert_eq!(cause(&|it| discard(it.page(1))), CAUSE_DISCARD);
    assert_eq!(cause(&|it| it.punch().unwrap()), CAUSE_FILE);
    assert_eq!(blame(0, |it| it.punch().unwrap()), (0, 0));
}

#[test]
fn a_copy_on_write_is_a_fault() {
    let (memory, dev) = (Mapping::new(Kind::Anonymous, page_size()), Dev::with_features());
    load(memory.start);
    dev.request(request(memory.range(), 1, REGISTER_FLAG_CAUSE)).unwrap();
    store(memory.start, 1);
    assert_eq!(dev.drain()[0].flags >> EVENT_CAUSE_SHIFT, CAUSE_FAULT);
}

#[test]
fn only_the_owners_thread_is_signalled_and_only_on_request() {
    in_child(|| {
        let (signals, me) = (count_signals(SIGURG), std::process::id());
        let punch = |memory: &Mapping| memory.punch().unwrap();
        assert_eq!((blame(REGISTER_FLAG_CAUSE, punch), signals()), ((CAUSE_FILE, 0), 0));
        let from_a_child =
            |memory: &Mapping| in_child(|| assert_eq!((punch(memory), signals()).1, 0));
        assert_eq!(blame(REGISTER_FLAG_SIGNAL, from_a_child).0, CAUSE_OTHER_PROCESS);

        let before = signals();
        assert_eq!((blame(REGISTER_FLAG_SIGNAL, punch), signals()), ((CAUSE_FILE, me), before + 1));
        SigSet::from(SIGURG).thread_block().unwrap();
        assert_eq!(blame(REGISTER_FLAG_SIGNAL, punch), (CAUSE_FILE, 0));
    });
}

fn identify(dev: &Dev, start: usize, pages: u64, ids: usize) -> nix::Result<()> {
    let request = IdentifyIoctl { start: start as u64, pages, ids: ids as u64 };
    dev.ioctl(IDENTIFY_PAGES, &raw const request as usize)
}

fn ids(start: usize) -> [u32; 3] {
    let mut ids = [0; 3];
    identify(&Dev::with_features(), start, 3, ids.as_mut_ptr() as usize).unwrap();
    ids
}

#[test]
fn an_id_changes_with_its_page_and_means_nothing_in_another_process() {
    let memory = Mapping::shared(3);
    let (_pin, before) = (Pin::new(memory.range()), ids(memory.start));
    in_child(|| {
        assert!(ids(memory.start).iter().zip(before).all(|(&id, old)| id != old && id != 0))
    });
    discard(memory.page(0));
    replace(memory.page(1));
    replace(memory.page(2));
    stamp(memory.page(1).start);
    let after = ids(memory.start);
    assert!(after[0] == before[0] && ![0, before[1]].contains(&after[1]) && after[2] == 0);
}

#[test]
fn a_bad_request_for_ids_is_refused() {
    let (memory, dev) = (Mapping::pages(1), Dev::with_features());
    assert_eq!(identify(&Dev::open(), memory.start, 1, memory.start), Err(ENOTTY));
    assert_eq!(identify(&dev, memory.start + 1, 1, memory.start), Err(EINVAL));
    assert_eq!(identify(&dev, memory.start, 513, memory.start), Err(EINVAL));
    assert_eq!(identify(&dev, memory.start, 1, BAD_POINTER), Err(EFAULT));
    assert_eq!(ids(0usize.wrapping_sub(page_size())), [0; 3]);
}

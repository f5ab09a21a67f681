//! What caused an event, and the signal for it.

use nix::sys::signal::{SigSet, Signal::SIGURG};
use std::ops::Range;
use vm_tests::{device::*, huge_size, memory::*, page_size, process::*, userfault::Userfault};

/// The cause and the thread of the event that `action` gives a shared buffer.
fn reported(flag: u32, action: impl FnOnce(&Mapping)) -> (u32, u32) {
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
    let cause = |action: &dyn Fn(&Mapping)| reported(REGISTER_FLAG_CAUSE, action).0;
    let other = Mapping::pages(2);
    assert_eq!(cause(&|it| unmap(it.page(1))), CAUSE_RELEASE);
    assert_eq!(cause(&|it| move_onto(it.start, other.start)), CAUSE_RELEASE);
    assert_eq!(cause(&|it| move_onto(other.start, it.start)), CAUSE_MOVED_OVER);
    assert_eq!(cause(&|it| replace(it.page(1))), CAUSE_MAPPED_OVER);
    assert_eq!(cause(&|it| discard(it.page(1))), CAUSE_DISCARD);
    assert_eq!(cause(&|it| it.punch().unwrap()), CAUSE_FILE);
    assert_eq!(reported(0, |it| it.punch().unwrap()), (0, 0));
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
        assert_eq!((reported(REGISTER_FLAG_CAUSE, punch), signals()), ((CAUSE_FILE, 0), 0));
        let from_a_child =
            |memory: &Mapping| in_child(|| assert_eq!((punch(memory), signals()).1, 0));
        assert_eq!(reported(REGISTER_FLAG_SIGNAL, from_a_child).0, CAUSE_OTHER_PROCESS);

        let before = signals();
        assert_eq!(
            (reported(REGISTER_FLAG_SIGNAL, punch), signals()),
            ((CAUSE_FILE, me), before + 1)
        );
        SigSet::from(SIGURG).thread_block().unwrap();
        assert_eq!(reported(REGISTER_FLAG_SIGNAL, punch), (CAUSE_FILE, 0));
    });
}

#[test]
fn a_call_that_only_splits_a_mapping_nearby_is_no_cause() {
    fn lock(page: Range<usize>) {
        // SAFETY: Locking changes no byte.
        assert_eq!(unsafe { libc::mlock(page.start as _, page.len()) }, 0);
    }
    type Call = fn(Range<usize>);
    let calls: [(&str, Call); 7] = [
        ("mmap", replace),
        ("MADV_DONTNEED", discard),
        ("MADV_DONTFORK", |page| advise(page, libc::MADV_DONTFORK).unwrap()),
        ("MADV_DONTDUMP", |page| advise(page, libc::MADV_DONTDUMP).unwrap()),
        ("mprotect", |page| protect(page, libc::PROT_READ).unwrap()),
        ("mlock", lock),
        ("userfaultfd", |page| drop(Userfault::over(page).unwrap())),
    ];
    in_child(|| {
        let signals = count_signals(SIGURG);
        for (name, call) in calls {
            let (memory, dev) = (Mapping::new(Kind::Thp, huge_size()), Dev::with_features());
            stamp(memory.start);
            dev.request(request(memory.page(0), 1, REGISTER_FLAG_SIGNAL)).unwrap();
            call(memory.page(100));
            let causes = Vec::from_iter(dev.drain().iter().map(|it| it.flags >> EVENT_CAUSE_SHIFT));
            assert_eq!((causes, signals()), (vec![0], 0), "{name}");
        }
    });
}

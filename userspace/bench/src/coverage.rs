//! Each way of replacing memory against each monitor: does the next lookup register anew?

use crate::{
    peers::{ours, soft_roce, Fabric, Peer, Ucx},
    workload::{apart, table},
};
use std::{ffi::c_void, ops::Range, time::Duration};
use vm_tests::{memory::*, page_size, pin::Pin, process::in_child};

const SIZE: usize = 64 << 10;

/// Looks a range up, lets the action replace it, and says whether the cache noticed.
type Probe<'a> = &'a dyn Fn(Range<usize>, &dyn Fn()) -> bool;
type Way = (&'static str, fn(Probe<'_>) -> bool);

/// Maps new pages into a hole, with a raw system call so that only the unmap can be noticed.
fn refill(range: Range<usize>) {
    let flags = ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: It replaces nothing.
    let address = unsafe {
        libc::syscall(libc::SYS_mmap, range.start, range.len(), READ_WRITE, flags, -1, 0)
    };
    assert_eq!(address as usize, range.start);
}

fn on(kind: Kind, probe: Probe<'_>, action: impl Fn(&Mapping)) -> bool {
    let memory = Mapping::new(kind, SIZE);
    memory.populate();
    probe(memory.range(), &|| action(&memory))
}

fn freed(probe: Probe<'_>) -> bool {
    // SAFETY: It has no preconditions.
    let buffer = unsafe { libc::malloc(64 << 20) };
    let start = buffer.addr().next_multiple_of(page_size());
    probe(start..start + SIZE, &|| {
        // SAFETY: The probe acts once, and the buffer is ours.
        unsafe { libc::free(buffer) };
        refill(start..start + SIZE);
    })
}

const WAYS: [Way; 14] = [
    ("`free`", freed),
    ("`munmap`", |probe| {
        on(Kind::Anonymous, probe, |memory| {
            // SAFETY: The mapping is the probe's own.
            unsafe { libc::munmap(memory.start as *mut c_void, SIZE) };
            refill(memory.range());
        })
    }),
    ("`munmap`, raw system call", |probe| {
        on(Kind::Anonymous, probe, |memory| {
            unmap(memory.range());
            refill(memory.range());
        })
    }),
    ("`mmap` with `MAP_FIXED`", |probe| {
        on(Kind::Anonymous, probe, |memory| replace(memory.range()))
    }),
    ("`mremap` onto it", |probe| {
        let source = Mapping::pages(SIZE / page_size());
        on(Kind::Anonymous, probe, |memory| remap(source.range(), memory.range(), 0).unwrap())
    }),
    ("`MADV_DONTNEED`", |probe| on(Kind::Anonymous, probe, |memory| discard(memory.range()))),
    ("`MADV_DONTNEED`, raw system call", |probe| {
        on(Kind::Anonymous, probe, |memory| {
            // SAFETY: The mapping is the probe's own.
            unsafe { libc::syscall(libc::SYS_madvise, memory.start, SIZE, libc::MADV_DONTNEED) };
        })
    }),
    ("`MADV_REMOVE`", |probe| {
        on(Kind::Memfd, probe, |memory| advise(memory.range(), libc::MADV_REMOVE).unwrap())
    }),
    ("`MADV_GUARD_INSTALL`", |probe| {
        on(Kind::Anonymous, probe, |memory| guard_and_release(memory.range()).unwrap())
    }),
    ("`shmdt`", |probe| {
        on(Kind::SystemV, probe, |memory| {
            detach_segment(memory.start).unwrap();
            refill(memory.range());
        })
    }),
    ("`shmat` with `SHM_REMAP`", |probe| {
        on(Kind::Anonymous, probe, |memory| attach_segment(memory.range()).unwrap())
    }),
    ("hole punch", |probe| on(Kind::Memfd, probe, |memory| memory.punch().unwrap())),
    ("hole punch by another process", |probe| {
        on(Kind::Memfd, probe, |memory| in_child(|| memory.punch().unwrap()))
    }),
    ("truncation by another process", |probe| {
        on(Kind::Memfd, probe, |memory| in_child(|| memory.truncate_and_regrow().unwrap()))
    }),
];

/// 1 where the peer noticed, 0 where it did not, and -1 where it never cached.
fn observe<P: Peer>(new: impl Fn() -> P) -> [f64; WAYS.len()] {
    apart(|| {
        let peer = new();
        let cached = std::cell::Cell::new(true);
        let probe = |range: Range<usize>, action: &dyn Fn()| {
            let (pin, before) = (Pin::new(range.clone()), peer.identity(range.clone()));
            cached.set(peer.identity(range.clone()) == before);
            action();
            // Time for a monitor's thread to run.
            std::thread::sleep(Duration::from_millis(50));
            assert!(!pin.is_fresh(), "the action really replaced the page");
            peer.identity(range) != before
        };
        WAYS.map(|(_, way)| match (way(&probe), cached.get()) {
            (_, false) => -1.0,
            (noticed, true) => f64::from(u8::from(noticed)),
        })
    })
}

pub fn run() {
    let columns = [
        observe(|| ours(soft_roce(), 100).build().unwrap()),
        observe(|| Ucx::new(soft_roce(), 100)),
        observe(|| Fabric::new("memhooks", 100)),
        observe(|| Fabric::new("userfaultfd", 100)),
    ];
    let names = ["way", "ummunotify", "UCX", "libfabric, memhooks", "libfabric, userfaultfd"];
    table("Ways of replacing memory", &names);
    for (row, (name, _)) in WAYS.iter().enumerate() {
        let verdict = |column: [f64; WAYS.len()]| {
            ["not cached", "**missed**", "caught"][(column[row] + 1.0) as usize]
        };
        println!("| {name} | {} |", columns.map(verdict).join(" | "));
    }
}

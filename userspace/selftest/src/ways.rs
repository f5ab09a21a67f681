//! Every way that a process has to replace a page, over every kind of memory that it applies to.

use crate::{
    calls::*,
    child::isolated,
    has_dropped,
    memory::{Kind, Kind::*, Mapping},
    pin::{Oracle, Pin},
    userfault::move_with_userfaultfd,
    Observation, Obstacle, Trial,
};
use nix::errno::Errno;
use std::{fs, os::unix::fs::FileExt};
use ummunotify::{Monitor, WatchOptions};

/// The number of the page that is pinned.
pub const PINNED: usize = 5;

/// Something that is done to a mapping, one of whose pages is pinned.
pub struct Way {
    /// What reports call it.
    pub name: &'static str,
    /// Whether it is meant to replace pages. The others should leave a pinned page where it is.
    pub replaces: bool,
    /// The memory that it applies to.
    pub kinds: &'static [Kind],
    /// It must leave the pinned address mapped, and writable.
    pub action: fn(&Mapping) -> Result<(), Obstacle>,
}

impl Way {
    /// Runs one trial, in a process of its own.
    pub fn try_on(&self, kind: Kind, oracles: &[Oracle]) -> Trial {
        isolated(|| self.observe(kind, oracles))
    }

    fn observe(&self, kind: Kind, oracles: &[Oracle]) -> Trial {
        let (memory, monitor) = (Mapping::new(kind, huge_size())?, Monitor::open()?);
        let page = memory.page(PINNED);
        stamp(page.start);
        monitor.register(page.clone(), 1)?;
        let certain = Monitor::open()?;
        certain.register_with(page.clone(), 1, WatchOptions::new().certain())?;
        let pin = Pin::new(oracles, page)?;
        monitor.process(drop).and(certain.process(drop))?;
        (self.action)(&memory)?;
        let (in_time, dropped_in_time) = (monitor.changed(), has_dropped(&certain)?);
        let went_stale = !pin.is_fresh()?;
        // After the others, it is that last store which may copy the page, and which must be told.
        let (is_told, is_dropped) = match self.replaces {
            true => (in_time, dropped_in_time),
            false => (monitor.changed(), dropped_in_time || has_dropped(&certain)?),
        };
        let reported = is_told && (is_dropped || !went_stale);
        Ok(Observation { oracle: pin.oracle(), went_stale, reported })
    }
}

type Action = fn(&Mapping) -> Result<(), Obstacle>;

const fn replaces(name: &'static str, kinds: &'static [Kind], action: Action) -> Way {
    Way { name, replaces: true, kinds, action }
}

/// A way that should leave a pinned page where it is.
pub const fn keeps(name: &'static str, kinds: &'static [Kind], action: Action) -> Way {
    Way { name, replaces: false, kinds, action }
}

/// Takes a refusal with one of these errors as the kernel's respect for the pin.
pub fn unless_pinned(
    result: Result<(), impl Into<std::io::Error>>,
    refusals: &[Errno],
) -> Result<(), Obstacle> {
    result.map_err(Into::into).or_else(|error| {
        let is_refusal = refusals.iter().any(|&errno| error.raw_os_error() == Some(errno as i32));
        is_refusal.then_some(()).ok_or(error.into())
    })
}

const ALL: &[Kind] = &Kind::ALL;
const SMALL: &[Kind] = &[Anonymous, Thp, Memfd, Tmpfs, PrivateFile, SystemV];

/// The ways that need no privileges.
pub const WAYS: &[Way] = &[
    replaces("munmap", ALL, |memory| Ok(unmap(memory.range()).and(replace(memory.range()))?)),
    replaces("map-fixed", ALL, |memory| Ok(replace(memory.range())?)),
    replaces("mremap-away", ALL, |memory| {
        let target = Mapping::reserve(memory.len, memory.len)?;
        remap(memory.range(), target.range(), 0)?;
        Ok(replace(memory.range())?)
    }),
    replaces("mremap-onto", ALL, |memory| {
        let source = Mapping::new(Anonymous, memory.len)?;
        Ok(remap(source.range(), memory.range(), 0)?)
    }),
    replaces("mremap-dontunmap", &[Anonymous, Thp, Memfd], |memory| {
        let target = Mapping::reserve(memory.len, memory.len)?;
        Ok(remap(memory.range(), target.range(), libc::MREMAP_DONTUNMAP)?)
    }),
    replaces("remap-file-pages", &[Memfd, Tmpfs, SystemV], |memory| {
        Ok(rearrange(memory.page(PINNED), PINNED + 2)?)
    }),
    replaces("shmat-remap", ALL, |memory| Ok(attach_segment(memory.range())?)),
    replaces("shmdt", &[SystemV], |memory| {
        Ok(detach_segment(memory.start).and(attach_segment(memory.range()))?)
    }),
    replaces("madv-dontneed", ALL, |memory| Ok(advise(memory.range(), libc::MADV_DONTNEED)?)),
    replaces("madv-remove", &[HugetlbFile, Memfd, Tmpfs, SystemV], |memory| {
        Ok(advise(memory.range(), libc::MADV_REMOVE)?)
    }),
    replaces("guard-markers", &[Anonymous, Thp, Memfd, PrivateFile], |memory| {
        Ok(guard_and_release(memory.page(PINNED))?)
    }),
    replaces("punch-by-another-process", &[HugetlbFile, Memfd, Tmpfs], |memory| {
        isolated(|| Ok(memory.punch()?))
    }),
    replaces("truncate-by-another-process", &[HugetlbFile, Memfd, Tmpfs, PrivateFile], |memory| {
        isolated(|| Ok(memory.truncate_and_regrow()?))
    }),
    replaces("remove-by-another-process", &[SystemV], |memory| {
        isolated(|| Ok(advise(memory.page(PINNED), libc::MADV_REMOVE)?))
    }),
    keeps("madv-free", &[Anonymous, Thp], |memory| {
        advise(memory.range(), libc::MADV_FREE)?;
        Ok(advise(memory.range(), libc::MADV_PAGEOUT)?)
    }),
    keeps("reclaim", SMALL, |memory| Ok(advise(memory.range(), libc::MADV_PAGEOUT)?)),
    keeps("huge-page-split", &[Thp], |memory| {
        Ok(advise(memory.page(PINNED + 4), libc::MADV_DONTNEED)?)
    }),
    keeps("collapse", &[Anonymous, Memfd], |memory| {
        const MADV_COLLAPSE: i32 = 25;
        memory.populate();
        advise(memory.range(), libc::MADV_HUGEPAGE)?;
        // A kernel that knows the advice takes an empty range.
        advise(memory.span(0..0), MADV_COLLAPSE)?;
        let refusals = [Errno::EAGAIN, Errno::EBUSY, Errno::EINVAL];
        unless_pinned(advise(memory.range(), MADV_COLLAPSE), &refusals)
    }),
    keeps("migration", ALL, |memory| match migrate(memory.page(PINNED).start) {
        Err(Errno::ENODEV) => Err(Obstacle::NotOffered("there is only one NUMA node".into())),
        other => Ok(other?),
    }),
    keeps("mprotect", ALL, |memory| {
        Ok(protect(memory.range(), libc::PROT_NONE).and(protect(memory.range(), READ_WRITE))?)
    }),
    keeps("fork", ALL, store_beside_a_child),
    keeps("soft-dirty", ALL, |_| Ok(fs::write("/proc/self/clear_refs", "4")?)),
    keeps("debugger-write", ALL, |memory| {
        let process = fs::File::options().write(true).open("/proc/self/mem")?;
        Ok(process.write_all_at(&[1], memory.page(PINNED).start as u64)?)
    }),
    // Not on a huge page: Linux 7.2 tries for ever to split a pinned one, with or without us.
    keeps("uffdio-move", &[Anonymous], move_the_page),
];

/// The action of the way `uffdio-move`.
pub fn move_the_page(memory: &Mapping) -> Result<(), Obstacle> {
    unless_pinned(move_with_userfaultfd(memory.page(PINNED).start), &[Errno::EBUSY])
}

/// Stores to the page while a child shares it.
fn store_beside_a_child(memory: &Mapping) -> Result<(), Obstacle> {
    let (forked, stored) = (nix::unistd::pipe()?, nix::unistd::pipe()?);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _ = nix::unistd::read(&forked.0, &mut [0]);
            stamp(memory.page(PINNED).start);
            nix::unistd::write(&stored.1, &[0])
        });
        let result = isolated(|| {
            nix::unistd::write(&forked.1, &[0])?;
            Ok(nix::unistd::read(&stored.0, &mut [0]).map(drop)?)
        });
        // The thread must end even if there was no child.
        nix::unistd::write(&forked.1, &[0])?;
        result
    })
}

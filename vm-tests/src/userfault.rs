//! Just enough of userfaultfd.

use crate::{
    memory::{Kind, Mapping},
    PAGE,
};
use nix::{errno::Errno, Result};
use std::{
    fs::File,
    ops::Range,
    os::fd::{AsRawFd, FromRawFd},
};

const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_MOVE: u64 = 0xc028_aa05;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const MODE_MISSING: u64 = 1;
const MODE_WRITE_PROTECT: u64 = 2;

/// `UFFDIO_MOVE`s the page at `from` into a mapping that it then drops.
pub fn move_with_userfaultfd(from: usize) -> Result<()> {
    let target = Mapping::new(Kind::Anonymous, PAGE);
    let faults = Userfault::over(target.range());
    faults.ioctl(UFFDIO_MOVE, &mut [target.start as u64, from as u64, PAGE as u64, 0, 0])
}

/// Holds up every fault on a range, until it is dropped.
pub struct Userfault(File);

impl Userfault {
    pub fn over(range: Range<usize>) -> Self {
        let this = Self::open(0);
        this.register(range, MODE_MISSING);
        this
    }

    /// One that reports unmaps instead, as a cache's monitor uses it.
    pub fn for_unmaps() -> Self {
        Self::open(FEATURE_EVENT_UNMAP)
    }

    pub fn watch_for_unmap(&self, range: Range<usize>) {
        self.register(range, MODE_WRITE_PROTECT);
    }

    fn open(features: u64) -> Self {
        // SAFETY: The call takes only flags.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, 0) }).unwrap();
        // SAFETY: The descriptor is new, and ours.
        let this = Self(unsafe { File::from_raw_fd(fd as i32) });
        this.ioctl(UFFDIO_API, &mut [0xaa, features, 0]).unwrap();
        this
    }

    fn register(&self, range: Range<usize>, mode: u64) {
        self.ioctl(UFFDIO_REGISTER, &mut [range.start as u64, range.len() as u64, mode, 0])
            .unwrap();
    }

    pub fn wait_for_message(&self) {
        std::io::Read::read_exact(&mut &self.0, &mut [0; 32]).unwrap();
    }

    fn ioctl(&self, command: u64, words: &mut [u64]) -> Result<()> {
        // SAFETY: Each caller passes as many words as its command takes.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), command, words.as_mut_ptr()) })
            .map(drop)
    }
}

//! Just enough of userfaultfd.

use crate::{
    calls::page_size,
    memory::{Kind, Mapping},
};
use nix::errno::Errno;
use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    os::fd::{AsRawFd, FromRawFd},
};

const UFFDIO_API: u32 = 0xc018_aa3f;
const UFFDIO_REGISTER: u32 = 0xc020_aa00;
const UFFDIO_MOVE: u32 = 0xc028_aa05;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const FEATURE_MOVE: u64 = 1 << 16;
const USER_MODE_ONLY: i32 = 1;
const MODE_MISSING: u64 = 1;
const MODE_WRITE_PROTECT: u64 = 2;

/// `UFFDIO_MOVE`s the page at `from` into a mapping that it then drops.
pub fn move_with_userfaultfd(from: usize) -> io::Result<()> {
    let target = Mapping::new(Kind::Anonymous, page_size())?;
    // Without privileges, only this kind is allowed.
    let faults = Userfault::open(USER_MODE_ONLY, FEATURE_MOVE)?;
    faults.register(target.range(), MODE_MISSING)?;
    faults.ioctl(UFFDIO_MOVE, &mut [target.start as u64, from as u64, target.len as u64, 0, 0])
}

/// Holds up every fault on a range, until it is dropped.
pub struct Userfault(File);

impl Userfault {
    /// Holds up the kernel's faults too, which needs privileges.
    pub fn over(range: Range<usize>) -> io::Result<Self> {
        let this = Self::open(0, 0)?;
        this.register(range, MODE_MISSING).map(|()| this)
    }

    /// One that reports unmaps instead, as a cache's monitor uses it.
    pub fn for_unmaps() -> io::Result<Self> {
        Self::open(0, FEATURE_EVENT_UNMAP)
    }

    /// Adds a range to one from [`Self::for_unmaps`].
    pub fn watch_for_unmap(&self, range: Range<usize>) -> io::Result<()> {
        self.register(range, MODE_WRITE_PROTECT)
    }

    /// Sleeps until there is a fault or an unmap.
    pub fn wait_for_message(&self) -> io::Result<()> {
        (&self.0).read_exact(&mut [0; 32])
    }

    fn open(flags: i32, features: u64) -> io::Result<Self> {
        // SAFETY: The call takes only flags.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })?;
        // SAFETY: The descriptor is new, and ours.
        let this = Self(unsafe { File::from_raw_fd(fd as i32) });
        this.ioctl(UFFDIO_API, &mut [0xaa, features, 0]).map(|()| this)
    }

    fn register(&self, range: Range<usize>, mode: u64) -> io::Result<()> {
        self.ioctl(UFFDIO_REGISTER, &mut [range.start as u64, range.len() as u64, mode, 0])
    }

    fn ioctl(&self, command: u32, words: &mut [u64]) -> io::Result<()> {
        // SAFETY: Each caller passes as many words as its command takes.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), command as _, words.as_mut_ptr()) };
        Ok(Errno::result(status).map(drop)?)
    }
}

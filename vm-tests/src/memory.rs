//! Each kind of memory that a transport pins, and the calls that replace it.
//!
//! Addresses are plain integers that no Rust reference ever points to. Every unsafe block here
//! rests on that: tests pass only addresses in mappings that they made for the purpose.

use crate::{system, HUGE, PAGE};
use nix::{
    errno::Errno,
    fcntl::{fallocate, FallocateFlags},
    sys::memfd::{memfd_create, MFdFlags},
    Result,
};
use std::{ffi::c_void, fs::File, ops::Range, os::fd::AsRawFd};

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Anonymous,
    Thp,
    Hugetlb,
    HugetlbFile,
    Memfd,
    Tmpfs,
    PrivateFile,
    SystemV,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Anonymous,
        Self::Thp,
        Self::Hugetlb,
        Self::HugetlbFile,
        Self::Memfd,
        Self::Tmpfs,
        Self::PrivateFile,
        Self::SystemV,
    ];
}

/// A huge-page-aligned mapping, with a reserved gap on both sides so that it has no neighbours.
pub struct Mapping {
    pub start: usize,
    pub len: usize,
    pub file: Option<File>,
    reserved: Range<usize>,
}

impl Mapping {
    /// Small anonymous pages, all touched.
    pub fn pages(count: usize) -> Self {
        let mapping = Self::new(Kind::Anonymous, count * PAGE);
        mapping.populate();
        mapping
    }

    /// Address space with nothing usable in it.
    pub fn reserve(len: usize, alignment: usize) -> Self {
        let size = len + 2 * alignment;
        let base = map(0..size, libc::PROT_NONE, ANONYMOUS | libc::MAP_NORESERVE, None).unwrap();
        let start = (base + 1).next_multiple_of(alignment);
        Self { start, len, file: None, reserved: base..base + size }
    }

    /// Untouched memory of the given kind.
    pub fn new(kind: Kind, len: usize) -> Self {
        let mut mapping = Self::reserve(len, HUGE);
        let range = mapping.range();
        mapping.file = match kind {
            Kind::Memfd | Kind::PrivateFile => Some(memfd(len, MFdFlags::empty())),
            Kind::HugetlbFile => Some(memfd(len, MFdFlags::MFD_HUGETLB)),
            Kind::Tmpfs => Some(tmpfs_file(len)),
            _ => None,
        };
        let flags = match kind {
            Kind::Anonymous | Kind::Thp | Kind::SystemV => ANONYMOUS,
            Kind::Hugetlb => ANONYMOUS | libc::MAP_HUGETLB,
            Kind::HugetlbFile | Kind::Memfd | Kind::Tmpfs => libc::MAP_SHARED,
            Kind::PrivateFile => libc::MAP_PRIVATE,
        };
        if matches!(kind, Kind::Hugetlb | Kind::HugetlbFile) {
            system::provide_huge_pages();
        }
        map(range.clone(), READ_WRITE, flags | libc::MAP_FIXED, mapping.file.as_ref()).unwrap();
        match kind {
            Kind::Anonymous => advise(range, libc::MADV_NOHUGEPAGE).unwrap(),
            Kind::Thp => advise(range, libc::MADV_HUGEPAGE).unwrap(),
            Kind::SystemV => attach_segment(range),
            _ => {}
        }
        mapping
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The addresses of the pages with these numbers.
    pub fn span(&self, pages: Range<usize>) -> Range<usize> {
        self.start + pages.start * PAGE..self.start + pages.end * PAGE
    }

    pub fn page(&self, number: usize) -> Range<usize> {
        self.span(number..number + 1)
    }

    pub fn populate(&self) {
        advise(self.range(), libc::MADV_POPULATE_WRITE).unwrap();
    }

    pub fn truncate_and_regrow(&self) {
        let file = self.file.as_ref().unwrap();
        file.set_len(0).and(file.set_len(self.len as u64)).unwrap();
    }

    pub fn punch(&self) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(self.file.as_ref().unwrap(), flags, 0, self.len as i64).unwrap();
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        unmap(self.reserved.clone());
    }
}

pub fn memfd(len: usize, flags: MFdFlags) -> File {
    let file = File::from(memfd_create(c"test", flags | MFdFlags::MFD_CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

fn tmpfs_file(len: usize) -> File {
    use std::os::unix::fs::OpenOptionsExt;
    let mut options = File::options();
    let file =
        options.read(true).write(true).custom_flags(libc::O_TMPFILE).open("/dev/shm").unwrap();
    file.set_len(len as u64).unwrap();
    file
}

fn at(address: usize) -> *mut c_void {
    address as *mut c_void
}

pub fn map(range: Range<usize>, protection: i32, flags: i32, file: Option<&File>) -> Result<usize> {
    let fd = file.map_or(-1, File::as_raw_fd);
    // SAFETY: See the top of this file.
    let address = unsafe { libc::mmap(at(range.start), range.len(), protection, flags, fd, 0) };
    Errno::result(address).map(|address| address as usize)
}

/// A raw system call, which no libc hook would see.
pub fn unmap(range: Range<usize>) {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::syscall(libc::SYS_munmap, range.start, range.len()) }).unwrap();
}

/// Maps new anonymous memory over `range`, which is one unmap to the device.
pub fn replace(range: Range<usize>) {
    map(range, READ_WRITE, ANONYMOUS | libc::MAP_FIXED, None).unwrap();
}

pub fn advise(range: Range<usize>, advice: i32) -> Result<()> {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::madvise(at(range.start), range.len(), advice) }).map(drop)
}

pub fn discard(range: Range<usize>) {
    advise(range, libc::MADV_DONTNEED).unwrap();
}

/// Replaces the pages with guard markers, and then those with nothing.
pub fn guard_and_release(range: Range<usize>) {
    const MADV_GUARD_INSTALL: i32 = 102;
    const MADV_GUARD_REMOVE: i32 = 103;
    advise(range.clone(), MADV_GUARD_INSTALL).and(advise(range, MADV_GUARD_REMOVE)).unwrap();
}

pub fn protect(range: Range<usize>, protection: i32) -> Result<()> {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::mprotect(at(range.start), range.len(), protection) }).map(drop)
}

pub fn remap(from: Range<usize>, to: Range<usize>, flags: i32) -> Result<()> {
    let flags = flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: See the top of this file.
    let moved = unsafe { libc::mremap(at(from.start), from.len(), to.len(), flags, at(to.start)) };
    Errno::result(moved).map(drop)
}

/// Attaches a new System V segment over `range`, and marks it for removal at once, as MPI does.
pub fn attach_segment(range: Range<usize>) {
    // SAFETY: See the top of this file.
    unsafe {
        let id = Errno::result(libc::shmget(libc::IPC_PRIVATE, range.len(), 0o600)).unwrap();
        Errno::result(libc::shmat(id, at(range.start), libc::SHM_REMAP)).unwrap();
        Errno::result(libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut())).unwrap();
    }
}

pub fn detach_segment(address: usize) {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::shmdt(at(address)) }).unwrap();
}

/// Asks the kernel to move the page at `address` to the other NUMA node.
pub fn migrate(address: usize) {
    let move_pages = |target: *const i32| {
        let mut node = 0i32;
        // SAFETY: Each array has the one element that we claim. A null target only asks.
        unsafe { libc::syscall(libc::SYS_move_pages, 0, 1, &address, target, &mut node, 0) };
        node
    };
    move_pages(&(1 - move_pages(std::ptr::null())));
}

pub fn load(address: usize) -> u64 {
    // SAFETY: See the top of this file.
    unsafe { (address as *const u64).read_volatile() }
}

pub fn store(address: usize, value: u64) {
    // SAFETY: See the top of this file.
    unsafe { (address as *mut u64).write_volatile(value) }
}

/// Stores a value that has not been stored before, and returns it.
pub fn stamp(address: usize) -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering};
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let value = NEXT.fetch_add(1, Ordering::Relaxed) | (u64::from(std::process::id()) << 40);
    store(address, value);
    value
}

/// The number of the physical page at `address`, if there is one.
pub fn frame(address: usize) -> Option<u64> {
    use std::os::unix::fs::FileExt;
    let mut entry = [0; 8];
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    pagemap.read_exact_at(&mut entry, (address / PAGE * 8) as u64).unwrap();
    let entry = u64::from_ne_bytes(entry);
    (entry >> 63 == 1).then_some(entry & ((1 << 55) - 1))
}

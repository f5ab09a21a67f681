//! The system calls that change memory.
//!
//! Addresses are plain integers that no Rust reference ever points to. Every unsafe block here
//! rests on that: callers pass only addresses in mappings that they made for the purpose.

use nix::{errno::Errno, Result};
use std::{ffi::c_void, fs::File, ops::Range, os::fd::AsRawFd};

/// The usual protection.
pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
/// The usual flags.
pub const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// The size of a small page.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions, and always knows the page size.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of a huge page: what one page of 8-byte entries maps.
pub fn huge_size() -> usize {
    page_size() / 8 * page_size()
}

fn at(address: usize) -> *mut c_void {
    address as *mut c_void
}

/// `mmap`
pub fn map(range: Range<usize>, protection: i32, flags: i32, file: Option<&File>) -> Result<usize> {
    let fd = file.map_or(-1, File::as_raw_fd);
    // SAFETY: See the top of this file.
    let address = unsafe { libc::mmap(at(range.start), range.len(), protection, flags, fd, 0) };
    Errno::result(address).map(|address| address as usize)
}

/// `munmap` as a raw system call, which no libc hook would see.
pub fn unmap(range: Range<usize>) -> Result<()> {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::syscall(libc::SYS_munmap, range.start, range.len()) }).map(drop)
}

/// Maps new anonymous memory over `range`, which is one unmap to the device.
pub fn replace(range: Range<usize>) -> Result<()> {
    map(range, READ_WRITE, ANONYMOUS | libc::MAP_FIXED, None).map(drop)
}

/// `madvise`
pub fn advise(range: Range<usize>, advice: i32) -> Result<()> {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::madvise(at(range.start), range.len(), advice) }).map(drop)
}

/// Replaces the pages with guard markers, and then those with nothing.
pub fn guard_and_release(range: Range<usize>) -> Result<()> {
    const MADV_GUARD_INSTALL: i32 = 102;
    const MADV_GUARD_REMOVE: i32 = 103;
    advise(range.clone(), MADV_GUARD_INSTALL).and(advise(range, MADV_GUARD_REMOVE))
}

/// `mprotect`
pub fn protect(range: Range<usize>, protection: i32) -> Result<()> {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::mprotect(at(range.start), range.len(), protection) }).map(drop)
}

/// `mremap` to a fixed place.
pub fn remap(from: Range<usize>, to: Range<usize>, flags: i32) -> Result<()> {
    let flags = flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: See the top of this file.
    let moved = unsafe { libc::mremap(at(from.start), from.len(), to.len(), flags, at(to.start)) };
    Errno::result(moved).map(drop)
}

/// Shows the file's page number `offset` at `range`, with `remap_file_pages`.
pub fn rearrange(range: Range<usize>, offset: usize) -> Result<()> {
    // SAFETY: See the top of this file.
    let status = unsafe {
        libc::syscall(libc::SYS_remap_file_pages, range.start, range.len(), 0, offset, 0)
    };
    Errno::result(status).map(drop)
}

/// Attaches a new System V segment over `range`, and marks it for removal at once, as MPI does.
pub fn attach_segment(range: Range<usize>) -> Result<()> {
    // SAFETY: See the top of this file.
    unsafe {
        let id = Errno::result(libc::shmget(libc::IPC_PRIVATE, range.len(), 0o600))?;
        let attached = Errno::result(libc::shmat(id, at(range.start), libc::SHM_REMAP));
        Errno::result(libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()))?;
        attached.map(drop)
    }
}

/// `shmdt`
pub fn detach_segment(address: usize) -> Result<()> {
    // SAFETY: See the top of this file.
    Errno::result(unsafe { libc::shmdt(at(address)) }).map(drop)
}

/// `move_pages` for one page. It returns the page's node, or a negative errno.
fn move_page(address: usize, target: Option<&i32>) -> Result<i32> {
    let mut node = 0i32;
    // SAFETY: Each array has the one element that we claim. A null target only asks.
    let status =
        unsafe { libc::syscall(libc::SYS_move_pages, 0, 1, &address, target, &mut node, 0) };
    Errno::result(status).map(|_| node)
}

/// The NUMA node of the page at `address`, which is negative if none is mapped there.
pub fn node_of(address: usize) -> Result<i32> {
    move_page(address, None)
}

/// Asks the kernel to move the page at `address` to another NUMA node. It may decline.
pub fn migrate(address: usize) -> Result<()> {
    move_page(address, Some(&i32::from(node_of(address)? == 0))).map(drop)
}

/// Reads a word through the CPU.
pub fn load(address: usize) -> u64 {
    // SAFETY: See the top of this file.
    unsafe { (address as *const u64).read_volatile() }
}

/// Writes a word through the CPU.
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

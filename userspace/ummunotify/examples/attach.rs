//! Single-copy messages between two processes, through cached windows onto the sender's memory.
//!
//! The sender keeps its heap in a memfd, and posts only the address and length of each message.
//! The receiver maps windows onto that heap, as it would with XPMEM, and copies straight from them.
//! It needs no kernel module.

use nix::sys::{
    memfd::{memfd_create, MFdFlags},
    mman::{mmap, munmap, MapFlags, ProtFlags},
};
use std::{
    error::Error,
    ffi::c_void,
    fs::File,
    io::{self, Write},
    num::NonZeroUsize,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
    process::{Command, Stdio},
    ptr::NonNull,
};
use ummunotify::{Access, Backend, Cache};

const HEAP: usize = 20 << 20;
const MESSAGES: usize = 200;

/// The sender's heap. An offset in the file stands for an address of the sender's.
struct Peer(File);

struct Window(NonNull<c_void>, usize);

// SAFETY: A mapping belongs to the whole process.
unsafe impl Send for Window {}
// SAFETY: As above.
unsafe impl Sync for Window {}

impl Backend for Peer {
    type Region = Window;

    unsafe fn register(&self, range: Range<usize>, _: Access) -> io::Result<Window> {
        let len = NonZeroUsize::new(range.len()).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
        let start = unsafe {
            mmap(None, len, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, &self.0, range.start as i64)
        };
        Ok(Window(start?, range.len()))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and no handle to it is left.
        let _ = unsafe { munmap(self.0, self.1) };
    }
}

/// Writes each message into the heap, and posts its place and its checksum.
fn send() -> Result<(), Box<dyn Error>> {
    // The receiver inherits the descriptor.
    let heap = File::from(memfd_create(c"heap", MFdFlags::empty())?);
    heap.set_len(HEAP as u64)?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut receiver = command.arg(heap.as_raw_fd().to_string()).stdin(Stdio::piped()).spawn()?;
    let mut posts = receiver.stdin.take().ok_or("no pipe")?;
    for start in (0..MESSAGES).map(|number| number * (HEAP / MESSAGES)) {
        let mut message = vec![0; fastrand::usize(1..=HEAP / MESSAGES)];
        fastrand::fill(&mut message);
        heap.write_all_at(&message, start as u64)?;
        writeln!(posts, "{start} {} {}", message.len(), crc32fast::hash(&message))?;
    }
    drop(posts);
    receiver.wait()?.success().then_some(()).ok_or("the receiver failed".into())
}

fn receive(heap: File) -> Result<(), Box<dyn Error>> {
    let cache = Cache::builder(Peer(heap)).attachments(HEAP).build_local()?;
    let mut right = 0;
    for post in io::stdin().lines() {
        let numbers: Vec<usize> = post?.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        let [start, len, checksum] = numbers[..] else { return Err("a bad post".into()) };
        // SAFETY: The window covers the message, which the sender never changes after its post.
        let message = unsafe {
            let window = cache.get(start..start + len, Access::READ)?;
            let first = window.0.byte_add(start - window.registered_range().start);
            std::slice::from_raw_parts(first.cast::<u8>().as_ptr(), len).to_vec()
        };
        right += usize::from(crc32fast::hash(&message) as usize == checksum);
    }
    println!(
        "{right} of {MESSAGES} messages were right, through {} attachments",
        cache.stats().registrations
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    match std::env::args().nth(1) {
        Some(fd) => receive(File::open(format!("/proc/self/fd/{fd}"))?),
        None => send(),
    }
}

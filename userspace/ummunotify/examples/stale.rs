//! Shows a stale registration, with real pins, and how the monitor prevents it.
//!
//! It sends from a buffer through an io_uring fixed buffer, frees the buffer, gets the same
//! address back, and sends again. It fails unless the naive cache sends the old bytes and the
//! monitored one sends the new.

use io_uring::{opcode, types::Fd, IoUring};
use std::{
    error::Error,
    io::{self, Read},
    os::{fd::AsRawFd, unix::net::UnixStream},
    ptr,
};
use ummunotify::Monitor;

const PAGE: usize = 4096;
const COOKIE: u64 = 1;

/// A sender whose cache holds one registration.
struct Sender {
    ring: IoUring,
    socket: UnixStream,
    monitor: Option<Monitor>,
    cached: Option<*mut u8>,
}

impl Sender {
    fn send(&mut self, buffer: *mut u8, len: usize) -> Result<(), Box<dyn Error>> {
        if let Some(monitor) = self.monitor.as_ref().filter(|monitor| monitor.changed()) {
            monitor.process(|_| self.cached = None)?;
            monitor.deregister(COOKIE)?;
        }
        if self.cached != Some(buffer) {
            if let Some(monitor) = &self.monitor {
                monitor.register(buffer.addr()..buffer.addr() + PAGE, COOKIE)?;
            }
            let page = libc::iovec { iov_base: buffer.cast(), iov_len: PAGE };
            // SAFETY: The ring only ever reads the pinned page.
            unsafe { self.ring.submitter().register_buffers_update(0, &[page], None)? };
            self.cached = Some(buffer);
        }
        let write = opcode::WriteFixed::new(Fd(self.socket.as_raw_fd()), buffer, len as u32, 0);
        // SAFETY: The bytes come from the pinned page, and we wait for the write below.
        unsafe { self.ring.submission().push(&write.build())? };
        self.ring.submit_and_wait(1)?;
        match self.ring.completion().next().ok_or("no completion")?.result() {
            errno @ ..0 => Err(io::Error::from_raw_os_error(-errno).into()),
            _ => Ok(()),
        }
    }
}

/// Sends two messages from two buffers at one address. Returns whether the second arrived intact.
fn run(name: &str, monitor: Option<Monitor>) -> Result<bool, Box<dyn Error>> {
    let (socket, mut receiver) = UnixStream::pair()?;
    let mut sender = Sender { ring: IoUring::new(2)?, socket, monitor, cached: None };
    let empty = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };
    // SAFETY: An empty slot exposes no memory.
    unsafe { sender.ring.submitter().register_buffers(&[empty])? };

    let mut address = ptr::null_mut();
    let mut intact = true;
    for message in ["old bytes", "new bytes"] {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: The address is only a hint, so no mapping is replaced.
        address = unsafe { libc::mmap(address, PAGE, protection, flags, -1, 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error().into());
        }
        // SAFETY: The new page has room for the message.
        unsafe { ptr::copy_nonoverlapping(message.as_ptr(), address.cast(), message.len()) };
        sender.send(address.cast(), message.len())?;
        // SAFETY: The page is ours, and the send is over.
        unsafe { libc::munmap(address, PAGE) };

        let mut received = vec![0; message.len()];
        receiver.read_exact(&mut received)?;
        let received = String::from_utf8_lossy(&received);
        intact = received == message;
        let verdict = if intact { "right" } else { "STALE" };
        println!("{name:<13} {address:p} holds {message:?}, sent {received:?}  {verdict}");
    }
    Ok(intact)
}

fn main() -> Result<(), Box<dyn Error>> {
    let monitor = Monitor::open().map_err(|error| error.to_string())?;
    match (run("naive cache", None)?, run("with monitor", Some(monitor))?) {
        (false, true) => Ok(()),
        _ => Err("the naive cache should be stale, and the monitored one right".into()),
    }
}

//! The calls that change a ring's buffer table, made on its descriptor alone.

use rustix::io_uring::{
    io_uring_probe, io_uring_probe_op, io_uring_ptr, io_uring_register, io_uring_rsrc_update2,
    IoringOpFlags, IoringRegisterOp,
};
use std::{io, ops::Range, os::fd::BorrowedFd, ptr};

const EMPTY: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// Gives the ring a table of `len` empty slots.
pub(super) fn create(ring: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    // Empty entries work from Linux 5.13, and the flag for a sparse table only from 5.19.
    let empty = vec![EMPTY; len];
    // SAFETY: The call reads that many entries, and an empty one exposes no memory.
    match unsafe {
        io_uring_register(
            ring,
            IoringRegisterOp::RegisterBuffers,
            empty.as_ptr().cast(),
            len as u32,
        )
    } {
        Err(rustix::io::Errno::FAULT) => {
            let message = "this io_uring cannot change a buffer table: use Linux 5.13 or later";
            Err(io::Error::new(io::ErrorKind::Unsupported, message))
        }
        result => Ok(result.map(drop)?),
    }
}

pub(super) fn remove(ring: BorrowedFd<'_>) {
    // SAFETY: It takes no argument.
    let _ = unsafe { io_uring_register(ring, IoringRegisterOp::UnregisterBuffers, ptr::null(), 0) };
}

/// Points a slot at `range`.
///
/// # Safety
///
/// As for [`Backend::register`](crate::Backend::register).
pub(super) unsafe fn set(ring: BorrowedFd<'_>, slot: u16, range: Range<usize>) -> io::Result<()> {
    let mut buffer = libc::iovec { iov_base: range.start as *mut _, iov_len: range.len() };
    let mut update = io_uring_rsrc_update2::default();
    (update.offset, update.data, update.nr) =
        (slot.into(), io_uring_ptr::new((&raw mut buffer).cast()), 1);
    let (operation, size) = (IoringRegisterOp::RegisterBuffersUpdate, size_of_val(&update) as u32);
    // SAFETY: The call reads both structures. It pins the pages, and the caller answers for those.
    Ok(unsafe { io_uring_register(ring, operation, (&raw const update).cast(), size) }.map(drop)?)
}

pub(super) fn clear(ring: BorrowedFd<'_>, slot: u16) -> io::Result<()> {
    // SAFETY: An empty slot exposes no memory.
    unsafe { set(ring, slot, 0..0) }
}

/// Whether the kernel has the operation with this code.
pub(super) fn has_operation(ring: BorrowedFd<'_>, code: u8) -> bool {
    #[repr(C)]
    struct Probe(io_uring_probe, [io_uring_probe_op; 256]);
    let mut probe = Probe(Default::default(), [Default::default(); 256]);
    // SAFETY: The call fills in the header, and at most that many operations after it.
    let status = unsafe {
        io_uring_register(ring, IoringRegisterOp::RegisterProbe, (&raw mut probe).cast(), 256)
    };
    status.is_ok() && probe.1[usize::from(code)].flags.contains(IoringOpFlags::SUPPORTED)
}

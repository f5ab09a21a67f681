//! The System V segment where the two processes meet: a control header, then buffers.

use crate::link::{Endpoint, Result};
use std::{
    io, ptr,
    sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering},
};

const SIZE: usize = 1 << 20;
/// Enough for every page size, so that freeing one buffer leaves its neighbours alone.
const ALIGNMENT: usize = 64 << 10;
const MAGIC: u64 = u64::from_le_bytes(*b"ummunoti");

/// An [`Endpoint`] that another process may read. [`Header::step`] orders the accesses.
#[repr(C)]
pub struct SharedEndpoint([AtomicU32; 5]);

impl SharedEndpoint {
    pub fn set(&self, endpoint: Endpoint) {
        let words =
            endpoint.gid.chunks(4).map(|four| four.try_into().map_or(0, u32::from_ne_bytes));
        for (slot, word) in self.0.iter().zip(words.chain([endpoint.queue_pair])) {
            slot.store(word, Ordering::Relaxed);
        }
    }

    pub fn get(&self) -> Endpoint {
        let word = |index: usize| self.0[index].load(Ordering::Relaxed);
        let gid = std::array::from_fn(|byte| word(byte / 4).to_ne_bytes()[byte % 4]);
        Endpoint { gid, queue_pair: word(4) }
    }
}

#[repr(C)]
pub struct Header {
    magic: AtomicU64,
    /// The sender makes it odd, and the receiver answers by making it even.
    pub step: AtomicUsize,
    pub sender: SharedEndpoint,
    pub receiver: SharedEndpoint,
    pub inbox: AtomicUsize,
    pub inbox_key: AtomicU32,
    /// The checksum of the message that the sender meant to send.
    pub checksum: AtomicU32,
    pub corrupt: AtomicUsize,
}

pub struct Segment {
    pub id: i32,
    base: usize,
    carved: usize,
}

fn failure(action: &str) -> String {
    format!("cannot {action} a System V segment: {}", io::Error::last_os_error())
}

impl Segment {
    /// Creates one that goes away with its last user, however that ends.
    pub fn create() -> Result<Self> {
        // SAFETY: The call takes no pointers.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, SIZE, 0o600) };
        if id < 0 {
            return Err(failure("create").into());
        }
        let segment = Self::map(id);
        // SAFETY: This command ignores the pointer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        let segment = segment?;
        segment.header().magic.store(MAGIC, Ordering::Release);
        // The probe: not every system lets a peer attach to a segment that is marked for removal.
        Self::attach(id)?;
        Ok(segment)
    }

    pub fn attach(id: i32) -> Result<Self> {
        let segment = Self::map(id)?;
        match segment.header().magic.load(Ordering::Acquire) {
            MAGIC => Ok(segment),
            _ => Err("that segment is not this transport's".into()),
        }
    }

    fn map(id: i32) -> Result<Self> {
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
        match unsafe { libc::shmat(id, ptr::null(), 0) } as usize {
            usize::MAX => Err(failure("attach").into()),
            base => Ok(Self { id, base, carved: size_of::<Header>() }),
        }
    }

    pub fn header(&self) -> &Header {
        // SAFETY: The mapping is aligned, lives as long as `self`, and holds only atomics here.
        unsafe { &*(self.base as *const Header) }
    }

    /// The address of `len` bytes that nothing else uses.
    pub fn carve(&mut self, len: usize) -> Result<usize> {
        let offset = self.carved.next_multiple_of(ALIGNMENT);
        self.carved = Some(offset + len).filter(|&end| end <= SIZE).ok_or("the segment is full")?;
        Ok(self.base + offset)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and nothing borrows it any more.
        unsafe { libc::shmdt(self.base as *const _) };
    }
}

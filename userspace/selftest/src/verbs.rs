//! Reads through a memory region, on the first RDMA device.

#[path = "../../ummunotify/examples/transport/link.rs"]
mod link;

use crate::{
    calls::{load, page_size},
    memory::{Kind, Mapping},
};
use std::{
    io,
    mem::ManuallyDrop,
    sync::{Mutex, PoisonError},
};
use ummunotify::{backend::verbs::Verbs, Access, Backend};

/// A registration.
pub type MemoryRegion = <Verbs as Backend>::Region;

/// A queue pair that is connected to itself, and a page for it to write to.
pub struct Loopback {
    parts: ManuallyDrop<(MemoryRegion, Mutex<link::Link>)>,
    inbox: Mapping,
    maker: u32,
}

// SAFETY: libibverbs lets any thread use a queue pair, and the lock lets only one at a time.
unsafe impl Send for Loopback {}
// SAFETY: As above.
unsafe impl Sync for Loopback {}

fn failure(error: Box<dyn std::error::Error>) -> io::Error {
    io::Error::other(error.to_string())
}

impl Loopback {
    /// Opens the device.
    pub fn new() -> io::Result<Self> {
        let mut link = link::Link::open().map_err(failure)?;
        link.connect(link.endpoint).map_err(failure)?;
        // A fork leaves shared memory alone on every kernel.
        let (backend, inbox) =
            (Verbs::new(link.domain.clone()), Mapping::new(Kind::Memfd, page_size())?);
        let access = Access::WRITE | Access::REMOTE_WRITE;
        // SAFETY: No reference points into the inbox.
        let region = unsafe { backend.register(inbox.range(), access) }?;
        let parts = ManuallyDrop::new((region, Mutex::new(link)));
        Ok(Self { parts, inbox, maker: std::process::id() })
    }

    /// Registers memory that [`Self::load`] can then read.
    pub fn backend(&self) -> Verbs {
        Verbs::new(self.parts.1.lock().unwrap_or_else(PoisonError::into_inner).domain.clone())
    }

    /// The word at `address`, as the memory region `lkey` sees it.
    pub fn load(&self, lkey: u32, address: usize) -> io::Result<u64> {
        let (region, link) = &*self.parts;
        let mut link = link.lock().unwrap_or_else(PoisonError::into_inner);
        link.write(address..address + 8, lkey, self.inbox.start, region.rkey()).map_err(failure)?;
        Ok(load(self.inbox.start))
    }
}

/// A forked child shares the device's descriptor, and would destroy its parent's queue pair.
impl Drop for Loopback {
    fn drop(&mut self) {
        if self.maker == std::process::id() {
            // SAFETY: Nothing uses them again.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}

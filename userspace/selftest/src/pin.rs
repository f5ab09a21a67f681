//! The oracles: real pins, and a way to read back through them.

use crate::calls::{load, stamp, store};
use io_uring::{opcode, types::Fd, IoUring};
use nix::fcntl::{tee, OFlag, SpliceFFlags};
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex, PoisonError},
};

/// Something that holds on to a page.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Oracle {
    /// A fixed buffer, which pins as RDMA does. Some systems turn io_uring off, and older kernels
    /// refuse some kinds of memory.
    IoUring,
    /// A pipe that refers to the page. It is a plain reference, which a `fork` can leave behind.
    Vmsplice,
    /// A memory region of libibverbs.
    #[cfg(feature = "verbs")]
    Verbs,
}

impl Oracle {
    /// Those that need no library, the better one first.
    pub const ALL: [Self; 2] = [Self::IoUring, Self::Vmsplice];

    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::IoUring => "io_uring",
            Self::Vmsplice => "vmsplice",
            #[cfg(feature = "verbs")]
            Self::Verbs => "verbs",
        }
    }
}

struct Pipe {
    reader: File,
    writer: OwnedFd,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        Ok(Self { reader: reader.into(), writer })
    }

    fn word(&self) -> io::Result<u64> {
        let mut word = [0; 8];
        (&self.reader).read_exact(&mut word).map(|()| u64::from_ne_bytes(word))
    }
}

/// A ring that can read through its fixed buffers.
pub struct Ring {
    /// Others may register its buffers, but must leave its queues alone.
    pub ring: Arc<IoUring>,
    pipe: Mutex<Pipe>,
}

impl Ring {
    /// A ring with no buffers.
    pub fn new() -> io::Result<Self> {
        Ok(Self { ring: Arc::new(IoUring::new(2)?), pipe: Mutex::new(Pipe::new()?) })
    }

    /// The word at `address`, as the fixed buffer `index` sees it.
    pub fn load(&self, index: u16, address: usize) -> io::Result<u64> {
        let pipe = self.pipe.lock().unwrap_or_else(PoisonError::into_inner);
        let write = opcode::WriteFixed::new(Fd(pipe.writer.as_raw_fd()), address as _, 8, index);
        let write = write.build();
        loop {
            // SAFETY: The lock makes us the queue's only user, and the write reads only pinned pages.
            unsafe { self.ring.submission_shared().push(&write) }.map_err(io::Error::other)?;
            let done = loop {
                match self.ring.submit_and_wait(1) {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                    _ => {}
                }
                // SAFETY: The lock makes us the queue's only user.
                if let Some(done) = unsafe { self.ring.completion_shared() }.next() {
                    break done;
                }
            };
            match -done.result() {
                // On older kernels a worker does the write, and a signal can cancel that.
                libc::EINTR | libc::ECANCELED => {}
                errno @ 1.. => return Err(io::Error::from_raw_os_error(errno)),
                _ => return pipe.word(),
            }
        }
    }
}

enum Holder {
    Ring(Ring),
    /// The first pipe keeps the page, and the second takes a copy of it for each look.
    Pipes(Pipe, Pipe),
    #[cfg(feature = "verbs")]
    Verbs(Option<crate::verbs::MemoryRegion>, Box<crate::verbs::Loopback>),
}

/// One pin, of which only the first word is looked at.
pub struct Pin {
    holder: Holder,
    address: usize,
}

impl Pin {
    /// Does the slow part, so that [`Self::set`] can be quick.
    pub fn prepare(oracle: Oracle) -> io::Result<Self> {
        let holder = match oracle {
            Oracle::IoUring => Holder::Ring(Ring::new()?),
            Oracle::Vmsplice => Holder::Pipes(Pipe::new()?, Pipe::new()?),
            #[cfg(feature = "verbs")]
            Oracle::Verbs => Holder::Verbs(None, crate::verbs::Loopback::new()?.into()),
        };
        Ok(Self { holder, address: 0 })
    }

    /// Pins `range` with the first of `oracles` that takes it, and really sees its page.
    pub fn new(oracles: &[Oracle], range: Range<usize>) -> io::Result<Self> {
        let mut refusals = Vec::new();
        for &oracle in oracles {
            let attempt = Self::prepare(oracle).and_then(|mut pin| {
                pin.set(range.clone())?;
                pin.is_fresh()?.then_some(pin).ok_or_else(|| io::Error::other("it made a copy"))
            });
            match attempt {
                Ok(pin) => return Ok(pin),
                Err(error) => refusals.push(format!("{}: {error}", oracle.name())),
            }
        }
        Err(io::Error::other(format!("nothing can pin it ({})", refusals.join("; "))))
    }

    /// Pins `range`. Call it once.
    pub fn set(&mut self, range: Range<usize>) -> io::Result<()> {
        self.address = range.start;
        let buffer = |iov_len| libc::iovec { iov_base: range.start as *mut _, iov_len };
        match &mut self.holder {
            // SAFETY: The ring only reads the pinned pages.
            Holder::Ring(ring) => unsafe {
                ring.ring.submitter().register_buffers(&[buffer(range.len())])
            },
            Holder::Pipes(keeper, _) => {
                // It takes the page for reading, which could be the shared page of zeros.
                store(range.start, load(range.start));
                // SAFETY: The pipe only reads the page.
                let status = unsafe { libc::vmsplice(keeper.writer.as_raw_fd(), &buffer(8), 1, 0) };
                Ok(nix::Error::result(status).map(drop)?)
            }
            #[cfg(feature = "verbs")]
            Holder::Verbs(region, device) => {
                use ummunotify::{Access, Backend};
                // SAFETY: The device only reads the pinned pages.
                *region = Some(unsafe { device.backend().register(range, Access::WRITE) }?);
                Ok(())
            }
        }
    }

    /// What holds it.
    pub fn oracle(&self) -> Oracle {
        match self.holder {
            Holder::Ring(_) => Oracle::IoUring,
            Holder::Pipes(..) => Oracle::Vmsplice,
            #[cfg(feature = "verbs")]
            Holder::Verbs(..) => Oracle::Verbs,
        }
    }

    /// Stores through the CPU, and says whether the pin saw it.
    pub fn is_fresh(&self) -> io::Result<bool> {
        let stored = stamp(self.address);
        let seen = match &self.holder {
            Holder::Ring(ring) => ring.load(0, self.address)?,
            Holder::Pipes(keeper, viewer) => {
                tee(&keeper.reader, &viewer.writer, 8, SpliceFFlags::empty())?;
                viewer.word()?
            }
            #[cfg(feature = "verbs")]
            Holder::Verbs(region, device) => {
                let region =
                    region.as_ref().ok_or_else(|| io::Error::other("nothing is pinned"))?;
                device.load(region.lkey(), self.address)?
            }
        };
        Ok(seen == stored)
    }
}

/// Closing a ring unpins in the background, and the next pin could find the memlock limit used up.
impl Drop for Pin {
    fn drop(&mut self) {
        if let Holder::Ring(ring) = &self.holder {
            let _ = ring.ring.submitter().unregister_buffers();
        }
    }
}

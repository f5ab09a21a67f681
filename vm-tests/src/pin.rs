//! Real pins, in forms that panic on failure. They are io_uring's, or those of Soft-RoCE on a kernel
//! that does not offer that.

use crate::{is_offered, memory};
use std::{io, ops::Range};
use ummunotify::{
    backend::io_uring::{FixedBuffer, FixedBuffers},
    Access, Backend,
};
use ummunotify_selftest::pin::{self, Oracle, Ring};
#[cfg(feature = "verbs")]
use {
    ummunotify::backend::verbs::Verbs,
    ummunotify_selftest::verbs::{Loopback, MemoryRegion},
};

/// The oracle that pins for the long term, as an adapter does.
pub fn long_term() -> Oracle {
    #[cfg(feature = "verbs")]
    if !is_offered("io_uring") {
        return Oracle::Verbs;
    }
    assert!(is_offered("io_uring"), "this guest has neither io_uring nor verbs");
    Oracle::IoUring
}

/// That one, and then `vmsplice` for whatever it refuses.
pub fn oracles() -> [Oracle; 2] {
    [long_term(), Oracle::Vmsplice]
}

pub struct Pin(pin::Pin);

impl Pin {
    pub fn new(range: Range<usize>) -> Self {
        Self(pin::Pin::new(&oracles(), range).unwrap())
    }

    /// Whether a store to the start of the range reaches the pinned page.
    pub fn is_fresh(&self) -> bool {
        self.0.is_fresh().unwrap()
    }
}

/// Something that can read through its registrations.
pub enum Adapter {
    Ring(Ring),
    #[cfg(feature = "verbs")]
    Verbs(Box<Loopback>),
}

impl Default for Adapter {
    fn default() -> Self {
        match long_term() {
            #[cfg(feature = "verbs")]
            Oracle::Verbs => Self::Verbs(Loopback::new().unwrap().into()),
            _ => Self::Ring(Ring::new().unwrap()),
        }
    }
}

impl Adapter {
    /// Only a ring has a limit of `slots`.
    pub fn backend(&self, slots: usize) -> Pins {
        match self {
            Self::Ring(ring) => Pins::Ring(FixedBuffers::new(ring.ring.clone(), slots).unwrap()),
            #[cfg(feature = "verbs")]
            Self::Verbs(device) => Pins::Verbs(device.backend()),
        }
    }

    /// The word at `address`, as the registration with that [`Pinned::key`] sees it.
    pub fn load(&self, key: u32, address: usize) -> u64 {
        match self {
            Self::Ring(ring) => ring.load(key as u16, address).unwrap(),
            #[cfg(feature = "verbs")]
            Self::Verbs(device) => device.load(key, address).unwrap(),
        }
    }

    /// Stores through the CPU, and says whether that registration saw it.
    pub fn is_fresh(&self, key: u32, address: usize) -> bool {
        memory::stamp(address) == self.load(key, address)
    }
}

/// The crate's own backend for an [`Adapter`].
pub enum Pins {
    Ring(FixedBuffers),
    #[cfg(feature = "verbs")]
    Verbs(Verbs),
}

#[derive(Debug)]
pub enum Pinned {
    Ring(FixedBuffer),
    #[cfg(feature = "verbs")]
    Verbs(MemoryRegion),
}

impl Pinned {
    pub fn key(&self) -> u32 {
        match self {
            Self::Ring(buffer) => buffer.index().into(),
            #[cfg(feature = "verbs")]
            Self::Verbs(region) => region.lkey(),
        }
    }
}

/// Passes on each of these questions to whichever backend it is.
macro_rules! forward {
    ($($name:ident -> $answer:ty),*) => {$(
        fn $name(&self) -> $answer {
            match self {
                Self::Ring(backend) => backend.$name(),
                #[cfg(feature = "verbs")]
                Self::Verbs(backend) => backend.$name(),
            }
        }
    )*};
}

impl Backend for Pins {
    type Region = Pinned;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<Pinned> {
        // SAFETY: Our caller keeps the same contract.
        unsafe {
            match self {
                Self::Ring(backend) => backend.register(range, access).map(Pinned::Ring),
                // A ring always pins for writing, and the tests count on that.
                #[cfg(feature = "verbs")]
                Self::Verbs(backend) => {
                    backend.register(range, access | Access::WRITE).map(Pinned::Verbs)
                }
            }
        }
    }

    #[allow(unreachable_patterns)]
    fn release(&self, pinned: Pinned) -> Option<Pinned> {
        match (self, pinned) {
            (Self::Ring(backend), Pinned::Ring(buffer)) => {
                backend.release(buffer).map(Pinned::Ring)
            }
            _ => None,
        }
    }

    forward!(
        max_len -> usize,
        releases_on_any_thread -> bool,
        is_limited_per_user -> bool,
        await_releases -> bool,
        takes_any_bytes -> bool,
        rejects_unmapped -> bool
    );
}

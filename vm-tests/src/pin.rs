//! The selftest's oracles, in forms that panic on failure.

use crate::memory;
use io_uring::IoUring;
use std::{ops::Range, sync::Arc};
use ummunotify_selftest::pin::{self, Oracle};

/// A ring that can read through its fixed buffers.
pub struct Ring(pin::Ring);

impl Default for Ring {
    fn default() -> Self {
        Self(pin::Ring::new().unwrap())
    }
}

impl Ring {
    pub fn ring(&self) -> Arc<IoUring> {
        self.0.ring.clone()
    }

    /// The word at `address`, as the fixed buffer `index` sees it.
    pub fn load(&self, index: u16, address: usize) -> u64 {
        self.0.load(index, address).unwrap()
    }

    /// Stores through the CPU, and says whether the fixed buffer saw it.
    pub fn is_fresh(&self, index: u16, address: usize) -> bool {
        memory::stamp(address) == self.load(index, address)
    }
}

pub struct Pin(pin::Pin);

impl Pin {
    pub fn new(range: Range<usize>) -> Self {
        Self(pin::Pin::new(&Oracle::ALL, range).unwrap())
    }

    /// Whether a store to the start of the range reaches the pinned page.
    pub fn is_fresh(&self) -> bool {
        self.0.is_fresh().unwrap()
    }
}

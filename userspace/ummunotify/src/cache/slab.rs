//! Storage whose items never move or go away, so that threads can reach them without a lock.

use std::sync::OnceLock;

const CHUNKS: usize = 64;
const OFFSET_BITS: u32 = 24;

/// Names an item: its chunk, and its offset there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(u32);

impl Id {
    pub(super) const BITS: u32 = OFFSET_BITS + CHUNKS.ilog2();

    /// Takes the low [`Self::BITS`] bits.
    #[inline]
    pub(super) fn from_bits(bits: u64) -> Self {
        Self(bits as u32 & ((1 << Self::BITS) - 1))
    }

    pub(super) fn to_bits(self) -> u64 {
        self.0.into()
    }

    #[inline]
    pub(super) fn chunk(self) -> usize {
        (self.0 >> OFFSET_BITS) as usize % CHUNKS
    }

    #[inline]
    pub(super) fn offset(self) -> usize {
        (self.0 & ((1 << OFFSET_BITS) - 1)) as usize
    }
}

pub(super) struct Slab<T>([OnceLock<Box<[T]>>; CHUNKS]);

impl<T> Slab<T> {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| OnceLock::new()))
    }

    #[inline]
    pub(super) fn get(&self, id: Id) -> Option<&T> {
        self.0[id.chunk()].get()?.get(id.offset())
    }

    /// Adds a chunk, and returns its ids. One thread at a time may call it.
    ///
    /// Each chunk is a quarter of what came before it, which bounds the waste.
    pub(super) fn grow(&self, make: impl Fn(Id) -> T) -> Option<Vec<Id>> {
        let smallest = if cfg!(loom) { 2 } else { 64 };
        let held = || self.0.iter().map_while(OnceLock::get).map(|chunk| chunk.len());
        let (chunk, len) =
            (held().count(), (held().sum::<usize>() / 4).clamp(smallest, 1 << OFFSET_BITS));
        let ids: Vec<Id> = (0..len).map(|at| Id(((chunk << OFFSET_BITS) | at) as u32)).collect();
        self.0.get(chunk)?.get_or_init(|| ids.iter().copied().map(make).collect());
        Some(ids)
    }
}

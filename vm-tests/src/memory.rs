//! The selftest's memory and system calls, in forms that panic on failure.

use crate::{page_size, system};
use std::{
    fs::File,
    ops::{Deref, DerefMut, Range},
};
use ummunotify_selftest::{calls, memory};
pub use ummunotify_selftest::{
    calls::{
        advise, attach_segment, detach_segment, guard_and_release, load, map, migrate, node_of,
        protect, remap, stamp, store, ANONYMOUS, READ_WRITE,
    },
    memory::{memfd, Kind},
};

pub struct Mapping(memory::Mapping);

impl Mapping {
    /// Small anonymous pages, all touched.
    pub fn pages(count: usize) -> Self {
        let mapping = Self::new(Kind::Anonymous, count * page_size());
        mapping.populate();
        mapping
    }

    /// Shared pages, all touched. A fork leaves these alone on every kernel.
    pub fn shared(count: usize) -> Self {
        let mapping = Self::new(Kind::Memfd, count * page_size());
        mapping.populate();
        mapping
    }

    pub fn reserve(len: usize, alignment: usize) -> Self {
        Self(memory::Mapping::reserve(len, alignment).unwrap())
    }

    pub fn new(kind: Kind, len: usize) -> Self {
        if kind.is_hugetlb() {
            system::provide_huge_pages();
        }
        Self(memory::Mapping::new(kind, len).unwrap())
    }
}

impl Deref for Mapping {
    type Target = memory::Mapping;

    fn deref(&self) -> &memory::Mapping {
        &self.0
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut memory::Mapping {
        &mut self.0
    }
}

pub fn unmap(range: Range<usize>) {
    calls::unmap(range).unwrap();
}

pub fn replace(range: Range<usize>) {
    calls::replace(range).unwrap();
}

pub fn discard(range: Range<usize>) {
    advise(range, libc::MADV_DONTNEED).unwrap();
}

/// The number of the physical page at `address`, if there is one.
pub fn frame(address: usize) -> Option<u64> {
    use std::os::unix::fs::FileExt;
    let mut entry = [0; 8];
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    pagemap.read_exact_at(&mut entry, (address / page_size() * 8) as u64).unwrap();
    let entry = u64::from_ne_bytes(entry);
    (entry >> 63 == 1).then_some(entry & ((1 << 55) - 1))
}

//! Finds the few fields of UCX's that we need by what they hold, so that no release needs a layout.

use super::libucs::*;
use crate::host::Object;
use std::{
    ffi::c_int,
    slice,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

/// A cache is longer than this many bytes, and has its parameters and its page table within them.
pub(super) const HEAD: usize = 256;

/// The parameters are longer than this many words, and have the operations within them.
const PARAMETERS: usize = 6;

/// No release has had more than four.
const MOST_OPERATIONS: usize = 16;

/// A region is longer than this many 32-bit words, and has its reference count within them.
const REGION: usize = 20;

const FLAG_PURGE_ON_FORK: u32 = 1 << 1;

fn is_code(address: usize) -> bool {
    Object::segment_from(address, libc::PF_X).is_some()
}

/// The table of operations at `address`, if there is one, with whatever follows it. It starts with `mem_reg`
/// and `mem_dereg`.
fn operations_at(address: usize) -> Option<Vec<usize>> {
    let room =
        Object::segment_from(address, libc::PF_R).filter(|_| address % align_of::<usize>() == 0)?;
    // SAFETY: That much is mapped, and readable.
    let words = unsafe {
        slice::from_raw_parts(
            address as *const usize,
            MOST_OPERATIONS.min(room.len() / size_of::<usize>()),
        )
    };
    words.get(..2)?.iter().all(|&word| is_code(word)).then(|| words.into())
}

/// A new cache's own copy of its parameters.
pub(super) struct Parameters {
    /// The word that points to the operations. The events come before it, and a context and the flags after.
    place: *mut usize,
    pub(super) operations: Vec<usize>,
}

impl Parameters {
    /// # Safety
    ///
    /// `rcache` must just have been created from `given`. Nobody may use it while the result lives.
    pub(super) unsafe fn find(given: *const usize, rcache: Rcache) -> Option<Self> {
        // SAFETY: Both are at least that long.
        unsafe {
            let mut words = (1..PARAMETERS).map(|at| *given.add(at));
            let (address, operations) =
                words.find_map(|word| Some((word, operations_at(word)?)))?;
            let mut places =
                (1..HEAD / size_of::<usize>() - 2).map(|at| (rcache as *mut usize).add(at));
            Some(Self { place: places.find(|place| **place == address)?, operations })
        }
    }

    /// Whether its addresses are this process's, and not a peer's.
    pub(super) fn wants_unmaps(&self) -> bool {
        // SAFETY: It is within the cache.
        unsafe { *self.place.sub(1).cast::<c_int>() & EVENT_VM_UNMAPPED != 0 }
    }

    pub(super) fn set_operations(&self, operations: &'static [usize]) {
        // SAFETY: It is within the cache, which nobody is using.
        unsafe { *self.place = operations.as_ptr().addr() };
    }

    pub(super) fn keep_across_forks(&self) {
        // SAFETY: As above.
        let flags = unsafe { &mut *self.place.add(2).cast::<u32>() };
        // Before 1.9, it is no set of flags.
        if *flags < 256 {
            *flags &= !FLAG_PURGE_ON_FORK;
        }
    }
}

/// Whether its page table is within [`HEAD`]. That ends with two functions of libucs's.
///
/// # Safety
///
/// It must be a cache that nobody is using.
pub(super) unsafe fn has_its_table_in_the_head(rcache: Rcache, libucs: &Object) -> bool {
    // SAFETY: It is at least that long.
    let words = unsafe { slice::from_raw_parts(rcache as *const usize, HEAD / size_of::<usize>()) };
    words
        .windows(2)
        .any(|pair| pair.iter().all(|&word| libucs.span.contains(&word) && is_code(word)))
}

/// # Safety
///
/// The region must be alive for `'a`.
pub(super) unsafe fn words<'a>(region: usize) -> &'a [AtomicU32; REGION] {
    // SAFETY: It is at least that long, and aligned.
    unsafe { &*(region as *const _) }
}

/// Which of [`words`] is a region's reference count. It takes a reference, and sees which one changes.
///
/// # Safety
///
/// UCX must be waiting for the region's `mem_reg`, so that nobody else has it.
pub(super) unsafe fn find_the_count(
    tools: &Tools,
    rcache: Rcache,
    region: *mut Region,
) -> Option<usize> {
    // SAFETY: Our caller promises that.
    let words = unsafe { words(region.addr()) };
    let before = words.each_ref().map(|word| word.load(Relaxed));
    // SAFETY: As above.
    unsafe { (tools.hold)(rcache, region) };
    (0..REGION)
        .find(|&at| words[at].load(Relaxed) != before[at])
        .inspect(|&at| words[at].store(before[at], Relaxed))
}

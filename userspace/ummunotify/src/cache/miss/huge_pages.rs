//! Keeps idle entries from using up the pool of huge pages.
//!
//! An entry holds its pages for a moment after the program has unmapped them, and a new mapping from an empty
//! pool fails at once. So huge pages are cached only while the pool could replace all of this process's.

use crate::{cache::setup::limits, memory};
use nix::errno::Errno;
use procfs_core::Meminfo;
use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

/// The hull of the entries that a cache has made for huge pages.
pub(in crate::cache) struct HugePages(Mutex<Option<Range<usize>>>);

/// It asks to grow the mapping in place, across the main thread's stack. That fails for any mapping, and
/// only for one of huge pages with `EINVAL`.
fn is_in_huge_pages(page: usize) -> bool {
    // SAFETY: It has no preconditions.
    let (size, stack) = (memory::page_size(), unsafe { libc::getauxval(libc::AT_RANDOM) } as usize);
    let Some(len) = stack.checked_sub(page).filter(|len| *len > 2 * size) else { return false };
    // SAFETY: There is a mapping in its way, so it changes nothing.
    let status = unsafe { libc::syscall(libc::SYS_mremap, page, size, len, 0) };
    Errno::result(status) == Err(Errno::EINVAL)
}

impl HugePages {
    /// It is `None` on a node that has no pool.
    pub(in crate::cache) fn new() -> Option<Self> {
        let pool = limits::read_proc::<Meminfo>("/proc/meminfo")?.hugetlb?;
        (pool > 0).then(|| Self(Mutex::default()))
    }

    /// Is for a range that has just been pinned. If it must not be cached, the error has a range whose entries
    /// must go.
    #[cold]
    pub(super) fn admit(&self, range: &Range<usize>) -> Result<(), Range<usize>> {
        if !is_in_huge_pages(range.start) {
            return Ok(());
        }
        let has_spare_pages = || {
            let node = limits::read_proc::<Meminfo>("/proc/meminfo")?;
            let spare =
                node.hugepages_free?.checked_sub(node.hugepages_rsvd?)? * node.hugepagesize?;
            Some(spare >= limits::status()?.hugetlbpages? << 10)
        };
        let (may_stay, mut hull) = (
            has_spare_pages() == Some(true),
            self.0.lock().unwrap_or_else(PoisonError::into_inner),
        );
        let all = hull
            .take()
            .map_or(range.clone(), |it| it.start.min(range.start)..it.end.max(range.end));
        *hull = may_stay.then(|| all.clone());
        may_stay.then_some(()).ok_or(all)
    }
}

//! What a post reads of the table of [checked](super::checked) pins, without the lock.
//!
//! It may take in pages that are not suspect, but never leaves one out. It grows only during a drain, and
//! until that has ended, posts wait for the lock.

use super::Registration;
use crate::host::page_size;
use rangemap::RangeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The pins that have suspect pages, and whose lkeys have one hash.
#[derive(Default)]
struct Bucket {
    pins: AtomicUsize,
    /// All of those pages lie between these two of the device's addresses. With none, `end` is 0.
    start: AtomicUsize,
    end: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Summary {
    buckets: [Bucket; 32],
    /// Whether some pages are suspect, and nothing has changed in the table since a post last saw that.
    pub(crate) is_caught_up: AtomicBool,
    has_had_suspects: AtomicBool,
}

impl Summary {
    #[inline(always)]
    fn bucket(&self, lkey: u32) -> &Bucket {
        &self.buckets[(lkey.wrapping_mul(0x9e37_79b9) >> 27) as usize]
    }

    #[inline(always)]
    pub(crate) fn may_be_suspect(&self, lkey: u32) -> bool {
        self.bucket(lkey).pins.load(Relaxed) != 0
    }

    /// Whether a post over `len` bytes at `iova` may use a suspect page.
    #[inline(always)]
    pub(crate) fn may_touch(&self, lkey: u32, iova: usize, len: usize) -> bool {
        let Bucket { start, end, .. } = self.bucket(lkey);
        let last = iova.wrapping_add(len).wrapping_sub(1);
        iova < end.load(Relaxed) && start.load(Relaxed) <= last
    }

    #[inline]
    pub(crate) fn has_had_suspects(&self) -> bool {
        self.has_had_suspects.load(Relaxed)
    }

    pub(crate) fn has_suspects(&self) -> bool {
        self.buckets.iter().any(|bucket| bucket.pins.load(Relaxed) != 0)
    }

    /// Hears of a pin's present `suspects`. The caller must hold the table's lock.
    pub(super) fn update(&self, pin: &Registration, was_suspect: bool, suspects: &RangeSet<usize>) {
        let Bucket { pins, start, end } = self.bucket(pin.key.1);
        match suspects.first().zip(suspects.last()) {
            None if !was_suspect => return,
            None => _ = (pins.fetch_sub(1, Relaxed) == 1).then(|| end.store(0, Relaxed)),
            Some((first, last)) => {
                let [low, high] = match pin.iova == pin.range.start {
                    true => [first.start, last.end].map(|page| page.saturating_mul(page_size())),
                    false => [0, usize::MAX],
                };
                let is_first = pins.fetch_add(usize::from(!was_suspect), Relaxed) == 0;
                start.store(if is_first { low } else { low.min(start.load(Relaxed)) }, Relaxed);
                end.fetch_max(high, Relaxed);
            }
        }
        self.has_had_suspects.store(true, Relaxed);
        self.is_caught_up.store(false, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_covers_the_suspect_pages_of_all_pins_with_one_hash() {
        let (summary, page) = (Summary::default(), page_size());
        let pin = |iova| Registration {
            record: 0,
            key: (0, 7),
            range: page..9 * page,
            iova,
            is_remote: false,
        };
        let update = |iova, was_suspect, pages: &[usize]| {
            summary.update(&pin(iova), was_suspect, &pages.iter().map(|&at| at..at + 1).collect());
            Vec::from_iter((0..9).filter(|at| summary.may_touch(7, at * page, page)))
        };
        assert_eq!(update(page, false, &[3]), [3]);
        assert!(summary.may_touch(7, 2 * page, page + 1) && !summary.may_touch(8, 3 * page, 1));
        assert_eq!(update(page, false, &[5]), [3, 4, 5]);
        assert_eq!(update(page, true, &[2, 5]), [2, 3, 4, 5]);
        assert!(update(page, true, &[]).contains(&3));
        assert!(update(page, true, &[]).is_empty() && !summary.has_suspects());
        assert_eq!(update(page, false, &[7]), [7]);
        // The device knows this pin's page 3 as its page 2.
        assert!(update(0, false, &[3]).contains(&2));
    }
}

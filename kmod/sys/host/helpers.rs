// SPDX-License-Identifier: GPL-2.0

//! One CPU, and page tables that a test fills in.

use super::{backend::scheduler, page_size, Caller};
use crate::span::Span;
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    marker::PhantomData,
};

/// A page that is not as it started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Page {
    Mapped(u64),
    /// It has no entry, and a fault would find this frame.
    Reclaimed(u64),
    /// It has no entry, and no fault may be made for it.
    Hidden(u64),
    Gone,
}

thread_local! {
    /// By their numbers. Any other page has a frame of its own number.
    pub(crate) static PAGES: RefCell<BTreeMap<usize, Page>> = const { RefCell::new(BTreeMap::new()) };
    /// Whether invalidations come from another process.
    pub(crate) static IS_FOREIGN: Cell<bool> = const { Cell::new(false) };
    pub(crate) static IS_HOUSEKEEPING: Cell<bool> = const { Cell::new(false) };
    pub(crate) static IS_HUGETLB: Cell<bool> = const { Cell::new(false) };
    pub(crate) static IS_COPY_ON_WRITE: Cell<bool> = const { Cell::new(false) };
    /// How many pages have been walked under the spinlock.
    pub(crate) static RECORDED_PAGES: Cell<usize> = const { Cell::new(0) };
    pub(crate) static OWN_CAUSE: Cell<u32> = const { Cell::new(crate::uapi::CAUSE_FAULT) };
    pub(crate) static SIGNALS: Cell<u32> = const { Cell::new(0) };
    pub(crate) static PERIOD: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn page(number: usize) -> Page {
    PAGES.with_borrow(|pages| {
        pages
            .get(&number)
            .copied()
            .unwrap_or(Page::Mapped(number as u64))
    })
}

pub(crate) fn cpu_count() -> usize {
    1
}

pub(crate) fn this_cpu() -> usize {
    0
}

pub(crate) fn budget_period() -> u64 {
    PERIOD.get()
}

pub(crate) fn is_housekeeping() -> bool {
    IS_HOUSEKEEPING.get()
}

pub(crate) fn own_cause(_address: usize, _span: Span) -> u32 {
    OWN_CAUSE.get()
}

pub(crate) const THREAD: u32 = 77;

pub(crate) fn signal_caller() -> u32 {
    SIGNALS.set(SIGNALS.get() + 1);
    THREAD
}

pub(crate) struct Key;

impl Key {
    pub(crate) fn random() -> Self {
        Self
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PageTables<'a> {
    /// Whether other tasks can run during a walk.
    is_unlocked: bool,
    lifetime: PhantomData<&'a ()>,
}

impl PageTables<'_> {
    pub(crate) fn are_foreign(self) -> bool {
        IS_FOREIGN.get()
    }

    pub(crate) fn digest(self, _key: &Key, start: usize, pages: usize) -> Option<u64> {
        let (first, mut hasher) = (start / page_size(), DefaultHasher::new());
        assert!(pages > 0 && first % 512 + pages <= 512);
        for number in first..first + pages {
            let Page::Mapped(frame) = page(number) else {
                return None;
            };
            (number, frame).hash(&mut hasher);
        }
        if self.is_unlocked {
            scheduler::pause(scheduler::Pause::Unlocked);
        } else {
            RECORDED_PAGES.set(RECORDED_PAGES.get() + pages);
        }
        Some(hasher.finish())
    }
}

impl Caller<'_> {
    pub(crate) fn tables(&self) -> PageTables<'_> {
        PageTables {
            is_unlocked: true,
            lifetime: PhantomData,
        }
    }

    pub(crate) fn hash_pages(&self, key: &Key, start: usize, hashes: &mut [u64]) -> usize {
        let pages = hashes.iter_mut().zip((start..).step_by(page_size()));
        let hashed =
            |(hash, at): (&mut u64, _)| self.tables().digest(key, at, 1).map(|it| *hash = it);
        pages.map_while(hashed).count()
    }

    pub(crate) fn find_absent_page(&self, start: usize, pages: usize) -> bool {
        (start / page_size()..start / page_size() + pages).any(|number| {
            if let Page::Reclaimed(frame) = page(number) {
                PAGES.with_borrow_mut(|pages| pages.insert(number, Page::Mapped(frame)));
            }
            page(number) == Page::Gone
        })
    }

    pub(crate) fn is_copy_on_write(&self, _start: usize, _pages: usize) -> bool {
        IS_COPY_ON_WRITE.get()
    }

    pub(crate) fn has_hugetlb(&self, _first: usize, _last: usize) -> bool {
        IS_HUGETLB.get()
    }
}

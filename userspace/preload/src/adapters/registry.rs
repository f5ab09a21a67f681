//! Finds our record of a foreign cache from an address in that cache, at the speed of a hit.

use std::{
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

const SLOTS: usize = 64;

pub(super) trait Record: Sync + Send + 'static {
    fn is_at(&self, address: usize) -> bool;
}

/// A record is never freed, so that lookups need no lock.
pub(super) struct Registry<T> {
    all: boxcar::Vec<T>,
    /// The record that was last found for an address of each class.
    recent: [AtomicPtr<T>; SLOTS],
}

impl<T: Record> Registry<T> {
    pub(super) const fn new() -> Self {
        Self { all: boxcar::Vec::new(), recent: [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS] }
    }

    pub(super) fn add(&self, record: T) -> &T {
        &self.all[self.all.push(record)]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.all.iter().map(|(_, record)| record)
    }

    #[inline(always)]
    fn slot(&self, address: usize) -> &AtomicPtr<T> {
        &self.recent[(address >> 7) % SLOTS]
    }

    /// The record, if [`Self::find`] has found it lately.
    #[inline(always)]
    pub(super) fn recent(&self, address: usize) -> Option<&T> {
        // SAFETY: It is null, or points into `all`, whose elements never move.
        unsafe { self.slot(address).load(Ordering::Acquire).as_ref() }
            .filter(|it| it.is_at(address))
    }

    pub(super) fn find(&self, address: usize) -> Option<&T> {
        self.recent(address).or_else(|| {
            let record = self.iter().find(|record| record.is_at(address))?;
            self.slot(address).store(ptr::from_ref(record).cast_mut(), Ordering::Release);
            Some(record)
        })
    }
}

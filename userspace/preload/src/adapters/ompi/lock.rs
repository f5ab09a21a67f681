//! A readers' and writer's lock whose readers pay one atomic addition each way, and nothing else.
//!
//! Each hit takes it twice, and the standard library's costs twice as much.

use crate::host::lock;
use std::{
    sync::{
        atomic::{AtomicU32, Ordering},
        Mutex,
    },
    thread,
    time::Duration,
};

const ALONE: u32 = 1 << 31;

pub(super) struct ReadWriteLock {
    /// How many threads share it or are trying to, and [`ALONE`].
    sharers: AtomicU32,
    /// Held for as long as that bit is set, so that the others have something to sleep on.
    writer: Mutex<()>,
}

pub(super) struct Share<'a>(&'a AtomicU32);

impl Drop for Share<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

impl ReadWriteLock {
    pub(super) const fn new() -> Self {
        Self { sharers: AtomicU32::new(0), writer: Mutex::new(()) }
    }

    #[inline(always)]
    pub(super) fn try_share(&self) -> Option<Share<'_>> {
        let is_free = self.sharers.fetch_add(1, Ordering::Acquire) & ALONE == 0;
        is_free.then_some(Share(&self.sharers))
    }

    pub(super) fn share(&self) -> Share<'_> {
        self.try_share().unwrap_or_else(|| {
            let _no_writer = lock(&self.writer);
            self.sharers.fetch_add(1, Ordering::Acquire);
            Share(&self.sharers)
        })
    }

    pub(super) fn alone<R>(&self, work: impl FnOnce() -> R) -> R {
        let _writer = lock(&self.writer);
        self.sharers.fetch_add(ALONE, Ordering::Relaxed);
        // A hit is soon over, and a pin can take milliseconds.
        for tries in (0..).take_while(|_| self.sharers.load(Ordering::Acquire) != ALONE) {
            match tries {
                0..100u64 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(50)),
            }
        }
        let result = work();
        self.sharers.fetch_sub(ALONE, Ordering::Release);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_waits_for_the_sharers_and_then_keeps_them_out() {
        let (lock, stage) = (ReadWriteLock::new(), AtomicU32::new(0));
        thread::scope(|scope| {
            let share = lock.share();
            scope.spawn(|| lock.alone(|| assert_eq!(stage.swap(2, Ordering::Relaxed), 1)));
            while lock.try_share().is_some() {}
            stage.store(1, Ordering::Relaxed);
            drop(share);
            let _again = lock.share();
            assert_eq!(stage.load(Ordering::Relaxed), 2);
        });
    }
}

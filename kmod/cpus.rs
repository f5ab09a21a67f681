// SPDX-License-Identifier: GPL-2.0

//! What the notifiers of all files record together. Each CPU has its own part, so that jobs on two
//! CPUs do not write to one cache line. There is one of these for the module.

use crate::{
    sys::{self, Result, Slice},
    tally::{Tallies, Tally},
};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// A count that starts again at each tick. A race can lose a little of it.
#[derive(Default)]
pub(crate) struct Meter {
    count: AtomicUsize,
    tick: AtomicU64,
}

impl Meter {
    /// Returns the new count.
    pub(crate) fn add(&self, amount: usize) -> usize {
        let now = sys::tick();
        let is_current = self.tick.load(Relaxed) == now;
        let before = if is_current {
            self.count.load(Relaxed)
        } else {
            0
        };
        let count = before.saturating_add(amount);
        self.tick.store(now, Relaxed);
        self.count.store(count, Relaxed);
        count
    }
}

/// A task can move at any time, which only makes it use another's for a moment.
#[derive(Default)]
struct Cpu {
    tallies: Tallies,
    /// The work that it has done for other processes' files.
    spent: Meter,
    _padding: [u64; 10],
}

pub(crate) struct Cpus(Slice<Cpu>);

impl Cpus {
    pub(crate) fn new() -> Result<Self> {
        sys::defaults(sys::cpu_count()).map(Self)
    }

    /// A file always counts on the CPU that opened it, which is cheaper than asking for this one.
    #[inline]
    pub(crate) fn count(&self, cpu: usize, tally: Tally) {
        self.0.get(cpu).inspect(|cpu| cpu.tallies.add(tally));
    }

    /// The count of all files since the module was loaded.
    pub(crate) fn total(&self, tally: Tally) -> u64 {
        let counts = self.0.iter().map(|cpu| cpu.tallies.get(tally));
        counts.fold(0, u64::wrapping_add)
    }

    /// Adds to the work that this CPU has done for other processes' files during this tick, and
    /// returns that.
    pub(crate) fn spend(&self, work: usize) -> usize {
        let cpu = self.0.get(sys::this_cpu());
        cpu.map_or(0, |cpu| cpu.spent.add(work))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What the notifiers of all files record together. Each CPU has its own part, so that jobs on two
//! CPUs do not write to one cache line. There is one of these for the module.

use crate::{
    sys::{self, Result, Slice},
    tally::{Tallies, Tally},
};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// A task can move at any time, which only makes it use another's for a moment.
#[derive(Default)]
struct Cpu {
    tallies: Tallies,
    /// The work that it has done for other processes' files during `tick`.
    spent: AtomicUsize,
    tick: AtomicU64,
    _padding: [u64; 10],
}

pub(crate) struct Cpus(Slice<Cpu>);

impl Cpus {
    pub(crate) fn new() -> Result<Self> {
        sys::defaults(sys::cpu_count()).map(Self)
    }

    #[inline]
    fn here(&self) -> Option<&Cpu> {
        self.0.get(sys::this_cpu())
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

    /// How much work this CPU has done for other processes' files during this tick.
    pub(crate) fn spent(&self) -> usize {
        let (Some(cpu), now) = (self.here(), sys::tick()) else {
            return 0;
        };
        if cpu.tick.load(Relaxed) != now {
            cpu.tick.store(now, Relaxed);
            cpu.spent.store(0, Relaxed);
        }
        cpu.spent.load(Relaxed)
    }

    pub(crate) fn spend(&self, work: usize) {
        self.here().map(|cpu| cpu.spent.fetch_add(work, Relaxed));
    }
}

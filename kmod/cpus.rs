// SPDX-License-Identifier: GPL-2.0

//! What the notifiers of all address spaces record together. Each CPU has its own part, so that jobs
//! on two CPUs do not write to one cache line. There is one of these for the module.

use crate::{
    budget::Budget,
    counts::{Count, Counts},
    sys::{self, Result, Slice},
};

/// A task can move at any time, which only makes it use another's for a moment.
#[derive(Default)]
struct Cpu {
    counts: Counts,
    /// For invalidations of other address spaces than the calling task's.
    budget: Budget,
    _padding: [u64; 10],
}

pub(crate) struct Cpus(Slice<Cpu>);

impl Cpus {
    pub(crate) fn new() -> Result<Self> {
        sys::defaults(sys::cpu_count()).map(Self)
    }

    /// An address space always counts on one CPU, which is cheaper than asking for this one.
    #[inline]
    pub(crate) fn count(&self, cpu: usize, kind: Count) {
        self.0.get(cpu).inspect(|cpu| cpu.counts.add(kind));
    }

    /// The count of all files since the module was loaded.
    pub(crate) fn total(&self, kind: Count) -> u64 {
        let counts = self.0.iter().map(|cpu| cpu.counts.get(kind));
        counts.fold(0, u64::wrapping_add)
    }

    pub(crate) fn budget(&self) -> Option<&Budget> {
        self.0.get(sys::this_cpu()).map(|cpu| &cpu.budget)
    }
}

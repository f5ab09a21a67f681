//! The buffers, the keys, and the clock that every measure uses.

use crate::peers::Peer;
use std::{ops::Range, time::Instant};
use vm_tests::{huge_size, memory::*, page_size};

/// Buffers of one size, with a page between each two so that no cache merges them.
pub struct Buffers {
    memory: Mapping,
    pub count: usize,
    size: usize,
}

impl Buffers {
    /// Memory that is never touched, for a backend that does nothing.
    pub fn imaginary(count: usize, size: usize) -> Self {
        let memory = Mapping::reserve(count * (size + page_size()), huge_size());
        protect(memory.range(), libc::PROT_READ).unwrap();
        Self { memory, count, size }
    }

    pub fn real(count: usize, size: usize) -> Self {
        Self { memory: Mapping::pages(count * (size + page_size()) / page_size()), count, size }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Range<usize> {
        let start = self.memory.start + index * (self.size + page_size());
        start..start + self.size
    }

    pub fn fill(&self, peer: &impl Peer) {
        (0..self.count).for_each(|index| peer.get_and_drop(self.get(index)));
    }

    /// A fixed random sequence of whole buffers. It takes only every `lanes`th buffer, from number `lane`.
    pub fn keys(&self, count: usize, lane: usize, lanes: usize) -> Keys {
        let mut rng = fastrand::Rng::with_seed(1);
        let start = |_| self.get(rng.usize(..self.count / lanes) * lanes + lane).start;
        Keys { starts: (0..count).map(start).collect(), len: self.size }
    }
}

/// Made beforehand, so that the timed loop is little but the cache.
pub struct Keys {
    pub starts: Vec<usize>,
    pub len: usize,
}

impl Keys {
    /// Nanoseconds per key, the loop included.
    #[inline(never)]
    pub fn hits(&self, peer: &impl Peer) -> f64 {
        let len = self.len;
        let lap = || self.starts.iter().for_each(|&start| peer.get_and_drop(start..start + len));
        cost(1, lap) / self.starts.len() as f64
    }
}

/// Nanoseconds per call. Under `ICOUNT=1` those are instructions.
#[inline(always)]
pub fn cost(calls: usize, mut call: impl FnMut()) -> f64 {
    let began = Instant::now();
    (0..calls).for_each(|_| call());
    began.elapsed().as_nanos() as f64 / calls as f64
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The median of nine batches, which leaves out warming up and most timer interrupts.
#[inline(always)]
pub fn typical(calls: usize, mut call: impl FnMut()) -> f64 {
    median((0..9).map(|_| cost(calls, &mut call)).collect())
}

/// The least of so many single calls.
#[inline(always)]
pub fn least(calls: usize, mut call: impl FnMut()) -> f64 {
    (0..calls).map(|_| cost(1, &mut call)).fold(f64::MAX, f64::min)
}

/// The median of eleven rounds of each, interleaved so that noise falls on all alike.
pub fn compare<const N: usize>(contenders: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..11).map(|_| contenders.map(|run| run())).collect();
    std::array::from_fn(|index| median(rounds.iter().map(|round| round[index]).collect()))
}

pub fn table(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

/// Runs `body` in a process of its own, since the peers patch libc and a notifier is for good.
pub fn apart<const N: usize>(body: impl FnOnce() -> [f64; N]) -> [f64; N] {
    let results = Mapping::new(Kind::Memfd, page_size());
    vm_tests::process::in_child(|| {
        (0..)
            .zip(body())
            .for_each(|(index, value)| store(results.start + 8 * index, value.to_bits()));
    });
    std::array::from_fn(|index| f64::from_bits(load(results.start + 8 * index)))
}

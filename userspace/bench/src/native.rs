//! The hit path on the host's own CPU, with an ordinary page standing in for the counter.

use crate::{
    peers::{ours, NoOp, Peer, Ucx},
    workload::{compare, cost, table, Buffers},
};
use std::sync::{
    atomic::{AtomicU64, Ordering},
    Barrier,
};
use ummunotify::{Cache, Simulator};
use vm_tests::page_size;

const CALLS: usize = 1_000_000;

fn cache() -> Cache<NoOp> {
    ours(NoOp, usize::MAX).monitor(Simulator::new().unwrap().1).build().unwrap()
}

/// Millions of hits a second, from a thread for each of `peers`, on alternate buffers.
fn throughput(peers: &[&(impl Peer + Sync)], buffers: &Buffers) -> f64 {
    let barrier = Barrier::new(peers.len());
    std::thread::scope(|scope| {
        let spawn = |(lane, peer): (usize, _)| {
            let barrier = &barrier;
            scope.spawn(move || {
                let keys = buffers.keys(CALLS, lane, 2);
                barrier.wait();
                keys.hits(peer)
            })
        };
        let threads: Vec<_> = peers.iter().copied().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| 1e3 / thread.join().unwrap()).sum()
    })
}

pub fn run() {
    crate::hit_costs::natively();
    table(
        "Hits by the number of entries (native ns)",
        &["entries", "thread-safe", "UCX's public call", "UCX / ours"],
    );
    for (name, count) in [("1", 1), ("100,000", 100_000), ("1,000,000", 1_000_000)] {
        let (buffers, cache, ucx) =
            (Buffers::imaginary(count, page_size()), cache(), Ucx::new(NoOp, usize::MAX));
        buffers.fill(&cache);
        buffers.fill(&ucx);
        let keys = buffers.keys(CALLS, 0, 1);
        let [we, they] = compare([&|| keys.hits(&cache), &|| keys.hits(&ucx)]);
        assert_eq!(cache.stats().misses, count as u64, "every timed get was a hit");
        println!("| {name} | {we:.1} | {they:.1} | {:.1}× |", they / we);
    }
    let word = AtomicU64::new(0);
    let update = || _ = std::hint::black_box(&word).fetch_add(1, Ordering::AcqRel);
    let [floor] = compare([&|| 2.0 * cost(CALLS, update)]);
    println!("\nTwo atomic updates alone: {floor:.1} ns.");

    let buffers = Buffers::imaginary(1000, page_size());
    let (one, other, ucx) = (cache(), cache(), Ucx::new(NoOp, usize::MAX));
    [&one, &other].into_iter().for_each(|cache| buffers.fill(cache));
    buffers.fill(&ucx);
    let rates = compare([
        &|| throughput(&[&one], &buffers),
        &|| throughput(&[&one, &other], &buffers),
        &|| throughput(&[&one, &one], &buffers),
        &|| throughput(&[&ucx, &ucx], &buffers),
    ]);
    table("Hits on separate entries, native", &["set-up", "million hits/s", "of the limit"]);
    let names = [
        "1 thread",
        "2 threads, a cache each (the limit)",
        "2 threads, one cache",
        "2 threads, UCX",
    ];
    for (name, rate) in names.into_iter().zip(rates) {
        println!("| {name} | {rate:.1} | {:.2} |", rate / rates[1]);
    }
}

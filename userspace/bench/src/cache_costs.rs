//! The caches, in instructions, with the real module and Soft-RoCE.

use crate::{
    peers::{bare, ours, soft_roce, Fabric, NoOp, Peer, Ucx},
    workload::{apart, compare, cost, table, typical, Buffers},
};
use std::{hint::black_box, io::Write, ops::Range, path::Path};
use vm_tests::{page_size, system};

/// Instructions for a hit, with the few of the loop around it.
fn hit(peer: &impl Peer, buffers: &Buffers) -> f64 {
    buffers.fill(peer);
    let keys = buffers.keys(1000, false, 0, 1);
    compare([&|| keys.hits(peer)])[0]
}

/// Instructions for a miss and for a bare registration, of the same 64 KiB buffers in turn.
/// There are more of them than the cache holds, so each miss also evicts.
fn miss(peer: &impl Peer) -> [f64; 2] {
    let (buffers, verbs) = (Buffers::real(64, 64 << 10), soft_roce());
    let lap = |call: &dyn Fn(Range<usize>)| {
        cost(10, || (0..64).for_each(|i| call(buffers.get(i)))) / 64.0
    };
    compare([&|| lap(&|range| peer.get_and_drop(range)), &|| lap(&|range| bare(&verbs, range))])
}

fn row<P: Peer>(name: &str, new: impl Fn(usize) -> P) {
    let [miss, bare] = apart(|| miss(&new(16)));
    let [hit] = apart(|| [hit(&new(2000), &Buffers::real(1000, page_size()))]);
    println!("| {name} | {hit:.0} | {miss:.0} | {bare:.0} | {:.3}× |", miss / bare);
}

pub fn beside_peers() {
    let columns = ["cache", "hit, 1,000 entries", "miss, 64 KiB", "bare", "miss / bare"];
    table("Hit and miss on Soft-RoCE (instructions)", &columns);
    row("ummunotify", |max| ours(soft_roce(), max).build().unwrap());
    row("UCX", |max| Ucx::new(soft_roce(), max));
    row("libfabric, memhooks", |max| Fabric::new("memhooks", max));
    row("libfabric, userfaultfd", |max| Fabric::new("userfaultfd", max));

    let monitor = ummunotify::Monitor::open().unwrap();
    let empty = typical(10_000, || _ = black_box((black_box(&monitor), false).1));
    let check = typical(10_000, || _ = black_box(black_box(&monitor).changed()));
    println!("\n`changed()`: {:.0} instructions.", check - empty);
}

/// Also writes the figures to `data`, for the plot.
pub fn by_size(data: &Path) {
    table("The gain by buffer size (instructions)", &["KiB", "no cache", "hit", "gain"]);
    let mut data = std::fs::File::create(data).unwrap();
    let cache = ours(soft_roce(), 1).build().unwrap();
    for size in (0..8).map(|step| page_size() << (2 * step)) {
        let buffers = Buffers::real(1, size);
        let (uncached, cached) =
            (typical(2, || bare(cache.backend(), buffers.get(0))), hit(&cache, &buffers));
        println!("| {} | {uncached:.0} | {cached:.0} | {:.0}× |", size >> 10, uncached / cached);
        writeln!(data, "{size} {uncached} {cached}").unwrap();
    }
}

pub fn by_count() {
    let columns =
        ["entries", "hit", "miss that evicts", "bytes in the cache", "bytes in the kernel"];
    table("Growth, per entry (instructions, with a backend that does nothing)", &columns);
    for count in [1000, 10_000, 100_000, 1_000_000] {
        let cgroup = system::Cgroup::new(&format!("bench{count}"), 2 << 30);
        let [hit, miss, user, kernel] = apart(|| {
            cgroup.join();
            nix::sys::prctl::set_thp_disable(true).unwrap();
            let usage = || {
                let user = system::number("/proc/self/smaps_rollup", "Anonymous:") << 10;
                [user as f64, cgroup.number("memory.stat", "slab_unreclaimable ") as f64]
            };
            let (cache, mut buffers) = (
                ours(NoOp, count).build().unwrap(),
                Buffers::imaginary(count + 500, 4 * page_size()),
            );
            buffers.count = count;
            let before = usage();
            let hit = hit(&cache, &buffers);
            let after = usage();
            let mut fresh = count..;
            let miss = cost(500, || cache.get_and_drop(buffers.get(fresh.next().unwrap_or(0))));
            std::mem::forget(cache);
            [
                hit,
                miss,
                (after[0] - before[0]) / count as f64,
                (after[1] - before[1]) / count as f64,
            ]
        });
        println!("| {count} | {hit:.0} | {miss:.0} | {user:.0} | {kernel:.0} |");
    }
}

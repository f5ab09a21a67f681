//! The caches, in instructions, with the real module and Soft-RoCE.

use crate::{
    link::Link,
    peers::{bare, ours, soft_roce, Fabric, NoOp, Peer, Ucx, ACCESS},
    workload::{apart, compare, cost, table, typical, Buffers},
};
use std::{
    cell::RefCell, collections::VecDeque, hint::black_box, io::Write, ops::Range, path::Path,
};
use ummunotify::{backend::verbs::Verbs, Access, Backend};
use vm_tests::{page_size, system};

/// How many entries a cache keeps while its misses are measured.
const KEPT: usize = 16;

/// Instructions for a hit, with the few of the loop around it.
fn hit(peer: &impl Peer, buffers: &Buffers) -> f64 {
    buffers.fill(peer);
    let keys = buffers.keys(1000, 0, 1);
    compare([&|| keys.hits(peer)])[0]
}

/// Instructions for a miss and for a bare registration, of the same 64 KiB buffers in turn.
/// There are more of them than the cache holds, so each miss also evicts. The bare side keeps as many
/// registered, so both deregister the oldest.
fn miss(peer: &impl Peer) -> [f64; 2] {
    let (buffers, verbs, kept) =
        (Buffers::real(64, 64 << 10), soft_roce(), RefCell::new(VecDeque::new()));
    let lap = |call: &dyn Fn(Range<usize>)| {
        cost(10, || (0..64).for_each(|i| call(buffers.get(i)))) / 64.0
    };
    let bare = |range| {
        let mut kept = kept.borrow_mut();
        kept.truncate(KEPT - 1);
        kept.push_front(bare(&verbs, range));
    };
    compare([&|| lap(&|range| peer.get_and_drop(range)), &|| lap(&bare)])
}

fn row<P: Peer>(name: &str, new: impl Fn(usize) -> P) {
    let [miss, bare] = apart(|| miss(&new(KEPT)));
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

/// An RDMA write to this process, until it has arrived. It also writes the figures to `data`, for the plot.
pub fn by_size(data: &Path) {
    table("A whole transfer (instructions)", &["KiB", "no cache", "cached", "gain"]);
    let (mut data, mut link) = (std::fs::File::create(data).unwrap(), Link::open().unwrap());
    link.connect(link.endpoint).unwrap();
    let cache = ours(Verbs::new(link.domain.clone()), 1).build().unwrap();
    let link = RefCell::new(link);
    for size in (0..6).map(|step| page_size() << (2 * step)) {
        let buffers = Buffers::real(2, size);
        let (source, target, calls) = (buffers.get(0), buffers.get(1), 1 + (256 << 10) / size);
        // SAFETY: Only the device touches these buffers.
        let inbox = unsafe { cache.backend().register(target.clone(), Access::REMOTE_WRITE) };
        let inbox = inbox.unwrap();
        let send = |lkey| {
            link.borrow_mut().write(source.clone(), lkey, target.start, inbox.rkey()).unwrap()
        };
        let [uncached, cached] = compare([
            &|| cost(calls, || send(bare(cache.backend(), source.clone()).lkey())),
            // SAFETY: As above.
            &|| cost(calls, || send(unsafe { cache.get(source.clone(), ACCESS) }.unwrap().lkey())),
        ]);
        println!("| {} | {uncached:.0} | {cached:.0} | {:.2}× |", size >> 10, uncached / cached);
        writeln!(data, "{size} {uncached} {cached}").unwrap();
    }
}

fn own_bytes() -> f64 {
    (system::number("/proc/self/smaps_rollup", "Anonymous:") << 10) as f64
}

/// Instructions for a miss that evicts, and bytes for each of 1,000 entries.
fn of_size<P: Peer>(size: usize, new: impl Fn(usize) -> P) -> [f64; 2] {
    apart(|| {
        nix::sys::prctl::set_thp_disable(true).unwrap();
        let (buffers, small, large) = (Buffers::imaginary(1000, size), new(KEPT), new(2000));
        let mut next = (0..64).cycle();
        let miss = typical(64, || small.get_and_drop(buffers.get(next.next().unwrap_or(0))));
        let before = own_bytes();
        buffers.fill(&large);
        [miss, (own_bytes() - before) / 1000.0]
    })
}

pub fn large_entries() {
    let columns = ["MiB", "miss", "UCX's miss", "bytes", "UCX's bytes"];
    table("Large entries (instructions, with a backend that does nothing)", &columns);
    for mib in [1, 16, 256, 4096, 40_960] {
        let [miss, bytes] = of_size(mib << 20, |max| ours(NoOp, max).build().unwrap());
        let [their_miss, their_bytes] = of_size(mib << 20, |max| Ucx::new(NoOp, max));
        println!("| {mib} | {miss:.0} | {their_miss:.0} | {bytes:.0} | {their_bytes:.0} |");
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
            let usage =
                || [own_bytes(), cgroup.number("memory.stat", "slab_unreclaimable ") as f64];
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

//! A hit among 1,000 entries, beside UCP's inline path. It runs natively and in the guest.

use crate::{
    peers::{ours, NoOp, Peer, Ucp, Ucx},
    workload::{compare, table, Buffers, Keys},
};
use ummunotify::{Builder, Simulator};
use vm_tests::{page_size, process::sh};

const COUNT: usize = 1000;
const LAYOUTS: [(&str, &str); 4] = [
    ("pages", "one page each"),
    ("mixed", "4 KiB to 8 MiB"),
    ("large", "256 MiB each"),
    ("apart", "one page each, 128 GiB apart"),
];

/// The costs for UCX's public call, UCP's inline path, `Cache` and `LocalCache`.
fn measure(is_mixed: bool, calls: usize, builder: impl Fn() -> Builder<NoOp>) -> [f64; 4] {
    let mut rng = fastrand::Rng::with_seed(1);
    let sizes = [(); COUNT].map(|()| page_size() << if is_mixed { rng.usize(..12) } else { 0 });
    let memory = Buffers::imaginary(1, sizes.iter().map(|size| size + page_size()).sum());
    let mut next = memory.get(0).start;
    let buffers = sizes.map(|size| {
        next += size + page_size();
        next - size..next
    });
    let len = if is_mixed { 64 } else { page_size() };
    let mut key = |_| {
        let buffer = &buffers[rng.usize(..COUNT)];
        rng.usize(buffer.start..=buffer.end - len)
    };
    let keys = Keys { starts: (0..calls).map(&mut key).collect(), len };

    let (ucx, ucp) = (Ucx::new(NoOp, usize::MAX), Ucp::over(&buffers));
    let (shared, local) = (builder().build().unwrap(), builder().build_local().unwrap());
    for buffer in &buffers {
        ucx.get_and_drop(buffer.clone());
        shared.get_and_drop(buffer.clone());
        local.get_and_drop(buffer.clone());
    }
    let costs =
        compare([&|| keys.hits(&ucx), &|| ucp.hits(&keys), &|| keys.hits(&shared), &|| {
            keys.hits(&local)
        }]);
    assert_eq!(
        [shared.stats().misses, local.stats().misses],
        [COUNT as u64; 2],
        "every timed get was a hit"
    );
    costs
}

/// A table of hits from C, and of the same from Rust, where they are inlined.
fn tables(how: &str, unit: &str, digits: usize, from_rust: impl Fn(bool) -> [f64; 4]) {
    let columns = ["buffers", "thread-safe", "one thread", Ucp::name(), "UCP / one thread"];
    table(&format!("A hit from C, among 1,000 entries ({unit})"), &columns);
    for (layout, name) in LAYOUTS {
        let output =
            sh(&format!("LD_LIBRARY_PATH=$STAGE/release/lib $STAGE/bin/c-hits {how} {layout}"));
        let costs = Vec::from_iter(output.lines().map(|line| line.parse::<f64>().unwrap()));
        let cells = Vec::from_iter(costs.iter().map(|cost| format!("{cost:.digits$}")));
        println!("| {name} | {} | {:.1}× |", cells.join(" | "), costs[2] / costs[1]);
    }
    let columns = ["buffers", "UCX's public call", Ucp::name(), "thread-safe", "one thread"];
    table(&format!("Independent hits from Rust ({unit})"), &columns);
    for (is_mixed, (_, name)) in [false, true].into_iter().zip(LAYOUTS) {
        println!(
            "| {name} | {} |",
            from_rust(is_mixed).map(|cost| format!("{cost:.digits$}")).join(" | ")
        );
    }
}

pub fn in_instructions() {
    tables("counted", "instructions", 0, |is_mixed| {
        measure(is_mixed, 5000, || ours(NoOp, usize::MAX))
    });
}

pub fn natively() {
    let builder = || ours(NoOp, usize::MAX).monitor(Simulator::new().unwrap().1);
    tables("native", "native ns", 1, |is_mixed| measure(is_mixed, 1_000_000, builder));
}

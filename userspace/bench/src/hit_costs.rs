//! A hit among 1,000 entries, beside UCP's inline path. It runs natively and in the guest.

use crate::{
    peers::{ours, NoOp, Peer, Ucp, Ucx},
    workload::{compare, table, Buffers, Keys},
};
use ummunotify::{Builder, Simulator};
use vm_tests::{page_size, process::sh};

const COUNT: usize = 1000;
const MIXES: [&str; 2] = ["one page each", "64 bytes inside buffers of 4 KiB to 8 MiB"];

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

fn heading(unit: &str, more: &[&str]) {
    let columns = ["buffers", "UCX's public call", Ucp::name(), "thread-safe", "one thread"];
    table(&format!("A hit among 1,000 entries ({unit})"), &[&columns, more].concat());
}

pub fn in_instructions() {
    heading("instructions", &["from C, thread-safe", "from C, one thread"]);
    for (is_mixed, name) in MIXES.iter().enumerate() {
        let costs = measure(is_mixed == 1, 5000, || ours(NoOp, usize::MAX))
            .map(|cost| format!("{cost:.0}"));
        let from_c = [0, 2].map(|flags| {
            sh(&format!("LD_LIBRARY_PATH=$STAGE/release/lib c-hits {flags} {is_mixed}"))
        });
        println!(
            "| {name} | {} | {} | {} |",
            costs.join(" | "),
            from_c[0].trim(),
            from_c[1].trim()
        );
    }
}

pub fn natively() {
    heading("native ns", &["UCP / one thread"]);
    for (is_mixed, name) in MIXES.iter().enumerate() {
        let costs = measure(is_mixed == 1, 1_000_000, || {
            ours(NoOp, usize::MAX).monitor(Simulator::new().unwrap().1)
        });
        println!(
            "| {name} | {} | {:.1}× |",
            costs.map(|cost| format!("{cost:.1}")).join(" | "),
            costs[1] / costs[3]
        );
    }
}

//! What the module costs, in instructions.

use crate::workload::{apart, cost, table, typical};
use std::{hint::black_box, ops::Range};
use vm_tests::{device::*, huge_size, memory::*, page_size, system, userfault::*};

/// Watches every other page of `memory`, under even cookies.
fn watch(memory: &Mapping, count: usize) -> Dev {
    let dev = Dev::with_reasons();
    (0..count).for_each(|index| dev.register(memory.page(2 * index), 2 * index as u64).unwrap());
    dev
}

pub fn register() {
    let null = typical(1000, || _ = black_box(nix::unistd::getppid()));
    let title = format!("REGISTER and UNREGISTER (null system calls, of {null:.0} instructions)");
    table(&title, &["regions", "in turn", "64 of one, then 64 of the other"]);
    for count in [10, 100_000, 1_000_000] {
        let memory = Mapping::reserve(2 * count * page_size(), huge_size());
        let (dev, mut rng) = (watch(&memory, count), fastrand::Rng::with_seed(1));
        // Both the addresses and the cookies fall among the others, at random.
        let pages: Vec<usize> = (0..64).map(|_| 2 * rng.usize(..count) + 1).collect();
        let in_turn = typical(4, || {
            for &page in &pages {
                dev.register(memory.page(page), page as u64)
                    .and(dev.unregister(page as u64))
                    .unwrap();
            }
        });
        let cookies = || (0..).map(|step| step * 2 * count.div_ceil(64) as u64 + 1).zip(&pages);
        let batched = typical(4, || {
            cookies().for_each(|(cookie, &page)| dev.register(memory.page(page), cookie).unwrap());
            cookies().for_each(|(cookie, _)| dev.unregister(cookie).unwrap());
        });
        println!("| {count} | {:.1} | {:.1} |", in_turn / 64.0 / null, batched / 64.0 / null);
    }
}

const REGIONS: usize = 100_000;

/// Instructions to unmap a page, map it again, touch it, and then call `after`: the mean over
/// the pages with these numbers, since each lies at its own depth in the tree.
fn churn<S>(
    pages: &[usize],
    setup: impl FnOnce(&Mapping) -> S,
    after: impl Fn(&S, Range<usize>),
) -> f64 {
    let [cost] = apart(|| {
        let memory = Mapping::reserve(2 * REGIONS * page_size(), huge_size());
        pages.iter().for_each(|&page| replace(memory.page(page)));
        let state = setup(&memory);
        let cost_of = |page: Range<usize>| {
            typical(20, || {
                unmap(page.clone());
                replace(page.clone());
                store(page.start, 1);
                after(&state, page.clone());
            })
        };
        let total: f64 = pages.iter().map(|&page| cost_of(memory.page(page))).sum();
        std::mem::forget((state, memory));
        [total / pages.len() as f64]
    });
    cost
}

pub fn unmap_and_remap() {
    let mut rng = fastrand::Rng::with_seed(1);
    let watched: &[usize] = &[(); 32].map(|()| 2 * rng.usize(..REGIONS));
    let unwatched: &[usize] = &Vec::from_iter(watched.iter().map(|page| page + 1));
    let ours = |memory: &Mapping| watch(memory, REGIONS);
    let elsewhere = |_: &Mapping| {
        let other = Mapping::reserve(2 * REGIONS * page_size(), huge_size());
        (ours(&other), other)
    };
    let read = |dev: &Dev, _| {
        let mut events = [Event::default(); 2];
        assert_eq!(dev.read_at(events.as_mut_ptr().addr(), 64), Ok(64));
    };
    // An unmap waits for the reader, and ends the watch, which must then be made again.
    let userfault = |memory: &Mapping| {
        let faults: &Userfault = Box::leak(Box::new(Userfault::for_unmaps().unwrap()));
        watched.iter().for_each(|&page| faults.watch_for_unmap(memory.page(page)).unwrap());
        std::thread::spawn(|| loop {
            faults.wait_for_message().unwrap();
        });
        faults
    };
    let floor = churn(unwatched, |_| (), |(), _| ());
    table("Unmap, map and touch a page, among 100,000 regions", &["page", "instructions", "ratio"]);
    for (name, cost) in [
        ("no device", floor),
        ("unwatched, outside all regions", churn(unwatched, elsewhere, |_, _| ())),
        ("unwatched, between two regions", churn(unwatched, ours, |_, _| ())),
        ("watched, event left pending", churn(watched, ours, |_, _| ())),
        ("watched, event read each time", churn(watched, ours, read)),
        (
            "userfaultfd with a reader thread",
            churn(watched, userfault, |faults, page| faults.watch_for_unmap(page).unwrap()),
        ),
    ] {
        println!("| {name} | {cost:.0} | {:.3}× |", cost / floor);
    }
}

/// Each figure is a whole system call, and so bounds the spinlock's hold within it.
pub fn identical_watches() {
    system::provide_swap();
    let columns = ["hit since the last read", "no watch", "1,000,000 identical watches"];
    table("One shared file page under many watches (instructions)", &columns);
    let [without, with] = [0, 1_000_000].map(|count| {
        let (memory, dev) = (Mapping::new(Kind::Memfd, page_size()), Dev::open());
        (0..count).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
        let reclaim = || {
            store(memory.start, 1);
            let cost = cost(1, || advise(memory.range(), libc::MADV_PAGEOUT).unwrap());
            assert_eq!(frame(memory.start), None, "reclaim took the page");
            cost
        };
        let unmap = || cost(1, || replace(memory.range()));
        [reclaim(), reclaim(), reclaim(), unmap(), unmap()]
    });
    let names = [
        "first reclaim",
        "second reclaim",
        "any later reclaim",
        "first unmap after those",
        "any later unmap",
    ];
    for ((name, without), with) in names.into_iter().zip(without).zip(with) {
        println!("| {name} | {without:.0} | {with:.0} |");
    }
}

//! The longest that a file can hold its spinlock, in instructions.

use crate::workload::{apart, cost, median, table};
use std::ops::Range;
use vm_tests::{device::*, huge_size, memory::*, page_size};

const COUNT: usize = 2_000_000;

/// How many regions an invalidation marks by itself, and a `read` for each hold.
const MOST_MARKS: usize = 1024;
const SEARCHES: usize = 16;

/// The inverse of the multiplier by which the module turns a cookie into a path in its trees.
const UNSCRAMBLE: u64 = 0xf1de_83e1_9937_733d;

/// Discards the range twice, and then unmaps it. Each call finds the budget renewed.
fn invalidations(range: &Range<usize>) -> [f64; 3] {
    let flags = ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    let unmap = || map(range.clone(), libc::PROT_NONE, flags, None).map(drop).unwrap();
    let discard = || discard(range.clone());
    [&discard as &dyn Fn(), &discard, &unmap].map(|call| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        cost(1, call)
    })
}

/// Each figure is a whole system call less the same with no region, and so bounds the hold within.
/// A timer's interrupt can fall into any one call, so it is the median of three processes.
fn row(name: &str, target: &Range<usize>, fill: impl Fn(&Dev)) {
    let measure = || {
        // The first round pays for the child's first touch of our code.
        let ([_, floor], dev) = ([invalidations(target), invalidations(target)], Dev::open());
        fill(&dev);
        let costs = invalidations(target);
        let counter = dev.info("counter") as f64;
        [costs[0] - floor[0], costs[1] - floor[1], costs[2] - floor[2], counter]
    };
    let tries = [(); 3].map(|()| apart(measure));
    let [first, second, unmap, counter] =
        std::array::from_fn(|at| median(tries.iter().map(|costs| costs[at]).collect()));
    let is_exact = if counter == MOST_MARKS as f64 { "yes" } else { "no" };
    println!("| {name} | {first:.0} | {second:.0} | {unmap:.0} | {is_exact} |");
}

/// Makes the tree as deep as it can be: it forks at every bit of `page`'s start and of a cookie's
/// path. `count` regions overlap `page`, and most end in no order, so sorting them takes long.
fn deepest(dev: &Dev, page: &Range<usize>, count: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    let paths = (count.ilog2() + 1..64).map(|bit| 1 << bit);
    let forks = (0..=page.start.ilog2()).map(|bit| page.start ^ (1 << bit)).zip(1..);
    let ties = paths.chain(1..).map(|path| (page.start, UNSCRAMBLE.wrapping_mul(path)));
    let (mut regions, mut overlaps) = (forks.chain(ties), 0);
    while let Some((start, cookie)) = regions.next().filter(|_| overlaps < count) {
        // The forks end last, so that they stay on top.
        let is_fork = start != page.start || overlaps < 128;
        let end = if is_fork { usize::MAX } else { page.end + rng.usize(..1 << 30) };
        dev.register(start..end, cookie).unwrap();
        overlaps += usize::from(start < page.end);
    }
}

pub fn run() {
    let columns = ["regions", "first discard", "second", "then an unmap", "exact"];
    table("The worst invalidations (instructions added)", &columns);
    let memory = Mapping::reserve(2 * COUNT * page_size(), huge_size());
    let (all, middle) = (memory.range(), memory.page(COUNT));
    let scattered = |n: usize| {
        let is_long = n % (COUNT / MOST_MARKS + 1) == 0;
        memory.page(n).start..if is_long { middle.end } else { memory.page(n).end }
    };
    type Shape<'a> = &'a dyn Fn(usize) -> Range<usize>;
    let shapes: [(&str, &Range<usize>, Shape<'_>); 4] = [
        ("2,000,000 distinct, all invalidated", &all, &|n| memory.page(2 * n)),
        ("2,000,000 identical", &middle, &|_| middle.clone()),
        ("2,000,000 nested", &middle, &|n| memory.span(n..2 * COUNT - n)),
        ("1,024 invalidated, scattered among 2,000,000", &middle, &scattered),
    ];
    for (name, target, shape) in shapes {
        row(name, target, |dev| (0..COUNT).for_each(|n| dev.register(shape(n), n as u64).unwrap()));
    }
    row("1,024 invalidated, in the deepest tree", &middle, |dev| deepest(dev, &middle, MOST_MARKS));

    let [hold] = apart(|| {
        let (dev, count) = (Dev::open(), 16 * MOST_MARKS);
        deepest(&dev, &middle, count);
        discard(middle.clone());
        // It finishes the whole scan before it returns an event.
        let mut event = Event::default();
        let read = cost(1, || _ = dev.read_at((&raw mut event).addr(), 32).unwrap());
        [read / (count / SEARCHES) as f64]
    });
    println!("\nA read that finishes a large invalidation there: {hold:.0} for each hold.");
}

//! What the module costs, in instructions.

use crate::workload::{apart, cost, least, table, typical};
use std::{hint::black_box, ops::Range, ptr, sync::LazyLock};
use vm_tests::{device::*, huge_size, memory::*, page_size, process::*, system, userfault::*};

/// Watches every other page of `memory`, under even cookies.
fn watch(dev: &Dev, memory: &Mapping, count: usize, flags: u32) {
    for page in (0..count).map(|index| 2 * index) {
        dev.request(request(memory.page(page), page as u64, flags)).unwrap();
    }
}

pub fn register() {
    let null = typical(1000, || _ = black_box(nix::unistd::getppid()));
    let title =
        format!("Add a region and drop one (instructions; a null system call is {null:.0})");
    table(&title, &["regions", "in turn", "in one call", "64 of one, then 64 of the other"]);
    for count in [10, 100_000, 1_000_000] {
        let memory = Mapping::reserve(2 * count * page_size(), huge_size());
        let (dev, mut rng) = (Dev::with_features(), fastrand::Rng::with_seed(1));
        watch(&dev, &memory, count, 0);
        // Both the addresses and the cookies fall among the others, at random.
        let pages = [(); 64].map(|()| 2 * rng.usize(..count) + 1);
        let regions = pages.map(|page| request(memory.page(page), page as u64, 0));
        let add = |region: &RegisterIoctl| {
            dev.ioctl(REGISTER_REGION, ptr::from_ref(region).addr()).unwrap()
        };
        let remove = |region: &RegisterIoctl| {
            dev.ioctl(UNREGISTER_REGION, ptr::from_ref(&region.user_cookie).addr()).unwrap();
        };
        let in_turn = typical(4, || {
            for region in &regions {
                add(region);
                remove(region);
            }
        });
        let mut old = u64::MAX;
        let in_one_call = typical(4, || {
            for &region in &regions {
                dev.replace(old, region).unwrap();
                old = region.user_cookie;
            }
        });
        dev.unregister(old).unwrap();
        let batch: [_; 64] = std::array::from_fn(|at| RegisterIoctl {
            user_cookie: (at * 2 * count.div_ceil(64) + 1) as u64,
            ..regions[at]
        });
        let batched = typical(4, || {
            batch.iter().for_each(add);
            batch.iter().for_each(remove);
        });
        let costs = [in_turn, in_one_call, batched].map(|cost| format!("{:.0}", cost / 64.0));
        println!("| {count} | {} |", costs.join(" | "));
    }
}

const REGIONS: usize = 100_000;

/// The file has no notifier until something is registered on it.
struct Scene {
    memory: Mapping,
    elsewhere: Mapping,
    dev: Dev,
}

impl Scene {
    /// Instructions to unmap a page, map it again, touch it, and then call `after`: the mean over
    /// the pages with these numbers, since each lies at its own depth in the tree.
    fn churn(&self, pages: &[usize], after: impl Fn(&Self, Range<usize>)) -> f64 {
        // Most cycles cost exactly this, and the others also refill one of the kernel's caches.
        let cost_of = |page: Range<usize>| {
            least(60, || {
                unmap(page.clone());
                replace(page.clone());
                store(page.start, 1);
                after(self, page.clone());
            })
        };
        pages.iter().map(|&page| cost_of(self.memory.page(page))).sum::<f64>() / pages.len() as f64
    }
}

/// The costs before `setup` and after it. What the kernel's own part costs differs from one process
/// to the next, so both come from the same.
fn churn(
    pages: &[usize],
    setup: impl FnOnce(&Scene),
    after: impl Fn(&Scene, Range<usize>),
) -> [f64; 2] {
    apart(|| {
        let [memory, elsewhere] = [(); 2].map(|()| Mapping::reserve(1 << 30, huge_size()));
        let scene = Scene { memory, elsewhere, dev: Dev::with_features() };
        pages.iter().for_each(|&page| replace(scene.memory.page(page)));
        // The first pass over new mappings can be cheaper than every later one.
        let [_, floor] = [(); 2].map(|()| scene.churn(pages, |_, _| ()));
        setup(&scene);
        let cost = scene.churn(pages, after);
        std::mem::forget(scene);
        [floor, cost]
    })
}

pub fn unmap_and_remap() {
    let mut rng = fastrand::Rng::with_seed(1);
    let watched: &[usize] = &[(); 32].map(|()| 2 * rng.usize(..REGIONS));
    let unwatched: &[usize] = &Vec::from_iter(watched.iter().map(|page| page + 1));
    let ours = |scene: &Scene| watch(&scene.dev, &scene.memory, REGIONS, 0);
    let one_shots =
        |scene: &Scene| watch(&scene.dev, &scene.memory, REGIONS, REGISTER_FLAG_ONE_SHOT);
    let elsewhere = |scene: &Scene| watch(&scene.dev, &scene.elsewhere, REGIONS, 0);
    let with_a_long_one = |scene: &Scene| {
        ours(scene);
        scene.dev.register(scene.elsewhere.range(), 1).unwrap();
    };
    let read = |scene: &Scene, _| {
        let mut events = [Event::default(); 2];
        assert_eq!(scene.dev.read_at(events.as_mut_ptr().addr(), 64), Ok(64));
    };
    let page_shift = page_size().ilog2();
    let renew = |scene: &Scene, page: Range<usize>| {
        read(scene, page.clone());
        let cookie = ((page.start - scene.memory.start) >> page_shift) as u64;
        scene.dev.request(request(page, cookie, REGISTER_FLAG_ONE_SHOT)).unwrap();
    };
    // An unmap waits for the reader, and ends the watch, which must then be made again.
    static FAULTS: LazyLock<Userfault> = LazyLock::new(|| Userfault::for_unmaps().unwrap());
    let userfault = |scene: &Scene| {
        watched.iter().for_each(|&page| FAULTS.watch_for_unmap(scene.memory.page(page)).unwrap());
        std::thread::spawn(|| loop {
            FAULTS.wait_for_message().unwrap();
        });
    };
    table(
        "Unmap, map and touch a page, among 100,000 regions",
        &["page", "no monitor", "added", "ratio"],
    );
    for (name, [floor, cost]) in [
        ("still with no monitor", churn(unwatched, |_| (), |_, _| ())),
        ("unwatched, outside all regions", churn(unwatched, elsewhere, |_, _| ())),
        ("unwatched, between two regions", churn(unwatched, ours, |_, _| ())),
        ("the same, with one region of 1 GiB", churn(unwatched, with_a_long_one, |_, _| ())),
        ("watched, event left pending", churn(watched, ours, |_, _| ())),
        ("watched, event read, region kept", churn(watched, ours, read)),
        ("watched, event read, and watched anew", churn(watched, one_shots, renew)),
        (
            "userfaultfd with a reader thread, and watched anew",
            churn(watched, userfault, |_, page| FAULTS.watch_for_unmap(page).unwrap()),
        ),
    ] {
        println!("| {name} | {floor:.0} | {:.0} | {:.3}× |", cost - floor, cost / floor);
    }
}

/// How long a process takes to die with as many subscribed files as it may have. Its exit also
/// sleeps for a grace period of some ticks, so a figure is the least of nine.
pub fn many_files() {
    table("Killing a process (instructions)", &["files, each with a region", "until it is reaped"]);
    let kill = |count: u64| {
        let ready = Mapping::new(Kind::Memfd, page_size());
        let child = fork(|| {
            system::allow_descriptors(2 * count + 64);
            let files = Vec::from_iter((0..count).map(|_| Dev::open()));
            files.iter().for_each(|dev| dev.register(ready.range(), 0).unwrap());
            store(ready.start, 1);
            nix::unistd::pause();
        });
        vm_tests::eventually("the files are open", || load(ready.start) == 1);
        let mut child = Some(child);
        cost(1, || child.take().map_or((), Child::kill))
    };
    for count in [0, Dev::open().info("max-files")] {
        println!("| {count} | {:.0} |", (0..9).map(|_| kill(count)).fold(f64::MAX, f64::min));
    }
}

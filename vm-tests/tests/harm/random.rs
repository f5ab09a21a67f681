//! A seeded random tester, against a model of the ABI that allows extra events.

use fastrand::Rng;
use nix::errno::Errno::{EAGAIN, EBADF, EFAULT, EINVAL, ENOTTY};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    panic::{catch_unwind, AssertUnwindSafe},
    sync::Mutex,
};
use vm_tests::{device::*, memory::*, page_size, process::*, system};

const PAGES: usize = 16;

/// A region, and what its next event must cover.
struct Region {
    range: Range<usize>,
    changes: Vec<Range<usize>>,
    reasons: u32,
}

struct Model {
    dev: Dev,
    has_reasons: bool,
    regions: BTreeMap<u64, Region>,
    /// The counter in the latest LAST.
    delivered: u64,
}

impl Model {
    fn open(rng: &mut Rng) -> Self {
        let has_reasons = rng.bool();
        let dev = if has_reasons { Dev::with_reasons() } else { Dev::open() };
        Self { dev, has_reasons, regions: BTreeMap::new(), delivered: 0 }
    }

    fn must_report(&self) -> bool {
        self.regions.values().any(|region| !region.changes.is_empty())
    }

    fn register(&mut self, rng: &mut Rng, memory: &Mapping) {
        let start =
            if rng.u8(..20) == 0 { rng.usize(1 << 56..) } else { rng.usize(memory.range()) };
        let end = match rng.u8(..10) {
            0 => start,
            1 => start - 1,
            2 => usize::MAX,
            _ => start.saturating_add(rng.usize(1..4 * page_size())),
        };
        let (cookie, flags) = (rng.u64(..24), u32::from(rng.u8(..10) == 0));
        let valid = start <= end
            && start < 1 << 56
            && !self.regions.contains_key(&cookie)
            && (flags == 0 || !self.has_reasons);
        let request = RegisterIoctl {
            start: start as u64,
            end: end as u64,
            user_cookie: cookie,
            flags,
            reserved: 0,
        };
        assert_eq!(self.dev.request(request), if valid { Ok(()) } else { Err(EINVAL) });
        if valid {
            let range = start..end.max(start + 1);
            self.regions.insert(cookie, Region { range, changes: Vec::new(), reasons: 0 });
        }
    }

    fn invalidate(&mut self, range: Range<usize>, reason: u32) {
        for region in self.regions.values_mut() {
            let part = range.start.max(region.range.start)..range.end.min(region.range.end);
            if !part.is_empty() {
                region.changes.push(part);
                region.reasons |= reason;
            }
        }
    }

    fn read(&mut self, room: usize) {
        let Ok(events) = self.dev.read(room).inspect_err(|errno| assert_eq!(*errno, EAGAIN)) else {
            return assert!(!self.must_report());
        };
        for (index, event) in events.iter().enumerate() {
            if event.kind == EVENT_TYPE_LAST {
                let counter = event.user_cookie_counter;
                assert_eq!((*event, index + 1), (Event::last(counter), events.len()));
                assert!(self.delivered < counter && counter <= self.dev.counter());
                self.delivered = counter;
                return assert!(!self.must_report());
            }
            let region = self.regions.get_mut(&event.user_cookie_counter).expect("a live cookie");
            let range = event.hint_start as usize..event.hint_end as usize;
            let inside = |part: &Range<usize>, whole: &Range<usize>| {
                whole.start <= part.start && part.start < part.end && part.end <= whole.end
            };
            assert!(inside(&range, &region.range));
            assert!(region.changes.iter().all(|change| inside(change, &range)));
            if event.flags & EVENT_FLAG_HINT == 0 {
                assert_eq!(range, region.range);
            } else {
                assert!(region.changes.len() <= 1);
            }
            let reasons = event.flags & !EVENT_FLAG_HINT;
            assert_eq!(reasons != 0, self.has_reasons);
            assert!(!self.has_reasons || reasons & region.reasons == region.reasons);
            (region.changes, region.reasons) = (Vec::new(), 0);
        }
        assert_eq!(events.len(), room, "a read without LAST fills its buffer");
    }

    fn step(&mut self, rng: &mut Rng, memory: &Mapping) {
        let first = rng.usize(..PAGES);
        let pages = memory.span(first..PAGES.min(first + rng.usize(1..5)));
        match rng.u8(..100) {
            0..25 => self.register(rng, memory),
            25..38 => {
                let cookie = rng.u64(..24);
                let expected = self.regions.remove(&cookie).map(drop).ok_or(EINVAL);
                assert_eq!(self.dev.unregister(cookie), expected);
            }
            38..50 => {
                discard(pages.clone());
                self.invalidate(pages, EVENT_FLAG_REPLACED);
            }
            50..62 => {
                replace(pages.clone());
                self.invalidate(pages, EVENT_FLAG_UNMAPPED);
            }
            62..66 => store(pages.start, 1),
            66..68 => {
                protect(pages.clone(), libc::PROT_READ).unwrap();
                protect(pages, READ_WRITE).unwrap();
            }
            68..86 => self.read(rng.usize(1..12)),
            86..90 => {
                assert_eq!(self.dev.read_at(BAD_POINTER, rng.usize(..32)), Err(EINVAL));
                let errno = self.dev.read_at(BAD_POINTER, 64).unwrap_err();
                assert!(errno == EFAULT || (errno == EAGAIN && !self.must_report()));
            }
            90..94 => {
                let command = rng.choice([REGISTER_REGION, UNREGISTER_REGION, 0x5500 + 9]).unwrap();
                let errno = if command == 0x5509 { ENOTTY } else { EFAULT };
                assert_eq!(self.dev.ioctl(command, BAD_POINTER), Err(errno));
            }
            94..97 => {
                let (len, offset) =
                    (rng.usize(1..2 * page_size()), rng.i64(0..2) * page_size() as i64);
                let page =
                    Counter::map(&self.dev.file, len, libc::PROT_READ, libc::MAP_SHARED, offset);
                assert_eq!(page.is_ok(), len <= page_size() && offset == 0);
            }
            97 => assert_eq!(self.dev.info("regions"), self.regions.len() as u64),
            98 if rng.u8(..4) == 0 => in_child(|| assert_eq!(self.dev.read(1), Err(EBADF))),
            99 if rng.bool() => *self = Self::open(rng),
            _ => {}
        }
        // An extra event can come at any moment, so look at the counter on both sides.
        let owed = self.dev.counter() != self.delivered;
        let readable = self.dev.is_readable();
        assert!(owed || !self.must_report());
        assert!(readable == owed || (readable && self.dev.counter() != self.delivered));
    }
}

/// Runs `test` with `SEED` if that is set, and otherwise with each of `seeds`.
fn with_seeds(seeds: Range<u64>, test: impl Fn(u64)) {
    for seed in vm_tests::setting("SEED").map_or(seeds, |seed| seed..seed + 1) {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(seed)));
        assert!(outcome.is_ok(), "failed: repeat it with SEED={seed}");
    }
}

pub fn one_thread(seeds: Range<u64>) {
    with_seeds(seeds, |seed| {
        let (mut rng, memory) = (Rng::with_seed(seed), Mapping::pages(PAGES));
        let mut model = Model::open(&mut rng);
        (0..1000).for_each(|_| model.step(&mut rng, &memory));
    });
}

/// Threads share one file, each with its own page and cookie. Whoever drains, a thread's event
/// must have arrived once its own drain is over, and none may follow its UNREGISTER.
pub fn many_threads(seeds: Range<u64>) {
    const THREADS: usize = 8;
    with_seeds(seeds, |seed| {
        let (memory, dev) = (Mapping::pages(THREADS), Dev::with_reasons());
        let seen = Mutex::new(BTreeSet::new());
        let drain_and_take = |cookie| {
            let mut seen = seen.lock().unwrap();
            seen.extend(dev.cookies());
            seen.remove(&cookie)
        };
        let work = |thread: usize| {
            let (mut rng, page) = (Rng::with_seed(seed << 8 | thread as u64), memory.page(thread));
            let (cookie, mut counter) = (thread as u64, 0);
            for _ in 0..60 {
                // Ranges reach into the neighbours' pages, so that threads wait for each other.
                dev.register(
                    page.start - rng.usize(..page_size())..page.end + rng.usize(..page_size()),
                    cookie,
                )
                .unwrap();
                for _ in 0..rng.u8(..3) {
                    store(page.start, 1);
                    drain_and_take(cookie);
                    [discard, replace][rng.usize(..2)](page.clone());
                    if rng.bool() {
                        assert!(matches!(dev.read_at(BAD_POINTER, 32), Err(EFAULT | EAGAIN)));
                    }
                    assert!(drain_and_take(cookie), "an event was lost");
                    let now = dev.counter();
                    assert!(now >= counter.max(1));
                    counter = now;
                }
                match rng.u8(..40) {
                    0 => in_child(|| assert_eq!(dev.unregister(cookie), Err(EBADF))),
                    1 => Dev::open().register(memory.range(), 0).unwrap(),
                    2 => assert!(dev.info("pending") <= THREADS as u64),
                    _ => {}
                }
                dev.unregister(cookie).unwrap();
                seen.lock().unwrap().remove(&cookie);
                discard(page.clone());
                assert!(!drain_and_take(cookie), "an event followed UNREGISTER");
            }
        };
        std::thread::scope(|scope| (0..THREADS).for_each(|i| _ = scope.spawn(move || work(i))));
        dev.drain();
        assert_eq!((dev.info("regions"), dev.info("pending"), dev.is_readable()), (0, 0, false));
    });
}

/// Threads open, fill and close files over the same pages, so that invalidations are deferred while
/// other files come and go. Each thread must hear of every region over the page that it discards.
pub fn many_files(seeds: Range<u64>) {
    with_seeds(seeds, |seed| {
        let memory = Mapping::shared(4);
        let work = |thread: u64| {
            let mut rng = Rng::with_seed(seed << 8 | thread);
            for _ in 0..3 {
                let (dev, count) = (Dev::with_features(), rng.u64(1..700));
                let (page, flags) =
                    (memory.page(rng.usize(..2)), rng.choice([0, REGISTER_FLAG_CERTAIN]));
                for cookie in 0..count {
                    let range = page.start - rng.usize(..2)..page.end + rng.usize(..page_size());
                    dev.request(request(range, cookie, flags.unwrap())).unwrap();
                }
                stamp(page.start);
                discard(page);
                let kept = rng.u64(..=count);
                (kept..count).for_each(|cookie| dev.unregister(cookie).unwrap());
                assert!(dev.counter() > 0);
                assert!(BTreeSet::from_iter(dev.cookies()).into_iter().eq(0..kept));
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|i| _ = scope.spawn(move || work(i))));
    });
}

#[test]
fn files_of_one_process_come_and_go_and_lose_nothing() {
    many_files(0..3);
}

#[test]
fn one_thread_follows_the_model() {
    one_thread(0..8);
}

#[test]
fn many_threads_keep_the_invariants() {
    many_threads(0..3);
}

#[test]
fn the_module_logs_nothing() {
    let log = system::kernel_log_of(|| one_thread(100..102));
    // The emulator's slowness makes the kernel talk of timers now and then.
    let ours =
        |line: &&String| !["hrtimer", "clocksource", "sched:"].iter().any(|w| line.contains(w));
    assert_eq!(log.iter().find(ours), None);
}

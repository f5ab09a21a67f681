//! Random programs, each beside a model of itself with no cache. Whatever the model can do, it can.
//!
//! These caches reach into each other, so they have a process to themselves.

mod common;

use common::*;
use fastrand::Rng;
use std::{
    collections::BTreeMap,
    ops::Range,
    sync::mpsc::{channel, Receiver, Sender},
    thread::{self, Scope},
    time::{Duration, Instant},
};
use ummunotify::{Access, Cache, Policy, Sharing, Simulator};

enum Order {
    Get { number: usize, range: Range<usize>, access: Access },
    Put { number: usize },
}

/// A thread with a cache of its own, which sleeps between orders.
struct Worker {
    simulator: Simulator,
    orders: Sender<Order>,
    answers: Receiver<ummunotify::Result<usize>>,
}

fn obey<S: Sharing>(
    cache: Cache<Mock, S>,
    orders: Receiver<Order>,
    answers: Sender<ummunotify::Result<usize>>,
) {
    let mut held = BTreeMap::new();
    for order in orders {
        let serial = match order {
            Order::Get { number, range, access } => try_get(&cache, range, access)
                .map(|handle| held.entry(number).or_insert(handle).serial),
            Order::Put { number } => Ok(held.remove(&number).unwrap().serial),
        };
        answers.send(serial).unwrap();
    }
}

impl Worker {
    fn new<'a>(scope: &'a Scope<'a, '_>, mock: Mock, rng: &mut Rng, limits: &Limits) -> Self {
        let (simulator, monitor) = Simulator::new().unwrap();
        let builder = Cache::builder(mock).monitor(monitor).policy(Policy::Required).reaper(true);
        let builder = builder.max_bytes(limits.max_bytes).max_entries(rng.usize(1..200));
        let builder = builder.partial_hits(limits.memlock.is_none());
        let ((orders, inbox), (outbox, answers), is_local) = (channel(), channel(), rng.bool());
        scope.spawn(move || match is_local {
            true => obey(builder.build_local().unwrap(), inbox, outbox),
            false => obey(builder.build().unwrap(), inbox, outbox),
        });
        Self { simulator, orders, answers }
    }

    /// Returns the serial number of the registration.
    fn ask(&self, order: Order) -> ummunotify::Result<usize> {
        self.orders.send(order).unwrap();
        self.answers.recv().unwrap()
    }
}

struct Limits {
    /// Without one there is only a cgroup, in which each cache may add its `max_bytes`.
    memlock: Option<usize>,
    slots: usize,
    max_bytes: usize,
}

struct Held {
    number: usize,
    worker: usize,
    serial: usize,
    pages: Range<usize>,
}

/// Buffers side by side as on a heap, a stream, a sliding window, anywhere, or parts of a few buffers.
fn choose(pattern: u8, rng: &mut Rng, step: usize, size: usize) -> Range<usize> {
    let (start, len) = match pattern {
        0 => (rng.usize(..30) * (size + PAGE), size + PAGE),
        1 => (step % 150 * size, size),
        2 => (step % 150 * (size / 8 + 1), size),
        3 => (rng.usize(..400 * PAGE), 1 + rng.usize(..2 * size)),
        _ if step % 2 == 0 => (step / 2 % 20 * (size + PAGE), size),
        _ => (step / 2 % 20 * (size + PAGE) + rng.usize(..size), 1),
    };
    bytes(start..start + len)
}

fn run<'a>(scope: &'a Scope<'a, '_>, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (budget, longest) = (rng.usize(16..600) * PAGE, rng.usize(8..200) * PAGE);
    let limits = Limits {
        memlock: (rng.u8(..4) > 0).then_some(budget),
        slots: rng.usize(2..60),
        max_bytes: rng.usize(PAGE..2 * budget),
    };
    let read_only = pages(rng.usize(..400)..400).start;
    let check = move |range: &Range<usize>, access: Access| match range {
        range if range.len() > longest => errno(libc::EINVAL),
        range if range.contains(&read_only) && access.contains(Access::WRITE) => {
            errno(libc::EFAULT)
        }
        _ => Ok(()),
    };
    let mock = Mock::limited(limits.memlock.unwrap_or(usize::MAX), limits.slots, check);
    let workers =
        Vec::from_iter((0..=seed % 3).map(|_| Worker::new(scope, mock.clone(), &mut rng, &limits)));

    let (pattern, size) = (rng.u8(..5), rng.usize(1..40 * PAGE));
    let most_held = rng.choice([0, 2, 16, 64]).unwrap();
    let (mut held, mut uncached_bytes) = (Vec::<Held>::new(), 0);
    for step in 0..200 {
        let (range, access) =
            (choose(pattern, &mut rng, step, size), Access::from_bits_truncate(rng.u8(1..12)));
        let (needed, place) = (whole_pages(&range), format!("seed {seed}, step {step}"));
        if rng.u8(..30) == 0 {
            workers.iter().for_each(|worker| worker.simulator.unmap(needed.clone()));
            await_unpinning(&mock, &needed, &held, &place);
        }
        while held.len() > most_held || !held.is_empty() && rng.u8(..3) == 0 {
            let Held { number, worker, .. } = held.swap_remove(rng.usize(..held.len()));
            workers[worker].ask(Order::Put { number }).unwrap();
        }
        let in_use = needed.len() + held.iter().map(|it| it.pages.len()).sum::<usize>();
        if check(&needed, access).is_err() || in_use > budget || held.len() >= limits.slots {
            continue;
        }
        let worker = rng.usize(..workers.len());
        let serial = workers[worker].ask(Order::Get { number: step, range, access });
        uncached_bytes += needed.len();
        held.push(Held { number: step, worker, serial: serial.expect(&place), pages: needed });
        let pinned: usize = mock.alive().iter().map(Range::len).sum();
        assert!(pinned <= in_use + workers.len() * limits.max_bytes, "{place}");
        assert!(mock.log().bytes <= 2 * uncached_bytes, "{place}");
    }
}

/// Nobody calls a cache meanwhile.
fn await_unpinning(mock: &Mock, freed: &Range<usize>, held: &[Held], place: &str) {
    let is_dead = |(serial, range): (&usize, &Range<usize>)| {
        range.start < freed.end
            && freed.start < range.end
            && held.iter().all(|it| it.serial != *serial)
    };
    let began = Instant::now();
    while mock.log().alive.iter().any(is_dead) {
        assert!(began.elapsed() < Duration::from_secs(30), "{place}: freed memory stays pinned");
        thread::sleep(Duration::from_micros(200));
    }
}

#[test]
fn they_succeed_unpin_what_they_free_and_register_at_most_twice_the_bytes() {
    (0..300).for_each(|seed| thread::scope(|scope| run(scope, seed)));
}

//! The ordering guarantee: a pin made after REGISTER, or after a read, is never silently stale.
//!
//! One thread zaps a long range. As soon as that has begun, another goes for its last page.

use crate::{
    calls::{advise, page_size},
    child::isolated,
    has_dropped,
    memory::{Kind, Mapping},
    pin::{Oracle, Pin},
    Observation, Obstacle, Trial,
};
use nix::{
    sched::{sched_getaffinity, sched_setaffinity, CpuSet},
    unistd::Pid,
};
use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};
use ummunotify::{Monitor, WatchOptions};

/// The length of the range that is zapped.
pub const PAGES: usize = 4096;
/// How many times a race must really be entered.
const ROUNDS: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(100);
const THIS_THREAD: Pid = Pid::from_raw(0);

/// A slow invalidation.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Zap {
    DontNeed,
    HolePunch,
}

/// The call that must wait for it.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Racer {
    Register,
    Read,
    /// The read of a certain watch, whose page was pinned before the zap.
    Compare,
}

/// A call against an invalidation.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Race {
    pub name: &'static str,
    pub racer: Racer,
    pub zap: Zap,
}

/// Each call against each invalidation.
pub const RACES: [Race; 6] = [
    Race { name: "register-against-dontneed", racer: Racer::Register, zap: Zap::DontNeed },
    Race { name: "register-against-punch", racer: Racer::Register, zap: Zap::HolePunch },
    Race { name: "read-against-dontneed", racer: Racer::Read, zap: Zap::DontNeed },
    Race { name: "read-against-punch", racer: Racer::Read, zap: Zap::HolePunch },
    Race { name: "compare-against-dontneed", racer: Racer::Compare, zap: Zap::DontNeed },
    Race { name: "compare-against-punch", racer: Racer::Compare, zap: Zap::HolePunch },
];

/// Two CPUs that the caller may use. A zap that is preempted by its racer would hardly race.
pub struct Track([CpuSet; 2]);

impl Track {
    /// Keeps the calling thread on the first from now on.
    pub fn enter() -> Result<Self, Obstacle> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let mut lanes = [CpuSet::new(); 2];
        for lane in &mut lanes {
            lane.set(cpus.next().ok_or(Obstacle::NotOffered("a race needs two CPUs".into()))?)?;
        }
        sched_setaffinity(THIS_THREAD, &lanes[0])?;
        Ok(Self(lanes))
    }

    /// Calls `body` once the zap of `memory` has started. Returns whether it was still under way.
    pub fn during(
        &self,
        zap: Zap,
        memory: &Mapping,
        body: impl FnOnce() -> Result<(), Obstacle>,
    ) -> Result<bool, Obstacle> {
        memory.populate();
        let (sentinel, is_over) = (Monitor::open()?, AtomicBool::new(false));
        sentinel.register(memory.page(0), 0)?;
        thread::scope(|scope| {
            let zapper = scope.spawn(|| {
                let zapped = sched_setaffinity(THIS_THREAD, &self.0[1]).map_err(Into::into);
                let zapped = zapped.and_then(|()| match zap {
                    Zap::DontNeed => Ok(advise(memory.range(), libc::MADV_DONTNEED)?),
                    Zap::HolePunch => memory.punch(),
                });
                is_over.store(true, Ordering::SeqCst);
                zapped
            });
            while !sentinel.changed() && !is_over.load(Ordering::SeqCst) {
                thread::yield_now();
            }
            let was_under_way = !is_over.load(Ordering::SeqCst);
            let was_reported = sentinel.changed();
            body()?;
            zapper.join().map_err(|_| Obstacle::Failed("the zapping thread panicked".into()))??;
            let silence = || Obstacle::Failed("the device did not report the zap at all".into());
            was_reported.then_some(was_under_way).ok_or_else(silence)
        })
    }
}

impl Race {
    /// The memory that it zaps.
    pub fn kind(self) -> Kind {
        match self.zap {
            Zap::DontNeed => Kind::Anonymous,
            Zap::HolePunch => Kind::Memfd,
        }
    }

    /// Runs it in a process of its own.
    pub fn run(self, oracles: &[Oracle]) -> Trial {
        isolated(|| self.run_here(oracles))
    }

    /// Runs it until it has been entered a few times, or has shown a miss. It changes the calling
    /// thread's CPU affinity.
    pub fn run_here(self, oracles: &[Oracle]) -> Trial {
        let (track, monitor) = (Track::enter()?, Monitor::open()?);
        let memory = Mapping::new(self.kind(), PAGES * page_size())?;
        let target = memory.page(PAGES - 1);
        let oracle = Pin::new(oracles, target.clone())?.oracle();
        // The first REGISTER subscribes, which would wait for the zap by itself.
        monitor.register(0..1, 0)?;

        let (began, mut entered) = (Instant::now(), 0);
        while began.elapsed() < TIME_LIMIT {
            let mut pin = Pin::prepare(oracle)?;
            match self.racer {
                Racer::Register => {}
                Racer::Read => monitor.register(target.clone(), 1)?,
                Racer::Compare => {
                    memory.populate();
                    monitor.register_with(target.clone(), 1, WatchOptions::new().certain())?;
                    pin.set(target.clone())?;
                }
            }
            monitor.process(drop)?;
            let mut is_dropped = false;
            entered += usize::from(track.during(self.zap, &memory, || {
                match self.racer {
                    Racer::Register => monitor.register(target.clone(), 1)?,
                    Racer::Read => monitor.process(drop)?,
                    Racer::Compare => return has_dropped(&monitor).map(|has| is_dropped = has),
                }
                Ok(pin.set(target.clone())?)
            })?);
            // Before the check's own store can fire it.
            is_dropped |= self.racer == Racer::Compare && has_dropped(&monitor)?;
            // The kernel flushes TLBs only after it has ended the invalidation. So `vmsplice` can get
            // the shared page of zeros, which the check's own store then replaces, with an event.
            let went_stale = !pin.is_fresh()?;
            let seen =
                Observation { oracle, went_stale, reported: is_dropped || monitor.changed() };
            monitor.deregister(1)?;
            if seen.is_miss() || entered == ROUNDS {
                return Ok(seen);
            }
        }
        Err(Obstacle::NotOffered("the zap was always over before the race began".into()))
    }
}

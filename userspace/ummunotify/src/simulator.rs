//! An in-memory stand-in for the device.

use crate::{
    monitor::device::Device,
    sync::{
        atomic::{AtomicU64, Ordering},
        lock, Mutex, MutexGuard,
    },
    Error, Monitor, Result,
};
use nix::{
    errno::Errno,
    sys::eventfd::{EfdFlags, EventFd},
};
use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};
use ummunotify_uapi as uapi;

/// Feeds a [`Monitor`] by hand, where the module is not loaded.
///
/// It is for tests and benchmarks. It sees no real change to memory, so never pin under it.
///
/// ```
/// let (simulator, monitor) = ummunotify::Simulator::new()?;
/// monitor.register(0x1000..0x3000, 7)?;
/// simulator.unmap(0x2000..0x9000);
/// assert!(monitor.changed());
/// monitor.process(|event| assert_eq!((event.cookie, event.range), (7, 0x2000..0x3000)))?;
/// # Ok::<(), ummunotify::Error>(())
/// ```
#[derive(Clone)]
pub struct Simulator(Arc<Simulated>);

struct Simulated {
    counter: Page,
    /// Readable whenever a LAST is owed.
    bell: EventFd,
    state: Mutex<State>,
}

/// Like the real counter, this one has a page to itself.
#[repr(align(4096))]
struct Page(AtomicU64);

#[derive(Default)]
struct State {
    /// Each with its `REGISTER_FLAG_` bits.
    regions: BTreeMap<u64, (Range<usize>, u32)>,
    queue: VecDeque<uapi::Event>,
    counter: u64,
    delivered: u64,
    limit: Option<usize>,
    calls: u64,
}

impl Simulator {
    /// Returns a simulator, and the monitor that it feeds.
    pub fn new() -> Result<(Self, Monitor)> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| Error::os("create an eventfd", errno))?;
        let (counter, state) = (Page(AtomicU64::new(0)), Mutex::new(State::default()));
        let device = Arc::new(Simulated { counter, bell, state });
        Ok((Self(device.clone()), Monitor::over(device)?))
    }

    /// Reports that `range` was unmapped. It scans every watch.
    pub fn unmap(&self, range: Range<usize>) {
        self.report(range, true);
    }

    /// Reports an invalidation of `range` that leaves its pages as they are.
    pub fn false_alarm(&self, range: Range<usize>) {
        self.report(range, false);
    }

    fn report(&self, range: Range<usize>, is_real: bool) {
        let state = &mut *lock(&self.0.state);
        for (&cookie, (region, flags)) in &state.regions {
            let hit = region.start.max(range.start)..region.end.min(range.end);
            if hit.is_empty() {
                continue;
            }
            let pending = state.queue.iter_mut().find(|event| event.user_cookie_counter == cookie);
            let earlier = pending.as_ref().map_or(0, |event| event.flags & REASONS);
            let reason =
                if is_real { uapi::EVENT_FLAG_UNMAPPED } else { uapi::EVENT_FLAG_REPLACED };
            let event = |range: &Range<usize>, hint: u32| uapi::Event {
                kind: uapi::EVENT_TYPE_INVAL,
                flags: event_flags(*flags, earlier | reason) | hint,
                hint_start: range.start as u64,
                hint_end: range.end as u64,
                user_cookie_counter: cookie,
            };
            match pending {
                Some(pending) => *pending = event(region, 0),
                None => {
                    state.queue.push_back(event(&hit, uapi::EVENT_FLAG_HINT));
                    state.counter += 1;
                    self.0.counter.0.store(state.counter, Ordering::Release);
                    let _ = self.0.bell.write(1);
                }
            }
        }
    }

    /// How many ranges are watched.
    pub fn watches(&self) -> usize {
        lock(&self.0.state).regions.len()
    }

    /// How many system calls would have been made to add and drop watches.
    pub fn calls(&self) -> u64 {
        lock(&self.0.state).calls
    }

    /// Refuses watches beyond `limit`, as the module's `max_regions` does.
    pub fn set_limit(&self, limit: usize) {
        lock(&self.0.state).limit = Some(limit);
    }
}

const REASONS: u32 = uapi::EVENT_FLAG_UNMAPPED | uapi::EVENT_FLAG_REPLACED;

/// Only an unmap is a real change here.
fn event_flags(region_flags: u32, reasons: u32) -> u32 {
    let has = |flag: u32| region_flags & flag != 0;
    let ended = if has(uapi::REGISTER_FLAG_ONE_SHOT) { uapi::EVENT_FLAG_ENDED } else { 0 };
    match (has(uapi::REGISTER_FLAG_CERTAIN), reasons) {
        (false, _) => reasons | ended,
        (true, uapi::EVENT_FLAG_REPLACED) => reasons | uapi::EVENT_FLAG_KEPT,
        (true, _) => reasons | ended | uapi::EVENT_FLAG_CHANGED,
    }
}

impl State {
    fn add(&mut self, region: uapi::RegisterIoctl) -> nix::Result<()> {
        if self.regions.contains_key(&region.user_cookie) || region.start > isize::MAX as u64 {
            return Err(Errno::EINVAL);
        }
        if self.limit.is_some_and(|limit| self.regions.len() >= limit) {
            return Err(Errno::ENOSPC);
        }
        let range = region.start as usize..region.end as usize;
        self.regions.insert(region.user_cookie, (range, region.flags));
        Ok(())
    }

    fn remove(&mut self, cookie: u64) -> nix::Result<()> {
        self.queue.retain(|event| event.user_cookie_counter != cookie);
        self.regions.remove(&cookie).map(drop).ok_or(Errno::EINVAL)
    }
}

impl Simulated {
    /// Counts a call.
    fn call(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.calls += 1;
        state
    }
}

impl AsFd for Simulated {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

// SAFETY: The value is made inside an `Arc`, and never leaves it.
unsafe impl Device for Simulated {
    fn counter(&self) -> &AtomicU64 {
        &self.counter.0
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn register(&self, region: uapi::RegisterIoctl) -> nix::Result<()> {
        self.call().add(region)
    }

    fn replace(&self, both: uapi::ReplaceIoctl) -> nix::Result<()> {
        let mut state = self.call();
        let _ = state.remove(both.old_cookie);
        state.add(both.region)
    }

    fn unregister(&self, cookie: u64) -> nix::Result<()> {
        self.call().remove(cookie)
    }

    fn identify(&self, _: usize, _: &mut [u32]) -> nix::Result<()> {
        Err(Errno::ENOTTY)
    }

    fn read(&self, events: &mut [uapi::Event]) -> nix::Result<usize> {
        let mut state = lock(&self.state);
        if state.counter == state.delivered {
            return Err(Errno::EAGAIN);
        }
        for (index, slot) in events.iter_mut().enumerate() {
            *slot = state.queue.pop_front().unwrap_or(uapi::Event::last(state.counter));
            if slot.flags & uapi::EVENT_FLAG_ENDED != 0 {
                state.regions.remove(&slot.user_cookie_counter);
            }
            if slot.kind == uapi::EVENT_TYPE_LAST {
                state.delivered = state.counter;
                let _ = self.bell.read();
                return Ok(index + 1);
            }
        }
        Ok(events.len())
    }
}

//! A backend that pins nothing, and remembers what it was asked.
#![allow(dead_code)]

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};
use ummunotify::{Access, Backend, Builder, Cache, Handle, Policy, Sharing, Simulator};

pub const PAGE: usize = 4096;

/// The addresses of these pages of an imaginary buffer.
pub fn pages(numbers: Range<usize>) -> Range<usize> {
    (1 << 30) + numbers.start * PAGE..(1 << 30) + numbers.end * PAGE
}

/// Bytes of that buffer, counted from 16 bytes into a page, as `malloc` would have it.
pub fn bytes(range: Range<usize>) -> Range<usize> {
    pages(0..0).start + 16 + range.start..pages(0..0).start + 16 + range.end
}

pub fn whole_pages(range: &Range<usize>) -> Range<usize> {
    range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE)
}

pub fn errno(code: i32) -> io::Result<()> {
    Err(io::Error::from_raw_os_error(code))
}

#[derive(Clone, Default)]
pub struct Log {
    pub registered: usize,
    /// The length of all registrations so far.
    pub bytes: usize,
    /// How often `register` was called, even in vain.
    pub calls: usize,
    /// The registrations not yet dropped, by serial number.
    pub alive: BTreeMap<usize, Range<usize>>,
}

type Check = dyn Fn(&Range<usize>, Access, &Log) -> io::Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Mock {
    log: Arc<Mutex<Log>>,
    /// Sees each request first.
    check: Option<Arc<Check>>,
}

impl Mock {
    pub fn new() -> Self {
        Self { log: Arc::default(), check: None }
    }

    /// `check` is also told how many registrations are alive.
    pub fn checking(
        check: impl Fn(&Range<usize>, Access, usize) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::seeing_log(move |range, access, log| check(range, access, log.alive.len()))
    }

    /// It can have `budget` bytes and `slots` registrations at once, with its clones.
    pub fn limited(
        budget: usize,
        slots: usize,
        check: impl Fn(&Range<usize>, Access) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::seeing_log(move |range, access, log| {
            check(range, access)?;
            let pinned: usize = log.alive.values().map(Range::len).sum();
            if pinned + range.len() > budget || log.alive.len() >= slots {
                errno(libc::ENOMEM)
            } else {
                Ok(())
            }
        })
    }

    pub fn seeing_log(
        check: impl Fn(&Range<usize>, Access, &Log) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { log: Arc::default(), check: Some(Arc::new(check)) }
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn alive(&self) -> Vec<Range<usize>> {
        self.log().alive.values().cloned().collect()
    }
}

pub struct Region {
    pub serial: usize,
    pub range: Range<usize>,
    pub access: Access,
    log: Arc<Mutex<Log>>,
}

impl Backend for Mock {
    type Region = Region;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        self.log().calls += 1;
        if let Some(check) = &self.check {
            // It may block or panic, so it gets a copy.
            let log = self.log().clone();
            check(&range, access, &log)?;
        }
        let mut log = self.log();
        let serial = log.registered;
        log.registered += 1;
        log.bytes += range.len();
        log.alive.insert(serial, range.clone());
        Ok(Region { serial, range, access, log: self.log.clone() })
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let was_alive =
            self.log.lock().unwrap_or_else(PoisonError::into_inner).alive.remove(&self.serial);
        assert!(was_alive.is_some(), "deregistered twice");
    }
}

/// A cache over a simulator, with no limits but those that `options` sets.
pub fn cache<B: Backend>(
    mock: B,
    options: impl FnOnce(Builder<B>) -> Builder<B>,
) -> (Simulator, Cache<B>) {
    let (simulator, monitor) = Simulator::new().unwrap();
    let builder = Cache::builder(mock).monitor(monitor).policy(Policy::Required);
    (simulator, options(builder.max_bytes(usize::MAX)).build().unwrap())
}

pub fn try_get<B: Backend, S: Sharing>(
    cache: &Cache<B, S>,
    range: Range<usize>,
    access: Access,
) -> ummunotify::Result<Handle<B, S>> {
    // SAFETY: No device ever touches the memory.
    unsafe { cache.get(range, access) }
}

pub fn get<B: Backend, S: Sharing>(cache: &Cache<B, S>, range: Range<usize>) -> Handle<B, S> {
    try_get(cache, range, Access::READ).unwrap()
}

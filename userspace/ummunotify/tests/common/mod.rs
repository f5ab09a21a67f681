//! A backend that pins nothing, and remembers what it was asked.
#![allow(dead_code)]

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};
use ummunotify::{Access, Backend, Builder, Cache, Handle, Policy, Simulator};

pub const PAGE: usize = 4096;

/// The addresses of these pages of an imaginary buffer.
pub fn pages(numbers: Range<usize>) -> Range<usize> {
    (1 << 30) + numbers.start * PAGE..(1 << 30) + numbers.end * PAGE
}

#[derive(Default)]
pub struct Log {
    pub registered: usize,
    /// The regions not yet dropped, by serial number.
    pub alive: BTreeMap<usize, Range<usize>>,
}

type Check = dyn Fn(&Range<usize>, Access, usize) -> io::Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Mock {
    log: Arc<Mutex<Log>>,
    /// Sees each request, and how many regions are alive.
    check: Arc<Check>,
}

impl Mock {
    pub fn new() -> Self {
        Self::checking(|_, _, _| Ok(()))
    }

    pub fn checking(
        check: impl Fn(&Range<usize>, Access, usize) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { log: Arc::default(), check: Arc::new(check) }
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap()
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
        let alive = self.log().alive.len();
        (self.check)(&range, access, alive)?;
        let mut log = self.log();
        let serial = log.registered;
        log.registered += 1;
        log.alive.insert(serial, range.clone());
        Ok(Region { serial, range, access, log: self.log.clone() })
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let was_alive = self.log.lock().unwrap().alive.remove(&self.serial);
        assert!(was_alive.is_some(), "deregistered twice");
    }
}

/// A cache over a simulator, with no limits but those that `options` sets.
pub fn cache(
    mock: Mock,
    options: impl FnOnce(Builder<Mock>) -> Builder<Mock>,
) -> (Simulator, Cache<Mock>) {
    let (simulator, monitor) = Simulator::new().unwrap();
    let builder = Cache::builder(mock).monitor(monitor).policy(Policy::Required);
    (simulator, options(builder.max_bytes(usize::MAX)).build().unwrap())
}

pub fn try_get(
    cache: &Cache<Mock>,
    range: Range<usize>,
    access: Access,
) -> ummunotify::Result<Handle<Mock>> {
    // SAFETY: No device ever touches the memory.
    unsafe { cache.get(range, access) }
}

pub fn get(cache: &Cache<Mock>, range: Range<usize>) -> Handle<Mock> {
    try_get(cache, range, Access::READ).unwrap()
}

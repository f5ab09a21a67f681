//! Which of a transport's registrations are stale.
//!
//! A drain only marks them. Each adapter then tells its cache, at a moment that is safe for that
//! cache, and retires the watch. Until then [`Watches::is_quiet`] keeps its hits on a slow path.
//!
//! Lock order: the transport's own locks, the monitor's drain, `table`.

use crate::{
    guest::lock,
    hook_log::{HookLog, Moment},
    verdict::Counts,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{
    ops::Range,
    ptr,
    sync::{
        atomic::{AtomicBool, AtomicPtr, Ordering},
        Mutex, MutexGuard,
    },
};
use ummunotify::{Event, Monitor, Result, WatchOptions};

/// Names a registration, such as by the address of the transport's own record of it.
pub(crate) type Id = u64;

/// The cache that a watch is for.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    /// Tells it from the other caches that share the [`Watches`].
    pub(crate) cache: usize,
    pub(crate) counts: &'static Counts,
}

#[derive(Clone)]
pub(crate) struct Watch {
    id: Id,
    /// Tells it from a later watch with the same id.
    serial: u64,
    pub(crate) range: Range<usize>,
    pub(crate) owner: Owner,
    began: Moment,
    is_counted: bool,
}

#[derive(Default)]
struct Table {
    all: FxHashMap<Id, Watch>,
    stale: FxHashSet<Id>,
    serial: u64,
}

pub(crate) struct Watches {
    pub(crate) monitor: Monitor,
    /// Whether `table.stale` has anything. It is set before the monitor's `changed` turns false.
    any_stale: AtomicBool,
    table: Mutex<Table>,
    hooks: HookLog,
}

impl Watches {
    pub(crate) fn new(monitor: Monitor) -> Self {
        Self { monitor, any_stale: false.into(), table: Mutex::default(), hooks: HookLog::new() }
    }

    /// Whether every registration is known to be fresh. It is false in a forked child.
    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        !self.monitor.changed() && !self.any_stale.load(Ordering::Acquire)
    }

    /// Fails in a forked child, where the lock may be held for ever.
    fn table(&self) -> Result<MutexGuard<'_, Table>> {
        self.monitor.check_process().map(|()| lock(&self.table))
    }

    /// Call it before the pin. If the device refuses, the registration is stale from the start,
    /// and so serves only the request that it was made for.
    pub(crate) fn add(&self, id: Id, range: Range<usize>, owner: Owner) {
        let Ok(table) = &mut self.table() else { return };
        self.remove_from(table, id);
        let is_watched =
            self.monitor.register_with(range.clone(), id, WatchOptions::new().once()).is_ok();
        owner.counts.note_watch(is_watched);
        table.serial += 1;
        let (serial, began) = (table.serial, self.hooks.now());
        table.all.insert(id, Watch { id, serial, range, owner, began, is_counted: false });
        if !is_watched {
            self.mark_stale(table, id);
        }
    }

    pub(crate) fn remove(&self, id: Id) {
        if let Ok(table) = &mut self.table() {
            self.remove_from(table, id);
        }
    }

    /// Ends watches that [`Self::stale`] or [`Self::all`] returned, unless they have ended already.
    pub(crate) fn retire(&self, watches: &[Watch]) {
        let Ok(table) = &mut self.table() else { return };
        for watch in watches {
            if table.all.get(&watch.id).is_some_and(|now| now.serial == watch.serial) {
                self.remove_from(table, watch.id);
            }
        }
    }

    fn remove_from(&self, table: &mut Table, id: Id) {
        if table.all.remove(&id).is_some() {
            // It fails if the watch was refused, or has ended. Ids are reused, so an event that
            // says it has ended may be an earlier watch's.
            let _ = self.monitor.deregister(id);
            table.stale.remove(&id);
            self.any_stale.store(!table.stale.is_empty(), Ordering::Release);
        }
    }

    fn mark_stale(&self, table: &mut Table, id: Id) {
        table.stale.insert(id);
        self.any_stale.store(true, Ordering::Release);
    }

    /// Drains, and returns the watches that have fired. It fails if we can no longer know.
    pub(crate) fn stale(&self, wanted: impl Fn(&Watch) -> bool) -> Result<Vec<Watch>> {
        self.drain(0..0)?;
        let table = self.table()?;
        let stale = table.stale.iter().filter_map(|id| table.all.get(id));
        Ok(stale.filter(|watch| wanted(watch)).cloned().collect())
    }

    /// Whether one cache has, or may have, a stale registration. It does not drain.
    pub(crate) fn may_be_stale(&self, cache: usize) -> bool {
        let owns = |table: &Table, id: &Id| {
            table.all.get(id).is_some_and(|watch| watch.owner.cache == cache)
        };
        self.monitor.changed()
            || self.table().map_or(true, |table| table.stale.iter().any(|id| owns(&table, id)))
    }

    /// The watches of one cache.
    pub(crate) fn all(&self, cache: usize) -> Vec<Watch> {
        let Ok(table) = self.table() else { return Vec::new() };
        table.all.values().filter(|watch| watch.owner.cache == cache).cloned().collect()
    }

    /// A pin fires its own watch when it breaks copy-on-write. That still ends the registration,
    /// since it cannot be told from a race, but it is no change that the hooks should have seen.
    pub(crate) fn after_pin(&self, range: Range<usize>) {
        let _ = self.drain(range);
    }

    fn drain(&self, pinned: Range<usize>) -> Result<()> {
        if !self.monitor.changed() {
            return Ok(());
        }
        self.monitor.process(|event| {
            let Ok(table) = &mut self.table() else { return };
            let Some(watch) = table.all.get_mut(&event.cookie) else { return };
            let is_the_pin =
                !event.unmapped && pinned.start < event.range.end && event.range.start < pinned.end;
            if !is_the_pin {
                self.count(watch, &event);
            }
            self.mark_stale(table, event.cookie);
        })
    }

    fn count(&self, watch: &mut Watch, event: &Event) {
        if !std::mem::replace(&mut watch.is_counted, true) {
            watch
                .owner
                .counts
                .note_change(self.hooks.missed(&watch.range, watch.began), event.unmapped);
        }
    }

    /// Records that the transport's own hooks have seen `range` go.
    pub(crate) fn note_hook(&self, range: Range<usize>) {
        self.hooks.record(range, !self.monitor.changed());
    }
}

/// The watches that all caches of one kind share, opened for the first of them.
pub(crate) struct SharedWatches(AtomicPtr<Watches>);

impl SharedWatches {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&'static Watches> {
        // SAFETY: It is null, or comes from a box that is never freed.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    /// A forked child that makes a cache of its own gets new ones.
    pub(crate) fn open(&self) -> Result<&'static Watches> {
        loop {
            let old = self.get();
            if let Some(watches) = old.filter(|old| old.monitor.check_process().is_ok()) {
                return Ok(watches);
            }
            let new = Box::into_raw(Box::new(Watches::new(crate::verdict::open_monitor()?)));
            let old = old.map_or(ptr::null_mut(), |old| ptr::from_ref(old).cast_mut());
            if self.0.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: Nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ummunotify::Simulator;

    const PAGE: Range<usize> = 0x1000..0x2000;

    fn rig() -> (Simulator, Watches, Owner) {
        let (simulator, monitor) = Simulator::new().unwrap();
        let owner = Owner { cache: 0, counts: Box::leak(Box::default()) };
        (simulator, Watches::new(monitor), owner)
    }

    #[test]
    fn retiring_spares_a_new_registration_at_the_old_address() {
        let (simulator, watches, owner) = rig();
        watches.add(1, PAGE, owner);
        simulator.unmap(PAGE);
        let stale = watches.stale(|_| true).unwrap();
        assert!(stale.len() == 1 && !watches.is_quiet());
        watches.remove(1);
        watches.add(1, PAGE, owner);
        watches.retire(&stale);
        assert!(watches.is_quiet() && simulator.watches() == 1);
    }

    #[test]
    fn a_refused_watch_is_stale_from_the_start() {
        let (simulator, watches, owner) = rig();
        simulator.set_limit(0);
        watches.add(1, PAGE, owner);
        assert!(!watches.is_quiet());
        watches.retire(&watches.stale(|_| true).unwrap());
        assert!(watches.is_quiet());
    }
}

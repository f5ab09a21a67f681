//! Every watch of the process, and the drain that marks them.

use super::{
    changes::Origin,
    checked::{self, Checked},
    hook_log::Moment,
    windows::Unreported,
    Guard,
};
use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;
use std::{collections::VecDeque, ops::Range};
use ummunotify::{Error, Monitor, Result};
use ummunotify_stacks::report::Holder;

/// What a cache names a registration by.
pub(super) type Key = (usize, usize);

/// A watch's place in the table, under a serial number. It is the device's cookie too.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Id(u64);

impl Id {
    fn place(self) -> usize {
        self.0 as u32 as usize
    }
}

pub(super) struct Watch {
    id: Id,
    pub(super) guard: &'static Guard,
    pub(super) key: Key,
    pub(super) range: Range<usize>,
    pub(super) began: Moment,
    /// Whether its own pin is under way.
    pub(super) is_pinning: bool,
    /// Whether the device has it. That ends with its first real event.
    is_armed: bool,
    /// Whether a pin has held its pages ever since some drain. Only then do the same frames prove
    /// that nothing has changed.
    pub(super) is_held: bool,
    /// Its place in its ledger's `stale`.
    stale_at: Option<usize>,
    /// How many of the cache's entries rest on it. With none, it goes as soon as it fires.
    pub(super) holders: u32,
    /// The threads that have seen it armed, and whose later pins it therefore covers.
    pub(super) witnesses: SmallVec<[libc::pthread_t; 2]>,
    /// Whether it is in its ledger's `spares`.
    pub(super) is_a_spare: bool,
    pub(super) origin: Option<Box<Origin>>,
    pub(super) unreported: Option<Box<Unreported>>,
}

impl Watch {
    pub(super) fn is_stale(&self) -> bool {
        self.stale_at.is_some()
    }
}

/// One guard's part of the table.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) by_key: FxHashMap<Key, Id>,
    /// The watches that have fired, and that the cache has yet to hear of.
    pub(super) stale: Vec<Id>,
    /// Watches that have had no holder at some time, oldest first.
    pub(super) spares: VecDeque<Id>,
    /// Whether the helper is to tell this cache.
    pub(super) is_purged: bool,
    pub(super) is_of_windows: bool,
}

#[derive(Default)]
pub(super) struct Table {
    watches: Slab<Watch>,
    pub(super) ledgers: Vec<Ledger>,
    /// The watches of registrations that have pinned nothing so far, by their starts.
    pub(super) dormant: FxHashMap<usize, SmallVec<[Id; 1]>>,
    pub(super) checked: Checked,
    serial: u32,
}

impl Table {
    pub(super) fn ledger(&mut self, guard: &Guard) -> &mut Ledger {
        &mut self.ledgers[guard.index]
    }

    pub(super) fn get(&mut self, id: Id) -> Option<&mut Watch> {
        self.watches.get_mut(id.place()).filter(|watch| watch.id == id)
    }

    pub(super) fn find(&mut self, guard: &Guard, key: Key) -> Option<(Id, &mut Watch)> {
        let id = *self.ledger(guard).by_key.get(&key)?;
        Some((id, self.get(id)?))
    }

    /// Adds a watch that is not yet armed, in place of any other with that key.
    pub(super) fn add(&mut self, guard: &'static Guard, key: Key, range: Range<usize>) -> Id {
        self.serial = self.serial.wrapping_add(1);
        let id = Id((u64::from(self.serial) << 32) | self.watches.vacant_key() as u64);
        self.watches.insert(Watch {
            id,
            guard,
            key,
            began: guard.hooks.map_or(0, |hooks| hooks.now()),
            is_armed: false,
            is_held: false,
            stale_at: None,
            holders: 1,
            witnesses: SmallVec::new(),
            is_a_spare: false,
            is_pinning: false,
            origin: guard.watcher.is_tracing.then(|| Origin::here(range.start)),
            unreported: None,
            range,
        });
        if let Some(old) = self.ledger(guard).by_key.insert(key, id) {
            self.forget(old);
        }
        id
    }

    /// Gives it to the device. If that refuses, it is stale from the start, and so its registration
    /// serves only the request that it was made for. Returns whether the device has taken it now.
    pub(super) fn arm(&mut self, id: Id) -> bool {
        let Some(watch) = self.get(id).filter(|it| !it.is_armed && !it.is_stale()) else {
            return false;
        };
        let guard = watch.guard;
        match guard.watcher.monitor.register_with(watch.range.clone(), id.0, guard.watcher.options)
        {
            Ok(()) => {
                watch.is_armed = true;
                return true;
            }
            // It is beyond user space, as some GPUs' memory is, and so not ours to look after.
            Err(Error::BadRange(_)) => {}
            Err(error) => {
                guard.note_refusal(&error);
                self.fire(id);
            }
        }
        false
    }

    pub(super) fn disarm(&mut self, id: Id) {
        if let Some(watch) = self.get(id).filter(|watch| watch.is_armed) {
            watch.is_armed = false;
            let _ = watch.guard.watcher.monitor.deregister(id.0);
        }
    }

    pub(super) fn remove(&mut self, id: Id) {
        if let Some(watch) = self.forget(id) {
            self.ledger(watch.guard).by_key.remove(&watch.key);
        }
    }

    /// Takes it out of everything but `by_key`.
    fn forget(&mut self, id: Id) -> Option<Watch> {
        self.get(id)?;
        self.disarm(id);
        let watch = self.watches.remove(id.place());
        if let Some(at) = watch.stale_at {
            let stale = &mut self.ledgers[watch.guard.index].stale;
            stale.swap_remove(at);
            stale.get(at).inspect(|moved| self.watches[moved.place()].stale_at = Some(at));
        }
        if let Some(ids) = self.dormant.get_mut(&watch.range.start) {
            ids.retain(|other| *other != id);
            if ids.is_empty() {
                self.dormant.remove(&watch.range.start);
            }
        }
        Some(watch)
    }

    /// Marks it as stale.
    pub(super) fn fire(&mut self, id: Id) {
        let Some(watch) = self.watches.get_mut(id.place()) else { return };
        if watch.holders == 0 {
            return self.remove(id);
        }
        let (guard, ledger) = (watch.guard, &mut self.ledgers[watch.guard.index]);
        if watch.stale_at.is_none() {
            watch.stale_at = Some(ledger.stale.len());
            ledger.stale.push(id);
            guard.close();
            if let (true, Some(helper)) = (ledger.is_purged, guard.watcher.helper()) {
                helper.ring();
            }
        }
    }

    /// `pinned` is what this thread has just pinned.
    #[inline]
    pub(super) fn drain(&mut self, monitor: &Monitor, pinned: Range<usize>) -> Result<()> {
        if !monitor.changed() {
            return Ok(());
        }
        monitor.process(|event| {
            if checked::is_its_cookie(event.cookie) {
                return self.checked.mark(&event);
            }
            let id = Id(event.cookie);
            let Some(watch) = self.get(id) else { return };
            if event.kept && watch.is_held {
                return;
            }
            watch.is_armed = !event.ended;
            if watch.guard.holder == Holder::Window {
                return self.judge_window(id, &event);
            }
            self.judge(id, &event, &pinned);
            self.fire(id);
        })
    }
}

//! Every watch of the process, and the drain that marks them.

use super::{
    checked::{self, Checked, Registration},
    held::Unwrappeds,
    hook_log::Moment,
    queue::{Change, Task},
    Tracker, Watcher,
};
use crate::diagnose::trace::Origin;
use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;
use std::{collections::VecDeque, ops::Range, sync::Arc};
use ummunotify::{Error, Event, Result};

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
    pub(super) tracker: &'static Tracker,
    pub(super) key: Key,
    pub(super) range: Range<usize>,
    pub(super) began: Moment,
    /// Whether its own pin is under way.
    pub(super) is_pinning: bool,
    /// Whether the device has it. That ends with its first real event.
    is_armed: bool,
    /// Whether a pin has held its pages ever since some drain. Only then do the same frames prove
    /// that nothing has changed.
    pub(super) is_pinned: bool,
    /// Its place in its cache's list of stale ones.
    stale_at: Option<usize>,
    /// How many of the cache's entries rest on it. With none, it goes as soon as it fires.
    pub(super) holders: u32,
    /// The threads that have seen it armed, and whose later pins it therefore covers.
    pub(super) covered_threads: SmallVec<[libc::pthread_t; 2]>,
    /// Whether it is in its cache's `spares`.
    pub(super) is_a_spare: bool,
    /// Whether peers may use its pin.
    pub(super) is_remote: bool,
    /// The `ibv_mr` of each pin that rests on it, where its cache does not let us wrap those.
    pub(super) records: SmallVec<[usize; 2]>,
    origin: Option<Arc<Origin>>,
    /// The event that has replaced its pages, unless we know already that the program holds it.
    pub(super) replacement: Option<Box<Event>>,
}

impl Watch {
    pub(super) fn is_stale(&self) -> bool {
        self.stale_at.is_some()
    }

    /// Whether its cache says that someone is using its pin. `is_told` says that the cache has dropped it.
    #[inline]
    pub(super) fn is_in_use(&self, is_told: bool) -> bool {
        self.is_pinned
            && self.tracker.kind.is_in_use.as_ref().is_some_and(|it| it(self.key.0, is_told))
    }

    /// That of a pin that we have wrapped. No post names its key.
    pub(super) fn registration(&self) -> Registration {
        let (record, range) = (self.key.0, self.range.clone());
        Registration {
            record,
            key: (record, 0),
            iova: range.start,
            range,
            is_remote: self.is_remote,
        }
    }

    pub(super) fn change(&self, event: &Event) -> Change {
        Change {
            tracker: self.tracker,
            range: self.range.clone(),
            event: event.clone(),
            origin: self.origin.clone(),
        }
    }
}

/// One tracker's part of the table.
#[derive(Default)]
pub(super) struct CacheWatches {
    pub(super) by_key: FxHashMap<Key, Id>,
    /// The watches that have fired, and that the cache has yet to hear of.
    pub(super) stale: Vec<Id>,
    /// Watches that have had no holder at some time, oldest first.
    pub(super) spares: VecDeque<Id>,
    /// Whether the helper is to tell this cache.
    pub(super) is_purged: bool,
}

#[derive(Default)]
pub(crate) struct Table {
    watches: Slab<Watch>,
    pub(super) caches: Vec<CacheWatches>,
    /// The watches of registrations that have pinned nothing so far, by their starts.
    pub(super) dormant: FxHashMap<usize, SmallVec<[Id; 1]>>,
    pub(crate) checked: Checked,
    pub(super) unwrapped: Unwrappeds,
    pub(crate) queue: VecDeque<Task>,
    /// Whether any cache has missed a change.
    pub(super) has_misses: bool,
    serial: u32,
}

impl Table {
    pub(super) fn cache(&mut self, tracker: &Tracker) -> &mut CacheWatches {
        &mut self.caches[tracker.index]
    }

    pub(super) fn get(&mut self, id: Id) -> Option<&mut Watch> {
        self.watches.get_mut(id.place()).filter(|watch| watch.id == id)
    }

    pub(super) fn find(&mut self, tracker: &Tracker, key: Key) -> Option<(Id, &mut Watch)> {
        let id = *self.cache(tracker).by_key.get(&key)?;
        Some((id, self.get(id)?))
    }

    /// Adds a watch that is not yet armed, in place of any other with that key.
    pub(super) fn add(&mut self, tracker: &'static Tracker, key: Key, range: Range<usize>) -> Id {
        self.serial = self.serial.wrapping_add(1);
        let id = Id((u64::from(self.serial) << 32) | self.watches.vacant_key() as u64);
        self.watches.insert(Watch {
            id,
            tracker,
            key,
            began: tracker.kind.hooks.map_or(0, |hooks| hooks.now()),
            is_armed: false,
            is_pinned: false,
            stale_at: None,
            holders: 1,
            covered_threads: SmallVec::new(),
            is_a_spare: false,
            is_pinning: false,
            origin: tracker.watcher.is_tracing.then(|| Origin::here(range.start)),
            is_remote: false,
            records: SmallVec::new(),
            replacement: None,
            range,
        });
        if let Some(old) = self.cache(tracker).by_key.insert(key, id) {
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
        let Tracker { watcher, counts, kind, .. } = watch.tracker;
        let register = |options| watcher.monitor.register_with(watch.range.clone(), id.0, options);
        let result = match register(watcher.options.only_ordinary_memory()) {
            // It is a GPU's, or another device's. A driver's ordinary pages can look the same.
            Err(Error::NotOrdinary(_) | Error::BadRange(_)) => {
                counts.note_device_memory();
                watch.is_armed = kind.watches_device_memory && register(watcher.options).is_ok();
                (!kind.watches_device_memory).then(|| self.fire(id));
                return false;
            }
            result => result,
        };
        watch.is_armed = result.is_ok();
        let tracker = watch.tracker;
        result.inspect_err(|error| (tracker.note_refusal(error), self.fire(id)).1).is_ok()
    }

    pub(super) fn disarm(&mut self, id: Id) {
        if let Some(watch) = self.get(id).filter(|watch| watch.is_armed) {
            watch.is_armed = false;
            let _ = watch.tracker.watcher.monitor.deregister(id.0);
        }
    }

    pub(super) fn remove(&mut self, id: Id) {
        if let Some(watch) = self.forget(id) {
            self.cache(watch.tracker).by_key.remove(&watch.key);
        }
    }

    /// Takes it out of everything but `by_key`.
    fn forget(&mut self, id: Id) -> Option<Watch> {
        if self.get(id)?.replacement.is_some() {
            self.note_told(id, false);
        }
        self.disarm(id);
        let watch = self.watches.remove(id.place());
        if let Some(at) = watch.stale_at {
            let stale = &mut self.caches[watch.tracker.index].stale;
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
        let Some(watch) = self.watches.get_mut(id.place()).filter(|it| it.id == id) else { return };
        if watch.holders == 0 {
            return self.remove(id);
        }
        let (tracker, cache) = (watch.tracker, &mut self.caches[watch.tracker.index]);
        if watch.stale_at.is_none() {
            watch.stale_at = Some(cache.stale.len());
            cache.stale.push(id);
            tracker.close();
            if let (true, Some(helper)) = (cache.is_purged, tracker.watcher.helper()) {
                helper.ring();
            }
        }
    }

    /// `pinned` is what this thread has just pinned.
    #[inline]
    pub(super) fn drain(&mut self, watcher: &Watcher, pinned: Range<usize>) -> Result<()> {
        if !watcher.monitor.changed() {
            return Ok(());
        }
        watcher.monitor.process(|event| {
            if checked::is_its_cookie(event.cookie) {
                return self.queue.extend(self.checked.mark(&event).map(Task::Compare));
            }
            let id = Id(event.cookie);
            let Some(watch) = self.get(id).filter(|it| !(event.kept && it.is_pinned)) else {
                return;
            };
            watch.is_armed = !event.ended;
            self.judge(id, &event, &pinned);
            self.fire(id);
        })
    }
}

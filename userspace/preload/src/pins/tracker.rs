//! What keeps one foreign cache from serving a stale registration.

use super::{
    table::{Id, Table},
    HookLog, Watcher,
};
use smallvec::SmallVec;
use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};
use ummunotify::{Error, ForkWord, Result};
use ummunotify_report::verdict::{self, Counts};
use ummunotify_stacks::State;

/// A registration that its cache must drop.
pub(crate) struct Stale {
    id: Id,
    pub(crate) range: Range<usize>,
}

pub(crate) type StaleList = SmallVec<[Stale; 2]>;

/// All that a hit reads of a [`Tracker`]. A copy saves it a load.
#[derive(Clone, Copy)]
pub(crate) struct GenerationCheck {
    counter: &'static AtomicU64,
    /// One more than a value of the counter at which this cache had nothing stale, or else 0. One
    /// comparison thus covers a change, a registration that is marked, and a fork.
    clean_at: &'static AtomicU64,
}

impl GenerationCheck {
    pub(crate) fn never_current() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        Self { counter: &ZERO, clean_at: &ZERO }
    }

    pub(crate) fn words(self) -> [&'static AtomicU64; 2] {
        [self.counter, self.clean_at]
    }

    /// Whether every registration is known to be fresh.
    #[inline(always)]
    pub(crate) fn is_current(self) -> bool {
        let counter = self.counter.load(Ordering::Relaxed);
        counter.wrapping_add(1) == self.clean_at.load(Ordering::Acquire)
    }
}

/// Says whether someone is using the registration that has this record. It is called under the table's lock,
/// on any thread. The flag says that the cache has been told to drop the registration, and has done its part.
pub(crate) type IsInUse = Box<dyn Fn(usize, bool) -> bool + Send + Sync>;

/// What differs between the kinds of cache.
#[derive(Default)]
pub(crate) struct Kind {
    /// What its own hooks see, if those stay on.
    pub(crate) hooks: Option<&'static HookLog>,
    pub(crate) is_in_use: Option<IsInUse>,
    /// Whether it may keep a device's memory, since it hears of that by itself.
    pub(crate) watches_device_memory: bool,
}

/// There is one for each cache, and it is never freed.
pub(crate) struct Tracker {
    pub(crate) generation: GenerationCheck,
    pub(crate) watcher: &'static Watcher,
    /// Its place among the table's caches.
    pub(super) index: usize,
    pub(crate) name: String,
    pub(crate) counts: &'static Counts,
    pub(super) kind: Kind,
}

impl Tracker {
    /// Starts to watch the cache `name`, which must be empty.
    pub(crate) fn new(name: &str, kind: Kind) -> Result<&'static Self> {
        let watcher = Watcher::open()?;
        let counts = || kind.hooks.map_or_else(Counts::default, |_| Counts::beside_hooks()).leak();
        let counts = verdict::protected(name, State::Watched, None, counts);
        watcher.start_helper();
        Self::on(watcher, name, counts, kind)
    }

    pub(crate) fn on(
        watcher: &'static Watcher,
        name: &str,
        counts: &'static Counts,
        kind: Kind,
    ) -> Result<&'static Self> {
        // An inherited tracker can outlive every other pointer to it, which LeakSanitizer would report.
        static ALL: boxcar::Vec<(Tracker, &ForkWord)> = boxcar::Vec::new();
        let (clean_at, mut table) = (&*Box::leak(Box::new(ForkWord::new()?)), watcher.table()?);
        let (counter, index, name) =
            (watcher.monitor.counter_word(), table.caches.len(), name.into());
        table.caches.push(Default::default());
        let generation = GenerationCheck { counter, clean_at: clean_at.word() };
        Ok(&ALL[ALL.push((Self { generation, watcher, index, name, counts, kind }, clean_at))].0)
    }

    /// Whether it can serve another cache called `name`, once its own has gone.
    pub(crate) fn suits(&self, name: &str) -> bool {
        self.name == name && !self.is_inherited()
    }

    /// Whether this is a forked child, where it knows nothing.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.watcher.monitor.check_process().is_err()
    }

    #[inline(always)]
    pub(crate) fn is_current(&self) -> bool {
        self.generation.is_current()
    }

    pub(super) fn close(&self) {
        self.generation.clean_at.store(0, Ordering::Release);
    }

    /// Lets hits through again if nothing is stale. Returns whether nothing is.
    pub(super) fn reopen(&self, table: &mut Table) -> bool {
        let is_clean = table.cache(self).stale.is_empty();
        if is_clean {
            self.open();
        }
        is_clean
    }

    /// The caller must hold the table's lock, and know that nothing in it is stale.
    pub(crate) fn open(&self) {
        if let Some(counter) = self.watcher.monitor.handled_counter() {
            self.generation.clean_at.store(counter + 1, Ordering::Release);
        }
    }

    /// Drains, and returns whether every registration is fresh. Another cache's do not matter.
    pub(crate) fn is_fresh(&self) -> bool {
        self.watcher.drained().is_ok_and(|mut table| self.reopen(&mut table))
    }

    /// Drains, and returns what is stale. It fails if we can no longer know, as in a forked child.
    pub(crate) fn stale(&self) -> Result<StaleList> {
        let table = &mut *self.watcher.drained()?;
        self.reopen(table);
        let describe = |at: usize| {
            let id = *table.cache(self).stale.get(at)?;
            table.get(id).map(|watch| Stale { id, range: watch.range.clone() })
        };
        Ok((0..).map_while(describe).collect())
    }

    /// Calls `tell` with ranges that cover all of `stale`. One unmap of many needs only one call.
    pub(crate) fn cover(&self, stale: &[Stale], tell: impl Fn(&Range<usize>)) {
        let (mut told, hooks) = (0..0, self.kind.hooks.filter(|_| stale.len() > 2));
        for Stale { range, .. } in stale {
            if range.start < told.start || told.end < range.end {
                told = hooks.and_then(|hooks| hooks.around(range)).unwrap_or(range.clone());
                super::hook_log::as_ourselves(|| tell(&told));
            }
        }
    }

    /// Ends the watches of what the cache has now been told of, unless they have ended already.
    pub(crate) fn retire(&self, told: &[Stale]) {
        if let Ok(table) = &mut self.watcher.table() {
            for Stale { id, .. } in told {
                if table.get(*id).is_some_and(|watch| watch.replacement.is_some()) {
                    table.note_told(*id, true);
                }
                table.remove(*id);
            }
            self.reopen(table);
        }
    }

    /// Ends every watch, once the cache has gone.
    pub(crate) fn clear(&self) {
        if let Ok(table) = &mut self.watcher.table() {
            let all = Vec::from_iter(table.cache(self).by_key.values().copied());
            all.into_iter().for_each(|id| table.remove(id));
            table.release_checked(self.watcher, |pin| std::ptr::eq(pin.owner.name, &*self.name));
        }
    }

    pub(super) fn note_refusal(&self, error: &Error) {
        self.counts.note_watch(false);
        if !self.counts.has_watched() {
            verdict::uncached(&self.name, &error.to_string());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::rig, *};
    use std::cell::RefCell;

    #[test]
    fn one_unmap_of_many_is_told_once_and_the_rest_one_by_one() {
        static HOOKS: HookLog = HookLog::new();
        let (simulator, [plain]) = rig();
        let tracker = Tracker::on(
            plain.watcher,
            "test",
            plain.counts,
            Kind { hooks: Some(&HOOKS), ..Kind::default() },
        )
        .unwrap();
        for page in [1, 3, 5, 9] {
            tracker.around_pin(page, page << 12..(page + 1) << 12, || true, |is_pinned| *is_pinned);
        }
        HOOKS.note(0x1000..0x6000);
        simulator.unmap(0x1000..0xa000);
        let told = RefCell::new(Vec::new());
        tracker.cover(&tracker.stale().unwrap(), |range| told.borrow_mut().push(range.clone()));
        assert_eq!(told.take(), [0x1000..0x6000, 0x9000..0xa000]);
    }
}

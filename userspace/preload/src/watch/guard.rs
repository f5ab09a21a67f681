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
use ummunotify_stacks::{
    report::Holder,
    verdict::{self, Counts},
};

/// A registration that its cache must drop.
pub(crate) struct Stale {
    id: Id,
    pub(crate) range: Range<usize>,
}

pub(crate) type StaleList = SmallVec<[Stale; 2]>;

/// All that a hit reads of a [`Guard`]. A copy saves it a load.
#[derive(Clone, Copy)]
pub(crate) struct Gate {
    counter: &'static AtomicU64,
    /// One more than a value of the counter at which this cache had nothing stale, or else 0. One
    /// comparison thus covers a change, a registration that is marked, and a fork.
    clean_at: &'static AtomicU64,
}

impl Gate {
    pub(crate) fn shut() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        Self { counter: &ZERO, clean_at: &ZERO }
    }

    pub(crate) fn words(self) -> [&'static AtomicU64; 2] {
        [self.counter, self.clean_at]
    }

    /// Whether every registration is known to be fresh.
    #[inline(always)]
    pub(crate) fn is_open(self) -> bool {
        let counter = self.counter.load(Ordering::Relaxed);
        counter.wrapping_add(1) == self.clean_at.load(Ordering::Acquire)
    }
}

/// There is one for each cache, and it is never freed.
pub(crate) struct Guard {
    pub(crate) gate: Gate,
    pub(super) watcher: &'static Watcher,
    /// Its place in the table's ledgers.
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) holder: Holder,
    /// Whether a cache depends on it. Any other is there only for the report.
    is_needed: bool,
    pub(super) counts: &'static Counts,
    pub(super) hooks: Option<&'static HookLog>,
}

impl Guard {
    /// Starts to guard the cache `name`, which must be empty. `hooks` has what its own hooks see.
    pub(crate) fn new(name: &str, hooks: Option<&'static HookLog>) -> Result<&'static Self> {
        let watcher = Watcher::open()?;
        let counts = hooks.map_or_else(Counts::default, |_| Counts::beside_hooks());
        let guard = Self::on(watcher, name, verdict::watched(name, counts), hooks)?;
        Ok(Self { is_needed: true, ..guard }.leak())
    }

    /// One that only reports what happens to the registrations of `name`.
    pub(crate) fn onlooker(name: &str, holder: Holder) -> Option<&'static Self> {
        let guard = Self::on(Watcher::open().ok()?, name, Box::leak(Box::default()), None).ok()?;
        guard.watcher.table().ok()?.ledger(&guard).is_of_windows = holder == Holder::Window;
        Some(Self { holder, ..guard }.leak())
    }

    /// The one onlooker of all windows, or of all checked pins.
    pub(crate) fn for_holder(holder: Holder) -> Option<&'static Self> {
        let slot = &Watcher::open().ok()?.holders[usize::from(holder == Holder::Window)];
        *slot.get_or_init(|| Self::onlooker("a window", holder))
    }

    pub(super) fn on(
        watcher: &'static Watcher,
        name: &str,
        counts: &'static Counts,
        hooks: Option<&'static HookLog>,
    ) -> Result<Self> {
        let (clean_at, ledgers) = (ForkWord::new()?, &mut watcher.table()?.ledgers);
        let (counter, index, name) = (watcher.monitor.counter_word(), ledgers.len(), name.into());
        ledgers.push(Default::default());
        let gate = Gate { counter, clean_at: Box::leak(Box::new(clean_at)).word() };
        let (holder, is_needed) = (Holder::Cache, false);
        Ok(Self { gate, watcher, index, name, holder, is_needed, counts, hooks })
    }

    pub(super) fn leak(self) -> &'static Self {
        if self.watcher.is_tracing || verdict::is_recording() {
            self.watcher.start_helper();
        }
        Box::leak(Box::new(self))
    }

    /// Whether it can guard another cache called `name`, once its own has gone.
    pub(crate) fn suits(&self, name: &str) -> bool {
        self.name == name && !self.is_inherited()
    }

    /// Whether this is a forked child, where it knows nothing.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.watcher.monitor.check_process().is_err()
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.gate.is_open()
    }

    pub(super) fn close(&self) {
        self.gate.clean_at.store(0, Ordering::Release);
    }

    /// Lets hits through again if nothing is stale. Returns whether nothing is.
    pub(super) fn reopen(&self, table: &mut Table) -> bool {
        let is_clean = table.ledger(self).stale.is_empty();
        if is_clean {
            self.open();
        }
        is_clean
    }

    /// The caller must hold the table's lock, and know that nothing in it is stale.
    pub(super) fn open(&self) {
        if let Some(counter) = self.watcher.monitor.handled_counter() {
            self.gate.clean_at.store(counter + 1, Ordering::Release);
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
            let id = *table.ledger(self).stale.get(at)?;
            table.get(id).map(|watch| Stale { id, range: watch.range.clone() })
        };
        Ok((0..).map_while(describe).collect())
    }

    /// Calls `tell` with ranges that cover all of `stale`. One unmap of many needs only one call.
    pub(crate) fn cover(&self, stale: &[Stale], tell: impl Fn(&Range<usize>)) {
        let (mut told, hooks) = (0..0, self.hooks.filter(|_| stale.len() > 2));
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
            told.iter().for_each(|stale| table.remove(stale.id));
            self.reopen(table);
        }
    }

    /// Ends every watch, once the cache has gone.
    pub(crate) fn clear(&self) {
        if let Ok(table) = &mut self.watcher.table() {
            let all = Vec::from_iter(table.ledger(self).by_key.values().copied());
            all.into_iter().for_each(|id| table.remove(id));
        }
    }

    pub(super) fn note_refusal(&self, error: &Error) {
        self.counts.note_watch(false);
        if self.is_needed && !self.counts.has_watched() {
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
        let guard = Guard::on(plain.watcher, "test", plain.counts, Some(&HOOKS)).unwrap().leak();
        for page in [1, 3, 5, 9] {
            guard.around_pin(page, page << 12..(page + 1) << 12, || true, |is_pinned| *is_pinned);
        }
        HOOKS.note(0x1000..0x6000);
        simulator.unmap(0x1000..0xa000);
        let told = RefCell::new(Vec::new());
        guard.cover(&guard.stale().unwrap(), |range| told.borrow_mut().push(range.clone()));
        assert_eq!(told.take(), [0x1000..0x6000, 0x9000..0xa000]);
    }
}

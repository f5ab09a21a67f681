//! Which of libfabric's entries are stale.
//!
//! libfabric names an entry only by its address and length, which several domains can share. So
//! they share one watch, and go stale together. New subscriptions to a stale range are refused
//! until every domain has dropped it, since `valid` could not tell them from the old ones.
//!
//! Lock order: libfabric's lock, the monitor's drain, `table`.

use crate::{guest::lock, verdict::Counts};
use nix::sys::eventfd::EventFd;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::{
    hash::BuildHasher,
    sync::{
        atomic::{AtomicUsize, Ordering},
        Mutex, MutexGuard,
    },
};
use ummunotify::{Monitor, Result, WatchOptions};

/// An address and a length.
pub(super) type Key = (usize, usize);
pub(super) type Cookie = u64;

/// The slots of [`Subscriptions::fresh`]. libfabric keeps 1,024 entries for a domain by default.
const FRESH_SLOTS: usize = 1 << 14;

/// Before 2.1, libfabric never says that it has evicted an entry. At this many we drop them all.
const MOST_WITHOUT_UNSUBSCRIBE: usize = 1 << 16;

struct Watch {
    key: Key,
    /// It is 0 from the pin until the subscription.
    subscribers: usize,
    has_fired: bool,
}

#[derive(Default)]
struct Table {
    watches: FxHashMap<Cookie, Watch>,
    subscribed: FxHashMap<Key, Cookie>,
    /// Those of `subscribed` that have fired.
    stale: FxHashSet<Cookie>,
    last_cookie: Cookie,
}

pub(super) struct Subscriptions {
    pub(super) monitor: Monitor,
    /// Rings when there is something for [`Self::purge`].
    pub(super) bell: EventFd,
    pub(super) counts: &'static Counts,
    is_told_of_evictions: bool,
    /// Keys that were fresh at the last drain, so that a hit takes no lock. Only calls that hold
    /// libfabric's lock read or fill a slot, and anyone may clear one.
    fresh: Box<[[AtomicUsize; 2]; FRESH_SLOTS]>,
    table: Mutex<Table>,
}

impl Subscriptions {
    pub(super) fn new(
        monitor: Monitor,
        bell: EventFd,
        counts: &'static Counts,
        is_told_of_evictions: bool,
    ) -> Self {
        let fresh = Vec::from_iter((0..FRESH_SLOTS).map(|_| Default::default())).try_into();
        let fresh = fresh.unwrap_or_else(|_| unreachable!("the vector has that length"));
        Self { monitor, bell, counts, is_told_of_evictions, fresh, table: Mutex::default() }
    }

    /// Fails in a forked child, where the lock may be held for ever.
    fn table(&self) -> Result<MutexGuard<'_, Table>> {
        self.monitor.check_process().map(|()| lock(&self.table))
    }

    #[inline(always)]
    fn slot(&self, key: Key) -> &[AtomicUsize; 2] {
        &self.fresh[FxBuildHasher.hash_one(key.0) as usize % FRESH_SLOTS]
    }

    /// Starts a watch that a subscription can adopt, or else [`Self::abandon`] must end.
    pub(super) fn watch(&self, key: Key) -> Option<Cookie> {
        let table = &mut *self.table().ok()?;
        table.last_cookie += 1;
        let cookie = table.last_cookie;
        let (range, once) = (key.0..key.0.wrapping_add(key.1), WatchOptions::new().once());
        let has_fired = self.monitor.register_with(range, cookie, once).is_err();
        if has_fired {
            self.counts.note_watch(false);
        }
        table.watches.insert(cookie, Watch { key, subscribers: 0, has_fired });
        Some(cookie)
    }

    pub(super) fn abandon(&self, cookie: Cookie) {
        if let Ok(table) = &mut self.table() {
            self.remove(table, cookie);
        }
    }

    fn remove(&self, table: &mut Table, cookie: Cookie) {
        let Some(watch) = table.watches.remove(&cookie) else { return };
        // It fails only if the watch was refused, or has ended.
        let _ = self.monitor.deregister(cookie);
        if table.subscribed.get(&watch.key) == Some(&cookie) {
            table.subscribed.remove(&watch.key);
            table.stale.remove(&cookie);
            self.slot(watch.key)[1].store(0, Ordering::Release);
        }
    }

    /// Returns whether the entry may be cached. `early` is the watch from before its pin.
    ///
    /// From libfabric 2.1, an `unsubscribe` follows either way.
    pub(super) fn subscribe(&self, key: Key, early: Option<Cookie>) -> bool {
        let Some(cookie) = early.or_else(|| self.watch(key)) else { return false };
        let is_drained = self.drain().is_ok();
        let Ok(mut table) = self.table() else { return false };
        let table = &mut *table;
        let is_sound =
            is_drained && table.watches.get(&cookie).is_some_and(|watch| !watch.has_fired);
        // An older watch of this range has covered it since before this one is dropped.
        let kept = match table.subscribed.get(&key) {
            None if is_sound => {
                table.subscribed.insert(key, cookie);
                self.counts.note_watch(true);
                Some(cookie)
            }
            older => {
                let older = older.copied();
                self.remove(table, cookie);
                older
            }
        };
        let Some(watch) = kept.and_then(|kept| table.watches.get_mut(&kept)) else { return false };
        watch.subscribers += 1;
        let may_cache = is_sound && !watch.has_fired;
        if !self.is_told_of_evictions
            && table.subscribed.len() - table.stale.len() >= MOST_WITHOUT_UNSUBSCRIBE
        {
            Vec::from_iter(table.subscribed.values().copied())
                .into_iter()
                .for_each(|old| _ = self.fire(table, old));
        }
        may_cache
    }

    pub(super) fn unsubscribe(&self, key: Key) {
        let Ok(table) = &mut self.table() else { return };
        let Some(&cookie) = table.subscribed.get(&key) else { return };
        let Some(watch) = table.watches.get_mut(&cookie) else { return };
        watch.subscribers = watch.subscribers.saturating_sub(1);
        if watch.subscribers == 0 {
            self.remove(table, cookie);
        }
    }

    /// This runs on every hit. If it is false, [`Self::is_valid`] has the last word.
    #[inline(always)]
    pub(super) fn is_surely_valid(&self, key: Key) -> bool {
        let [start, len] = self.slot(key);
        !self.monitor.changed()
            && len.load(Ordering::Acquire) == key.1
            && start.load(Ordering::Relaxed) == key.0
            && key.1 != 0
    }

    /// A range that we do not know is not valid.
    pub(super) fn is_valid(&self, key: Key) -> bool {
        let Ok(table) = self.drain().and_then(|()| self.table()) else { return false };
        let is_fresh =
            table.subscribed.get(&key).is_some_and(|cookie| !table.stale.contains(cookie));
        if is_fresh {
            let [start, len] = self.slot(key);
            start.store(key.0, Ordering::Relaxed);
            len.store(key.1, Ordering::Release);
        }
        is_fresh
    }

    /// Returns whether that made a subscribed range stale.
    fn fire(&self, table: &mut Table, cookie: Cookie) -> bool {
        let Some(watch) = table.watches.get_mut(&cookie) else { return false };
        watch.has_fired = true;
        let key = watch.key;
        let is_news = table.subscribed.get(&key) == Some(&cookie) && table.stale.insert(cookie);
        if is_news {
            self.slot(key)[1].store(0, Ordering::Release);
            if table.stale.len() == 1 {
                let _ = self.bell.write(1);
            }
        }
        is_news
    }

    fn drain(&self) -> Result<()> {
        if !self.monitor.changed() {
            return Ok(());
        }
        self.monitor.process(|event| {
            if self.table().is_ok_and(|mut table| self.fire(&mut table, event.cookie)) {
                self.counts.note_change(false, event.unmapped);
            }
        })
    }

    /// Drains, and calls `notify`, with no lock held, for each range that libfabric should drop.
    /// Afterwards those ranges can be cached again.
    pub(super) fn purge(&self, notify: impl Fn(Key)) -> Result<()> {
        self.drain()?;
        let table = self.table()?;
        let stale = table
            .stale
            .iter()
            .filter_map(|&cookie| Some((cookie, table.watches.get(&cookie)?.key)));
        let stale = Vec::from_iter(stale);
        drop(table);
        for &(cookie, key) in &stale {
            notify(key);
            self.abandon(cookie);
        }
        if !stale.is_empty() && !self.table()?.stale.is_empty() {
            let _ = self.bell.write(1);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::eventfd::EfdFlags;
    use std::cell::RefCell;
    use ummunotify::Simulator;

    const A: Key = (0x1000, 0x1000);
    const B: Key = (0x8000, 0x1000);

    fn rig(is_told_of_evictions: bool) -> (Simulator, Subscriptions) {
        let (simulator, monitor) = Simulator::new().unwrap();
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK).unwrap();
        (
            simulator,
            Subscriptions::new(monitor, bell, Box::leak(Box::default()), is_told_of_evictions),
        )
    }

    fn valid(table: &Subscriptions, key: Key) -> bool {
        table.is_surely_valid(key) || table.is_valid(key)
    }

    fn purged(table: &Subscriptions) -> Vec<Key> {
        let keys = RefCell::new(Vec::new());
        table.purge(|key| keys.borrow_mut().push(key)).unwrap();
        keys.take()
    }

    #[test]
    fn two_domains_go_stale_together_and_caching_resumes_with_no_thread() {
        let (simulator, table) = rig(true);
        assert!([A, A, B].iter().all(|&key| table.subscribe(key, None) && valid(&table, key)));
        simulator.unmap(0x1000..0x2000);

        // The first domain registers again, while the second still has the old entry.
        assert!(!valid(&table, A));
        table.unsubscribe(A);
        assert!(!table.subscribe(A, None));
        table.unsubscribe(A);

        assert!(valid(&table, B) && !valid(&table, A));
        table.unsubscribe(A);
        assert!(table.subscribe(A, None) && valid(&table, A));
        assert_eq!(simulator.watches(), 2);
    }

    #[test]
    fn a_drain_inside_valid_wakes_the_thread() {
        let (simulator, table) = rig(true);
        assert!(table.subscribe(A, None) && table.subscribe(B, None));
        simulator.unmap(0x1000..0x2000);
        assert!(valid(&table, B));
        assert_eq!((table.bell.read(), purged(&table)), (Ok(1), vec![A]));
    }

    #[test]
    fn a_refused_watch_leaves_nothing_behind() {
        let (simulator, table) = rig(true);
        simulator.set_limit(0);
        assert!(!table.subscribe(A, None));
        table.unsubscribe(A);
        simulator.set_limit(1);
        assert!(table.subscribe(A, None) && valid(&table, A));
        assert_eq!(table.counts.to_string(), "1 watched, 0 changed, 1 left uncached");
    }

    #[test]
    fn an_unknown_range_is_not_valid() {
        let (_simulator, table) = rig(true);
        assert!(table.subscribe(A, None) && valid(&table, A));
        assert!(!valid(&table, B) && !valid(&table, (A.0, 8)) && !valid(&table, (0, 0)));
        table.unsubscribe(A);
        assert!(!valid(&table, A));
    }

    #[test]
    fn a_change_between_the_pin_and_the_subscription_is_refused() {
        let (simulator, table) = rig(true);
        let early = table.watch(A);
        simulator.unmap(0x1000..0x2000);
        assert!(!table.subscribe(A, early));
        assert_eq!(simulator.watches(), 0);
    }

    #[test]
    fn without_unsubscribe_a_purge_lets_caching_resume_and_bounds_the_watches() {
        let (simulator, table) = rig(false);
        assert!(table.subscribe(A, None));
        simulator.unmap(0x1000..0x2000);
        assert!(!table.subscribe(A, None));
        assert_eq!((purged(&table), simulator.watches()), (vec![A], 0));
        assert!((1..=MOST_WITHOUT_UNSUBSCRIBE).all(|page| table.subscribe((page << 12, 8), None)));
        assert_eq!((purged(&table).len(), simulator.watches()), (MOST_WITHOUT_UNSUBSCRIBE, 0));
    }
}

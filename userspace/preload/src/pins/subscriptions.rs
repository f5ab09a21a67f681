//! Watches for a cache that subscribes to a range only after it has pinned it, as libfabric does.
//!
//! A subscription is accepted only if its thread had seen the watch before, and so before its pin.
//! Where we see the pin coming, that is the first subscription. Otherwise the first is refused, and
//! its watch is kept for the next.
//!
//! An entry is named only by its address and length, which several domains can share. So they share
//! one watch, and go stale together. New subscriptions to a stale range are refused until the cache
//! has been told, since a hit could not tell them from the old ones.

use super::{
    held::Unwrapped,
    table::{Id, Key, Table},
    Registration, Tracker,
};

/// How many watches that no entry rests on are kept.
const MOST_SPARES: usize = 1 << 13;

/// Where evictions are not reported, we drop all entries at this many.
const MOST_WITHOUT_UNSUBSCRIBE: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(crate) struct Subscriptions {
    pub(crate) tracker: &'static Tracker,
    /// Whether each subscription ends with [`Self::unsubscribe`], even one that was refused.
    pub(crate) is_told_of_evictions: bool,
}

pub(super) fn this_thread() -> libc::pthread_t {
    // SAFETY: It has no preconditions.
    unsafe { libc::pthread_self() }
}

impl Subscriptions {
    /// Has a thread call `purge` soon after each change.
    pub(crate) fn start_purging(self, purge: fn()) {
        let watcher = self.tracker.watcher;
        if watcher.table().map(|mut table| table.cache(self.tracker).is_purged = true).is_ok() {
            watcher.start_helper().inspect(|helper| _ = helper.purge.set(purge));
        }
    }

    /// Watches `key` before this thread pins it. One that is only for on-demand paging needs no watch.
    pub(crate) fn before_pin(self, key: Key, is_on_demand: bool) {
        if let Ok(table) = &mut self.tracker.watcher.drained() {
            self.cover_this_thread(table, key, is_on_demand);
        }
    }

    fn cover_this_thread(self, table: &mut Table, key: Key, is_on_demand: bool) {
        let id = table.find(self.tracker, key).map(|(id, _)| id).unwrap_or_else(|| {
            let id = table.add(self.tracker, key, key.0..key.0.saturating_add(key.1));
            self.release(table, id);
            id
        });
        if !is_on_demand {
            table.arm(id);
        }
        let Some(watch) = table.get(id) else { return };
        watch.is_pinned = false;
        if !watch.covered_threads.contains(&this_thread()) {
            watch.covered_threads.push(this_thread());
        }
    }

    /// Hears that the pin of [`Self::before_pin`] has been made, in that protection domain.
    pub(crate) fn note_pinned(self, registration: Registration, domain: usize) {
        let (Ok(mut table), range) = (self.tracker.watcher.table(), &registration.range) else {
            return;
        };
        if let Some((watch, _)) = table.find(self.tracker, (range.start, range.len())) {
            table.add_unwrapped(Unwrapped {
                watch,
                registration,
                domain,
                unsubscribed: Some(this_thread()),
            });
        }
    }

    /// Returns whether the entry may be cached.
    pub(crate) fn subscribe(self, key: Key) -> bool {
        let Ok(table) = &mut self.tracker.watcher.drained() else { return false };
        table.note_pin(self.tracker, &(key.0..key.0.saturating_add(key.1)));
        let watch = table.find(self.tracker, key).map(|(_, watch)| watch);
        let may_cache =
            watch.is_some_and(|it| !it.is_stale() && it.covered_threads.contains(&this_thread()));
        if may_cache {
            self.tracker.counts.note_watch(true);
            for record in
                table.find(self.tracker, key).map(|it| it.1.records.clone()).unwrap_or_default()
            {
                let pin = table.unwrapped.by_record.get_mut(&record);
                pin.and_then(|pin| pin.unsubscribed.take_if(|thread| *thread == this_thread()));
            }
        } else {
            self.cover_this_thread(table, key, false);
        }
        match table.find(self.tracker, key) {
            Some((_, watch)) if self.is_told_of_evictions => {
                (watch.holders, watch.is_pinned) = (watch.holders + 1, may_cache);
            }
            Some((_, watch)) if may_cache => watch.holders = 1,
            _ => {}
        }

        let cache = table.cache(self.tracker);
        let fresh = cache.by_key.len() - cache.stale.len();
        if !self.is_told_of_evictions && fresh >= MOST_WITHOUT_UNSUBSCRIBE {
            Vec::from_iter(cache.by_key.values().copied())
                .into_iter()
                .for_each(|id| table.fire(id));
        }
        self.tracker.reopen(table);
        may_cache
    }

    pub(crate) fn unsubscribe(self, key: Key) {
        let (true, Ok(table)) = (self.is_told_of_evictions, &mut self.tracker.watcher.table())
        else {
            return;
        };
        if let Some((id, _)) = table.find(self.tracker, key) {
            self.release(table, id);
        }
    }

    /// Takes a holder away. A watch that is left with none becomes a spare, if it is still good.
    fn release(self, table: &mut Table, id: Id) {
        let Some(watch) = table.get(id) else { return };
        watch.holders = watch.holders.saturating_sub(1);
        watch.is_pinned &= watch.holders > 0;
        if watch.holders > 0 {
            return;
        } else if watch.is_stale() {
            return table.remove(id);
        } else if std::mem::replace(&mut watch.is_a_spare, true) {
            return;
        }
        let spares = &mut table.cache(self.tracker).spares;
        spares.push_back(id);
        let Some(oldest) = (spares.len() > MOST_SPARES).then(|| spares.pop_front()).flatten()
        else {
            return;
        };
        match table.get(oldest) {
            Some(watch) if watch.holders > 0 => watch.is_a_spare = false,
            _ => table.remove(oldest),
        }
    }

    /// Whether the entry is fresh. [`Tracker::is_current`] says so sooner, of all entries.
    pub(crate) fn is_valid(self, key: Key) -> bool {
        let Ok(table) = &mut self.tracker.watcher.drained() else { return false };
        self.tracker.reopen(table)
            || table.find(self.tracker, key).is_some_and(|(_, it)| it.holders > 0 && !it.is_stale())
    }

    /// Calls `tell`, with no lock held, for each range that the cache must drop. Only then can those
    /// ranges be cached again.
    pub(crate) fn purge(self, tell: impl Fn(Key)) {
        if let Some(stale) =
            (!self.tracker.is_current()).then(|| self.tracker.stale().ok()).flatten()
        {
            stale.iter().for_each(|stale| tell((stale.range.start, stale.range.len())));
            self.tracker.retire(&stale);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;
    use ummunotify::Simulator;

    const A: Key = (0x1000, 0x1000);
    const B: Key = (0x8000, 0x1000);

    fn rig(is_told_of_evictions: bool) -> (Simulator, Subscriptions) {
        let (simulator, [tracker]) = super::super::rig();
        (simulator, Subscriptions { tracker, is_told_of_evictions })
    }

    /// A pin that we see coming, and its subscription.
    fn cache(all: Subscriptions, key: Key) -> bool {
        all.before_pin(key, false);
        subscribe(all, key)
    }

    fn subscribe(all: Subscriptions, key: Key) -> bool {
        all.subscribe(key) || (all.unsubscribe(key), false).1
    }

    fn valid(all: Subscriptions, key: Key) -> bool {
        all.tracker.is_current() || all.is_valid(key)
    }

    fn purged(all: Subscriptions) -> Vec<Key> {
        let keys = RefCell::new(Vec::new());
        all.purge(|key| keys.borrow_mut().push(key));
        keys.take()
    }

    #[test]
    fn two_domains_go_stale_together_and_caching_resumes_with_no_thread() {
        let (simulator, all) = rig(true);
        assert!([A, A, B].iter().all(|&key| cache(all, key) && valid(all, key)));
        simulator.unmap(0x1000..0x2000);

        // The first domain registers again, while the second still has the old entry.
        assert!(!valid(all, A));
        all.unsubscribe(A);
        assert!(!cache(all, A));

        assert!(valid(all, B) && !valid(all, A));
        all.unsubscribe(A);
        assert!(cache(all, A) && valid(all, A));
        assert_eq!(simulator.watches(), 2);
    }

    #[test]
    fn a_false_alarm_spares_an_entry_only_if_we_would_know_of_its_eviction() {
        for is_told_of_evictions in [true, false] {
            let (simulator, all) = rig(is_told_of_evictions);
            assert!(cache(all, A));
            simulator.false_alarm(0x1000..0x2000);
            assert_eq!(valid(all, A), is_told_of_evictions);
        }
    }

    #[test]
    fn a_refused_watch_leaves_nothing_behind() {
        let (simulator, all) = rig(true);
        assert!(cache(all, B));
        simulator.set_limit(1);
        assert!(!cache(all, A) && valid(all, B) && purged(all).is_empty());
        simulator.set_limit(2);
        assert!(cache(all, A) && valid(all, A));
    }

    #[test]
    fn a_change_between_the_pin_and_the_subscription_is_refused() {
        let (simulator, all) = rig(true);
        all.before_pin(A, false);
        simulator.unmap(0x1000..0x2000);
        assert!(!subscribe(all, A));
    }

    #[test]
    fn a_pin_that_we_did_not_see_is_cached_from_its_threads_second_time() {
        for is_told_of_evictions in [true, false] {
            let (_simulator, all) = rig(is_told_of_evictions);
            assert!(!subscribe(all, A));
            // Another thread's pin may be older than that watch.
            assert!(!std::thread::spawn(move || subscribe(all, A)).join().unwrap());
            assert!(subscribe(all, A));
        }
    }

    #[test]
    fn watches_that_no_entry_rests_on_are_bounded() {
        let (simulator, all) = rig(true);
        assert!(cache(all, A));
        (16..3 * MOST_SPARES).for_each(|page| all.before_pin((page << 12, 8), false));
        assert_eq!(simulator.watches(), MOST_SPARES + 1);
        simulator.unmap(0..usize::MAX);
        assert_eq!((purged(all), simulator.watches()), (vec![A], 0));
    }

    #[test]
    fn without_unsubscribe_a_purge_lets_caching_resume_and_bounds_the_watches() {
        let (simulator, all) = rig(false);
        assert!(cache(all, A));
        simulator.unmap(0x1000..0x2000);
        assert!(!cache(all, A));
        assert_eq!((purged(all), simulator.watches()), (vec![A], 0));
        assert!((1..=MOST_WITHOUT_UNSUBSCRIBE).all(|page| cache(all, (page << 12, 8))));
        assert_eq!((purged(all).len(), simulator.watches()), (MOST_WITHOUT_UNSUBSCRIBE, 0));
    }
}

//! Which of libfabric's entries are stale.
//!
//! libfabric names an entry only by its address and length, which several domains can share. So
//! they share one watch, and go stale together. Until the last of them has unsubscribed, new
//! subscriptions to that range are refused, since `valid` could not tell them from the old ones.
//!
//! Lock order: libfabric's lock, the monitor's drain, `table`.

use nix::sys::eventfd::EventFd;
use std::{
    collections::{HashMap, HashSet},
    sync::{
        atomic::{AtomicBool, Ordering},
        Mutex, MutexGuard, PoisonError,
    },
};
use ummunotify::{Monitor, Result};

/// An address and a length.
pub type Key = (usize, usize);

struct Subscription {
    count: usize,
    /// `None` if the device refused the watch.
    cookie: Option<u64>,
}

#[derive(Default)]
struct Table {
    by_key: HashMap<Key, Subscription>,
    by_cookie: HashMap<u64, Key>,
    stale: HashSet<Key>,
    /// Also the last cookie.
    watches: u64,
    fired: u64,
    refused: u64,
}

pub struct Subscriptions {
    pub monitor: Monitor,
    /// Rings when a drain has found something for [`Self::stale`].
    pub bell: EventFd,
    /// Whether `table.stale` has anything. It is set before the monitor's `changed` turns false.
    any_stale: AtomicBool,
    table: Mutex<Table>,
}

impl Subscriptions {
    pub fn new(monitor: Monitor, bell: EventFd) -> Self {
        Self { monitor, bell, any_stale: AtomicBool::new(false), table: Mutex::default() }
    }

    /// Fails in a forked child, where the lock may be held for ever.
    fn table(&self) -> Result<MutexGuard<'_, Table>> {
        self.monitor.check_process()?;
        Ok(self.table.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn mark_stale(&self, table: &mut Table, key: Key) -> bool {
        self.any_stale.store(true, Ordering::Release);
        table.stale.insert(key)
    }

    /// Returns whether the entry may be cached. An `unsubscribe` follows either way.
    pub fn subscribe(&self, key: Key) -> bool {
        let Ok(table) = &mut self.table() else { return false };
        if let Some(subscription) = table.by_key.get_mut(&key) {
            subscription.count += 1;
            return !table.stale.contains(&key);
        }
        let cookie = table.watches + 1;
        let watched = self.monitor.register(key.0..key.0.wrapping_add(key.1), cookie).is_ok();
        table.by_key.insert(key, Subscription { count: 1, cookie: watched.then_some(cookie) });
        if watched {
            table.watches = cookie;
            table.by_cookie.insert(cookie, key);
        } else {
            table.refused += 1;
            self.mark_stale(table, key);
        }
        watched
    }

    pub fn unsubscribe(&self, key: Key) {
        let Ok(table) = &mut self.table() else { return };
        let Some(subscription) = table.by_key.get_mut(&key) else { return };
        subscription.count -= 1;
        if subscription.count > 0 {
            return;
        }
        if let Some(cookie) = table.by_key.remove(&key).and_then(|last| last.cookie) {
            table.by_cookie.remove(&cookie);
            // It cannot fail for a cookie that we registered, and a stray event would be ignored.
            let _ = self.monitor.deregister(cookie);
        }
        table.stale.remove(&key);
        self.any_stale.store(!table.stale.is_empty(), Ordering::Release);
    }

    /// Runs on every hit.
    #[inline]
    pub fn is_valid(&self, key: Key) -> bool {
        (!self.monitor.changed() && !self.any_stale.load(Ordering::Acquire)) || self.look_up(key)
    }

    #[cold]
    fn look_up(&self, key: Key) -> bool {
        (!self.monitor.changed() || self.drain().is_ok())
            && self.table().is_ok_and(|table| !table.stale.contains(&key))
    }

    fn drain(&self) -> Result<()> {
        let mut found = false;
        let result = self.monitor.process(|event| {
            let Ok(table) = &mut self.table() else { return };
            let key = table.by_cookie.get(&event.cookie).copied();
            if key.is_some_and(|key| self.mark_stale(table, key)) {
                table.fired += 1;
                found = true;
            }
        });
        if found {
            let _ = self.bell.write(1);
        }
        result
    }

    /// Drains, silences the bell, and returns what libfabric should drop.
    pub fn stale(&self) -> Result<Vec<Key>> {
        self.drain()?;
        let _ = self.bell.read();
        Ok(self.table()?.stale.iter().copied().collect())
    }

    pub fn summary(&self) -> Result<String> {
        let Table { watches, fired, refused, .. } = *self.table()?;
        Ok(format!("watches={watches} fired={fired} refused_watches={refused}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::eventfd::EfdFlags;
    use ummunotify::Simulator;

    const A: Key = (0x1000, 0x1000);
    const B: Key = (0x8000, 0x1000);

    fn rig() -> (Simulator, Subscriptions) {
        let (simulator, monitor) = Simulator::new().unwrap();
        (
            simulator,
            Subscriptions::new(monitor, EventFd::from_flags(EfdFlags::EFD_NONBLOCK).unwrap()),
        )
    }

    #[test]
    fn two_domains_go_stale_together_and_caching_resumes_with_no_thread() {
        let (simulator, table) = rig();
        assert!(table.subscribe(A) && table.subscribe(A) && table.subscribe(B));
        simulator.unmap(0x1000..0x2000);

        // The first domain registers again, while the second still has the old entry.
        assert!(!table.is_valid(A));
        table.unsubscribe(A);
        assert!(!table.subscribe(A));
        table.unsubscribe(A);

        assert!(table.is_valid(B) && !table.is_valid(A));
        table.unsubscribe(A);
        assert!(table.subscribe(A) && table.is_valid(A));
        assert_eq!(simulator.watches(), 2);
    }

    #[test]
    fn a_drain_inside_valid_wakes_the_thread() {
        let (simulator, table) = rig();
        assert!(table.subscribe(A) && table.subscribe(B));
        simulator.unmap(0x1000..0x2000);
        assert!(table.is_valid(B));
        assert_eq!(table.bell.read(), Ok(1));
        assert_eq!(table.stale().unwrap(), [A]);
    }

    #[test]
    fn a_refused_watch_leaves_nothing_behind() {
        let (simulator, table) = rig();
        simulator.set_limit(0);
        assert!(!table.subscribe(A));
        table.unsubscribe(A);
        simulator.set_limit(1);
        assert!(table.subscribe(A) && table.is_valid(A));
        assert_eq!(table.summary().unwrap(), "watches=1 fired=0 refused_watches=1");
    }
}

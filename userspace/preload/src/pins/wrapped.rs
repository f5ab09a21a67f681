//! Watches for a cache that lets us wrap its pin, so that the watch can come first.

use super::{Tracker, Watcher};
use crate::host::{preserving_thread_state, uncancelled};
use std::{cell::Cell, ops::Range, path::Path};

/// What a wrapped pin has asked of libibverbs so far. The greatest counts.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Seen {
    Nothing,
    /// The adapter follows the page tables itself.
    OnDemand,
    Pinned,
    /// Peers may use it too.
    PinnedForPeers,
}

thread_local! {
    /// It is `None` outside [`Tracker::around_pin`].
    static SEEN: Cell<Option<Seen>> = const { Cell::new(None) };
}

impl Tracker {
    /// Watches `range`, and then calls `pin`. `record` is the address of the cache's own record of
    /// the registration. Returns what `pin` does, whose success `is_pinned` tells.
    pub(crate) fn around_pin<S>(
        &'static self,
        record: usize,
        range: Range<usize>,
        pin: impl FnOnce() -> S,
        is_pinned: impl FnOnce(&S) -> bool,
    ) -> S {
        uncancelled(|| {
            let add = || {
                let mut table = self.watcher.table().ok()?;
                let id = table.add(self, (record, 0), range.clone());
                table.get(id)?.is_pinning = true;
                Some((id, table.arm(id)))
            };
            let added = preserving_thread_state(add);
            let (status, seen) = SEEN.with(|cell| {
                let outer = cell.replace(Some(Seen::Nothing));
                let (status, seen) = (pin(), cell.get());
                cell.set(outer.and(outer.max(seen)));
                (status, seen)
            });

            preserving_thread_state(|| {
                let (Some((id, is_armed)), Ok(mut table)) = (added, self.watcher.table()) else {
                    return;
                };
                if !is_pinned(&status) {
                    return table.remove(id);
                }
                if is_armed {
                    self.counts.note_watch(true);
                }
                // knem may have pinned it too, where we cannot see.
                if seen == Some(Seen::OnDemand) && !Path::new("/dev/knem").exists() {
                    table.disarm(id);
                    table.dormant.entry(range.start).or_default().push(id);
                }
                table.note_pin(self, &range);
                let _ = table.drain(self.watcher, range);
                if let Some(watch) = table.get(id) {
                    (watch.is_pinned, watch.is_pinning) = (seen >= Some(Seen::Pinned), false);
                    watch.is_remote = seen == Some(Seen::PinnedForPeers);
                }
                self.reopen(&mut table);
            });
            status
        })
    }

    /// Whether `record` has been pinned, and not yet released or found to be stale.
    pub(crate) fn knows(&self, record: usize) -> bool {
        self.watcher.table().is_ok_and(|mut table| table.find(self, (record, 0)).is_some())
    }

    /// Ends the watch of a registration that its cache has released.
    pub(crate) fn unpinned(&self, record: usize) {
        let Ok(table) = &mut self.watcher.table() else { return };
        if let Some((id, _)) = table.find(self, (record, 0)) {
            table.remove(id);
        }
        table.release_record(self.watcher, record);
    }
}

/// Returns whether the pin that this thread is about to make is one that a tracker has wrapped.
pub(crate) fn is_for_a_tracker(is_on_demand: bool, is_remote: bool) -> bool {
    let (before, pinned) =
        (SEEN.get(), if is_remote { Seen::PinnedForPeers } else { Seen::Pinned });
    let now = if is_on_demand { Seen::OnDemand } else { pinned };
    SEEN.set(before.map(|before| before.max(now)));
    before.is_some()
}

/// A cache can add a device to a registration later, outside the pin that we wrap. One that has
/// pinned nothing so far needs its watch from then on.
pub(crate) fn before_stray_pin(start: usize) {
    let Some(Ok(table)) = &mut Watcher::get().map(Watcher::table) else { return };
    table.dormant.remove(&start).into_iter().flatten().for_each(|id| _ = table.arm(id));
}

/// Keeps what such a pin has fired from being counted as a change.
pub(crate) fn after_stray_pin(range: Range<usize>) {
    let Some(watcher) = Watcher::get().filter(|watcher| watcher.monitor.changed()) else { return };
    let _ = watcher.table().and_then(|mut table| table.drain(watcher, range));
}

#[cfg(test)]
mod tests {
    use super::{super::rig, *};

    const PAGE: Range<usize> = 0x1000..0x2000;

    fn pin(tracker: &'static Tracker, range: Range<usize>) {
        tracker.around_pin(1, range, || true, |is_pinned| *is_pinned);
    }

    #[test]
    fn retiring_spares_a_new_registration_at_the_old_address() {
        let (simulator, [tracker]) = rig();
        pin(tracker, PAGE);
        simulator.unmap(PAGE);
        let stale = tracker.stale().unwrap();
        assert!(stale.len() == 1 && !tracker.is_current());
        tracker.unpinned(1);
        pin(tracker, PAGE);
        tracker.retire(&stale);
        assert!(tracker.is_current() && simulator.watches() == 1);
    }

    #[test]
    fn a_false_alarm_spares_only_a_finished_pin() {
        let (simulator, [tracker]) = rig();
        tracker.around_pin(1, PAGE, || is_for_a_tracker(false, false), |is_pinned| *is_pinned);
        simulator.false_alarm(PAGE);
        assert!(!tracker.is_current() && tracker.is_fresh() && simulator.watches() == 1);

        let racing = || (simulator.false_alarm(PAGE), is_for_a_tracker(false, false)).1;
        tracker.around_pin(1, PAGE, racing, |is_pinned| *is_pinned);
        tracker.retire(&tracker.stale().unwrap());
        assert_eq!(simulator.watches(), 0);
    }

    #[test]
    fn another_caches_stale_registration_does_not_hold_up_hits() {
        let (simulator, [busy, idle]) = rig();
        pin(idle, PAGE);
        simulator.unmap(PAGE);
        assert!(!busy.is_current() && busy.is_fresh() && busy.is_current());
        assert!(!idle.is_fresh() && !idle.is_current());
    }

    #[test]
    fn a_refused_watch_is_stale_from_the_start() {
        let (simulator, [tracker]) = rig();
        pin(tracker, PAGE);
        simulator.set_limit(0);
        pin(tracker, PAGE);
        assert!(!tracker.is_current());
        tracker.retire(&tracker.stale().unwrap());
        assert!(tracker.is_current());
    }

    #[test]
    fn what_pins_nothing_or_lies_beyond_user_space_is_never_stale() {
        let (simulator, [plain]) = rig();
        let kind = super::super::Kind { watches_device_memory: true, ..Default::default() };
        let tracker = Tracker::on(plain.watcher, "test", plain.counts, kind).unwrap();
        tracker.around_pin(2, PAGE, || is_for_a_tracker(true, false), |is_pinned| *is_pinned);
        pin(tracker, 0xff00 << 48..(0xff00 << 48) + 4096);
        simulator.unmap(PAGE);
        assert!(tracker.is_fresh() && !is_for_a_tracker(false, false));
    }
}

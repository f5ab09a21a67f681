//! Watches for a cache that lets us wrap its pin, so that the watch can come first.

use super::{Guard, Watcher};
use crate::host::{keeping_errno, uncancelled};
use std::{cell::Cell, ops::Range, path::Path};
use ummunotify_stacks::verdict::misses;

/// What a wrapped pin has asked of libibverbs so far. The greatest counts.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Seen {
    Nothing,
    /// The adapter follows the page tables itself.
    OnDemand,
    Pinned,
}

thread_local! {
    /// It is `None` outside [`Guard::around_pin`].
    static SEEN: Cell<Option<Seen>> = const { Cell::new(None) };
}

impl Guard {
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
            let added = self.watcher.table().map(|mut table| {
                let id = table.add(self, (record, 0), range.clone());
                table.get(id).into_iter().for_each(|watch| watch.is_pinning = true);
                (id, table.arm(id))
            });
            let (status, seen) = SEEN.with(|cell| {
                let outer = cell.replace(Some(Seen::Nothing));
                let (status, seen) = (pin(), cell.get());
                cell.set(outer.and(outer.max(seen)));
                (status, seen)
            });

            let (Ok((id, is_armed)), Ok(mut table)) = (added, self.watcher.table()) else {
                return status;
            };
            keeping_errno(|| {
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
                if misses::are_any_listed() {
                    misses::note_pin(&self.name, &range);
                }
                let _ = table.drain(&self.watcher.monitor, range);
                if let Some(watch) = table.get(id) {
                    (watch.is_held, watch.is_pinning) = (seen == Some(Seen::Pinned), false);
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
    }
}

/// Returns whether the pin that this thread is about to make is one that a guard has wrapped.
pub(crate) fn is_for_a_guard(is_on_demand: bool) -> bool {
    let (before, now) = (SEEN.get(), if is_on_demand { Seen::OnDemand } else { Seen::Pinned });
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
    let _ = watcher.table().and_then(|mut table| table.drain(&watcher.monitor, range));
}

#[cfg(test)]
mod tests {
    use super::{super::rig, *};

    const PAGE: Range<usize> = 0x1000..0x2000;

    fn pin(guard: &'static Guard, range: Range<usize>) {
        guard.around_pin(1, range, || true, |is_pinned| *is_pinned);
    }

    #[test]
    fn retiring_spares_a_new_registration_at_the_old_address() {
        let (simulator, [guard]) = rig();
        pin(guard, PAGE);
        simulator.unmap(PAGE);
        let stale = guard.stale().unwrap();
        assert!(stale.len() == 1 && !guard.is_open());
        guard.unpinned(1);
        pin(guard, PAGE);
        guard.retire(&stale);
        assert!(guard.is_open() && simulator.watches() == 1);
    }

    #[test]
    fn a_false_alarm_spares_only_a_finished_pin() {
        let (simulator, [guard]) = rig();
        guard.around_pin(1, PAGE, || is_for_a_guard(false), |is_pinned| *is_pinned);
        simulator.false_alarm(PAGE);
        assert!(!guard.is_open() && guard.is_fresh() && simulator.watches() == 1);

        let racing = || (simulator.false_alarm(PAGE), is_for_a_guard(false)).1;
        guard.around_pin(1, PAGE, racing, |is_pinned| *is_pinned);
        guard.retire(&guard.stale().unwrap());
        assert_eq!(simulator.watches(), 0);
    }

    #[test]
    fn another_caches_stale_registration_does_not_hold_up_hits() {
        let (simulator, [busy, idle]) = rig();
        pin(idle, PAGE);
        simulator.unmap(PAGE);
        assert!(!busy.is_open() && busy.is_fresh() && busy.is_open());
        assert!(!idle.is_fresh() && !idle.is_open());
    }

    #[test]
    fn a_refused_watch_is_stale_from_the_start() {
        let (simulator, [guard]) = rig();
        pin(guard, PAGE);
        simulator.set_limit(0);
        pin(guard, PAGE);
        assert!(!guard.is_open());
        guard.retire(&guard.stale().unwrap());
        assert!(guard.is_open());
    }

    #[test]
    fn what_pins_nothing_or_lies_beyond_user_space_is_never_stale() {
        let (simulator, [guard]) = rig();
        guard.around_pin(2, PAGE, || is_for_a_guard(true), |is_pinned| *is_pinned);
        pin(guard, 0xff00 << 48..(0xff00 << 48) + 4096);
        simulator.unmap(PAGE);
        assert!(guard.is_fresh() && !is_for_a_guard(false));
    }
}

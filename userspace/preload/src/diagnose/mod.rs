//! Finds out what the drain's marks mean, and tells the verdict. It holds the table's lock only to take work
//! and to put results back, so transfers go on meanwhile.

mod causes;
mod helper;
mod pages;
mod python;
pub(crate) mod trace;

use crate::{
    host::{lock, preserving_thread_state},
    pins::{queue::Task, Watcher},
};
pub(crate) use helper::Helper;
pub(crate) use pages::{check, quiet_owner};
use std::{
    fs,
    os::fd::{AsRawFd, RawFd},
    time::Duration,
};
use ummunotify_report::verdict::{self, misses};

/// Does every task in the queue, after those that another thread has taken from it. Their records are in the
/// report when it returns, whichever thread has made them.
#[cold]
pub(crate) fn work_through_the_queue(watcher: &Watcher) {
    preserving_thread_state(|| {
        let alone = lock(&watcher.diagnosing);
        let next = || lock(&watcher.table).queue.pop_front();
        while let Some(task) = next() {
            match task {
                Task::Report(holder, change) => causes::report(holder, &change),
                Task::NotePin(tracker, range) => misses::note_pin(&tracker.name, &range),
                Task::Compare(suspicion) => watcher.report_if_replaced(&suspicion),
                Task::Identify(pin, freed) => watcher.identify_late(&pin, &freed),
                Task::CountIfOutlived(pin, freed) => watcher.count_if_outlived(&pin, &freed),
            }
        }
        drop(alone);
        verdict::flush();
    });
}

impl Watcher {
    /// Hears of the last changes, and waits for other threads to report theirs. `exit` may have been
    /// called from a signal handler in the middle of our own work, so it does not wait for ever.
    pub(crate) fn finish(&self) {
        let is_free = |_: &u32| {
            let is_free = self.diagnosing.try_lock().is_ok() && self.table.try_lock().is_ok();
            is_free || (std::thread::sleep(Duration::from_millis(1)), false).1
        };
        if self.monitor.check_process().is_err() || !(0..2000).any(|it| is_free(&it)) {
            return;
        }
        if let Ok(mut table) = self.drained() {
            table.release_checked(self, |_| true);
            table.report_what_has_outlasted();
        }
        work_through_the_queue(self);
    }
}

/// The descriptors with which the program has opened the device itself, as it has if it uses our cache.
pub(crate) fn programs_monitors() -> impl Iterator<Item = RawFd> {
    let mut ours = crate::adapters::replaced::descriptors();
    ours.extend(Watcher::get().map(|watcher| watcher.monitor.as_raw_fd()));
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    open.filter(|it| {
        fs::read_link(it.path()).is_ok_and(|it| it.as_os_str() == ummunotify::DEVICE_PATH)
    })
    .filter_map(|it| it.file_name().to_str()?.parse().ok())
    .filter(move |fd| !ours.contains(fd))
}

/// Whether one of those has had an event. The program may then know of a change, and be about to release its pin.
fn program_has_had_events() -> bool {
    let fdinfo = |fd| fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap_or_default();
    programs_monitors().any(|fd| !fdinfo(fd).contains("ummunotify-counter:\t0\n"))
}

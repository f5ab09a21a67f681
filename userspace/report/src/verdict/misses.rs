//! The changes that a transport knew nothing of: listing them, and telling the user.

use super::{
    journal::{journal, Journal},
    output::say_once,
    stop,
};
use crate::{Frame, Holder, Miss, PythonStack};
use std::{
    ops::Range,
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        Arc, MutexGuard,
    },
};
use ummunotify_launch::options::is_required;

/// The paths and the build IDs of the files that a stack trace passes through.
pub type BuildIds = Vec<(String, String)>;

/// How many a record lists. It counts the rest.
const MOST_LISTED: usize = 64;

/// How many of those may be for one buffer. The last stands for any more.
const MOST_OF_A_BUFFER: usize = 4;

/// For how many changes to held registrations a process prints a line.
const MOST_LINES: usize = 8;

/// The range of each listed miss that a cache without us would still have. Hooks clear these from
/// inside `free`, where they cannot take a lock.
static KEPT: [[AtomicUsize; 2]; MOST_LISTED] =
    [const { [const { AtomicUsize::new(0) }; 2] }; MOST_LISTED];
static LISTED: AtomicUsize = AtomicUsize::new(0);

fn kept() -> impl Iterator<Item = (usize, Range<usize>)> {
    let range = |[start, end]: &[AtomicUsize; 2]| start.load(Relaxed)..end.load(Relaxed);
    KEPT[..LISTED.load(Relaxed)].iter().map(range).enumerate().filter(|(_, it)| !it.is_empty())
}

fn is_same_buffer(a: &Miss, b: &Miss) -> bool {
    (a.holder, a.start, a.end, &a.name) == (b.holder, b.start, b.end, &b.name)
}

/// Whether the other functions here have anything to do.
#[inline]
pub fn are_any_listed() -> bool {
    LISTED.load(Relaxed) != 0
}

/// The position of this very change, if a post over its pages and its event have both led to it.
fn position(journal: &Journal, miss: &Miss) -> Option<usize> {
    let is_it = |other: &Miss| is_same_buffer(other, miss) && other.time == miss.time;
    journal.misses.iter().position(is_it).filter(|_| miss.holder == Holder::Transport)
}

/// Counts a miss. `complete` is called if it is to be listed, to add what is slow to find out.
pub fn add(miss: Miss, complete: impl FnOnce(&mut Miss) -> BuildIds) {
    let (mut journal, miss, is_new) = list(miss, complete);
    let advice = advice(&journal, &miss);
    if miss.holder == Holder::Transport && is_required() {
        stop(
            journal,
            &format!("{}. Fresh pages are required, so the job stops. {advice}", news(&miss)),
        );
    }
    let missed = journal.record.missed();
    if is_new || missed <= 4 * MOST_LISTED as u64 || missed.is_power_of_two() {
        journal.save();
    }
    let most = if miss.holder == Holder::Cache { 1 } else { MOST_LINES };
    let count = journal.misses.iter().filter(|other| other.holder == miss.holder).count();
    let (job, topic) =
        (journal.job, format!("{:?} {count} {}", miss.holder, journal.record.program));
    drop(journal);
    if is_new && count <= most && !job.is_quiet {
        say_once(job, &topic, &format!("{}. {advice}", news(&miss)));
    }
}

/// Returns the miss as it is listed, and whether it has got a new entry.
fn list(
    mut miss: Miss,
    complete: impl FnOnce(&mut Miss) -> BuildIds,
) -> (MutexGuard<'static, Journal>, Miss, bool) {
    let earlier = |journal: &Journal, miss: &Miss| {
        let listed = &journal.misses;
        let earlier =
            Vec::from_iter((0..listed.len()).filter(|&at| is_same_buffer(&listed[at], miss)));
        (earlier.len() < MOST_OF_A_BUFFER && listed.len() < MOST_LISTED, earlier.last().copied())
    };
    let has_room = earlier(&journal(), &miss).0;
    let (build_ids, mut journal) =
        (if has_room { complete(&mut miss) } else { Vec::new() }, journal());
    if let Some(known) = position(&journal, &miss).map(|at| journal.misses[at].clone()) {
        return (journal, known, false);
    }
    journal.record.missed = Some(journal.record.missed() + 1);
    journal.show();
    let (has_room, latest) = earlier(&journal, &miss);
    miss.number = if has_room { Some(journal.misses.len()) } else { latest };
    let Some(at) = miss.number else { return (journal, miss, false) };
    KEPT[at][0].store(miss.start as usize, Relaxed);
    KEPT[at][1].store(if miss.holder == Holder::Cache { miss.end as usize } else { 0 }, Relaxed);
    journal.unwritten.insert(at);
    if has_room {
        journal.record.build_ids.extend(build_ids);
        journal.misses.push(miss.clone());
        LISTED.store(at + 1, Relaxed);
    } else {
        journal.misses[at].times += 1;
    }
    (journal, miss, has_room)
}

/// Calls `change` for each listed miss, and records those for which it returns true.
fn update(journal: &mut Journal, mut change: impl FnMut(&mut Miss) -> bool) {
    let changed =
        Vec::from_iter(journal.misses.iter_mut().filter_map(|it| change(it).then_some(it.number)?));
    if !changed.is_empty() {
        journal.unwritten.extend(changed);
        journal.save();
    }
}

fn advice(journal: &Journal, miss: &Miss) -> String {
    match journal.writer {
        Some(writer) if !miss.registered_at.is_empty() => {
            format!("`ummunotify report {}` says where", writer.path.display())
        }
        _ => "To learn where, use `ummunotify run --trace`".into(),
    }
}

fn news(miss: &Miss) -> String {
    let name = &miss.name;
    match miss.holder {
        Holder::Cache => format!("{name} missed a change, and we caught it: {miss}"),
        _ => format!(
            "NOT protected: {miss} while {name} had it registered, and it has the old pages"
        ),
    }
}

/// Hears that a transport's own hooks have seen `range` go. It neither locks nor allocates.
pub fn note_release(range: &Range<usize>) {
    let overlapping = kept().filter(|(_, kept)| kept.start < range.end && range.start < kept.end);
    overlapping.for_each(|(at, _)| KEPT[at][1].store(0, Relaxed));
}

/// Hears that the cache `name` has had to pin `range`, which an old registration may have served.
pub fn note_pin(name: &str, range: &Range<usize>) {
    for (at, _) in kept().filter(|(_, kept)| kept.start <= range.start && range.end <= kept.end) {
        update(&mut journal(), |miss| {
            let is_it = miss.number == Some(at) && miss.name == name;
            is_it.then(|| KEPT[at][1].store(0, Relaxed));
            is_it && miss.used_again.replace(true) != Some(true)
        });
    }
}

/// Gives the stack trace of `thread` to each miss that is waiting for it.
pub fn note_trace(
    thread: u32,
    frames: impl FnOnce(&mut BuildIds) -> Vec<Frame>,
    python: Option<&PythonStack>,
) {
    if journal().misses.iter().all(|miss| miss.thread != Some(thread)) {
        return;
    }
    let mut build_ids = Vec::new();
    let (frames, mut journal) = (frames(&mut build_ids), journal());
    journal.record.build_ids.extend(build_ids);
    update(&mut journal, |miss| {
        let is_its = miss.thread.take_if(|its| *its == thread).is_some();
        is_its
            .then(|| (miss.changed_at, miss.changed_in_python) = (frames.clone(), python.cloned()));
        is_its
    });
}

/// Hears that Python's frames have arrived in `stack`.
pub fn note_python(stack: &PythonStack) {
    update(&mut journal(), |miss| {
        let mut stacks = miss.registered_in_python.iter().chain(&miss.changed_in_python);
        stacks.any(|its| Arc::ptr_eq(&its.0, &stack.0))
    });
}

/// Hears that a transport is about to use the old pages of `miss`. If `stops`, the process ends here.
pub fn note_use(miss: Miss, complete: impl FnOnce(&mut Miss) -> BuildIds, stops: bool) {
    let (mut journal, miss, _) = list(miss, complete);
    update(&mut journal, |other| {
        other.number == miss.number && other.used_again.replace(true) != Some(true)
    });
    let end =
        if stops { "so the job stops (--keep-caches lets it go on)" } else { "and it goes on" };
    let (name, advice) = (&miss.name, advice(&journal, &miss));
    let message = format!(
        "{name} has posted work over stale pages: {miss} after it was registered. The wrong bytes \
         would move, {end}. {advice}"
    );
    if stops {
        stop(journal, &message);
    }
    let (job, missed) = (journal.job, journal.record.missed());
    drop(journal);
    if !job.is_quiet && missed <= MOST_LINES as u64 {
        say_once(job, &format!("post {missed}"), &message);
    }
}

//! The changes that a transport knew nothing of: listing them, and telling the user.

use super::journal::{journal, Journal};
use crate::report::{Frame, Holder, Miss};
use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The paths and the build IDs of the files that a stack trace passes through.
pub type BuildIds = Vec<(String, String)>;

/// How many a record lists. It counts the rest.
const MOST_LISTED: usize = 64;

/// How many of those may be for one buffer. The last stands for any more.
const MOST_OF_A_BUFFER: usize = 4;

/// For how many changes to windows and checked pins a process prints a line.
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

/// Counts a miss. `complete` is called if it is to be listed, to add what is slow to find out.
pub fn add(miss: Miss, complete: impl FnOnce(&mut Miss) -> BuildIds) {
    let mut journal = journal();
    // A post over its pages may have been noticed first.
    let is_listed = |other: &Miss| is_same_buffer(other, &miss) && other.time == miss.time;
    if miss.holder == Holder::Transport && journal.record.misses.iter().any(is_listed) {
        return;
    }
    let missed = journal.record.missed() + 1;
    if miss.holder == Holder::Transport && super::is_required() {
        let miss = list(&mut journal, miss.clone(), complete).unwrap_or(miss);
        let advice = advice(&journal, &miss);
        let message =
            format!("{}. Fresh pages are required, so the job stops. {advice}", news(&miss));
        journal.job.say_once("stop", &message);
        super::stop(journal);
    }
    if let Some(miss) = list(&mut journal, miss, complete) {
        journal.save();
        announce(&journal, &miss);
    } else if missed <= 4 * MOST_LISTED as u64 || missed.is_power_of_two() {
        journal.save();
    }
}

/// Returns the miss if it has got an entry of its own.
fn list(
    journal: &mut Journal,
    mut miss: Miss,
    complete: impl FnOnce(&mut Miss) -> BuildIds,
) -> Option<Miss> {
    journal.record.missed = Some(journal.record.missed() + 1);
    journal.show();
    let listed = &mut journal.record.misses;
    let earlier =
        Vec::from_iter((0..listed.len()).filter(|&at| is_same_buffer(&listed[at], &miss)));
    let has_room = earlier.len() < MOST_OF_A_BUFFER && listed.len() < MOST_LISTED;
    let at = if has_room { listed.len() } else { *earlier.last()? };
    let end = if miss.holder == Holder::Cache { miss.end } else { 0 };
    KEPT[at][0].store(miss.start as usize, Relaxed);
    KEPT[at][1].store(end as usize, Relaxed);
    if !has_room {
        listed[at].times += 1;
        return None;
    }
    journal.record.build_ids.extend(complete(&mut miss));
    journal.record.misses.push(miss.clone());
    LISTED.store(at + 1, Relaxed);
    Some(miss)
}

fn advice(journal: &Journal, miss: &Miss) -> String {
    match &journal.path {
        Some(path) if !miss.registered_at.is_empty() => {
            format!("`ummunotify report {}` says where", path.display())
        }
        _ => "To learn where, use `ummunotify run --trace`".into(),
    }
}

fn news(miss: &Miss) -> String {
    let name = &miss.name;
    match miss.holder {
        Holder::Cache => format!("{name} missed a change, and we caught it: {miss}"),
        Holder::Window => {
            format!("NOT protected: {miss} inside a live window, so peers may reach its old pages")
        }
        Holder::Transport => {
            format!(
                "NOT protected: {miss} while {name} had it registered, and it has the old pages"
            )
        }
    }
}

fn announce(journal: &Journal, miss: &Miss) {
    let (most, news) = (if miss.holder == Holder::Cache { 1 } else { MOST_LINES }, news(miss));
    let count = journal.record.misses.iter().filter(|other| other.holder == miss.holder).count();
    if count <= most && !journal.job.is_quiet {
        let topic = format!("{:?} {count} {}", miss.holder, journal.record.program);
        journal.job.say_once(&topic, &format!("{news}. {}", advice(journal, miss)));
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
        let mut journal = journal();
        let Some(miss) = journal.record.misses.get_mut(at).filter(|it| it.name == name) else {
            continue;
        };
        KEPT[at][1].store(0, Relaxed);
        if miss.used_again.replace(true) != Some(true) {
            journal.save();
        }
    }
}

/// Gives each miss that is waiting for the stack trace of `thread` what `trace` returns.
pub fn note_trace(thread: u32, trace: impl Fn(&mut BuildIds) -> Vec<Frame>) {
    let (mut journal, mut ids) = (journal(), Vec::new());
    let waiting = journal.record.misses.iter_mut().filter(|miss| miss.thread == Some(thread));
    if waiting.map(|miss| (miss.changed_at, miss.thread) = (trace(&mut ids), None)).count() > 0 {
        journal.record.build_ids.extend(ids);
        journal.save();
    }
}

/// Hears that a transport is about to use the old pages of `miss`. If `stops`, the process ends here.
pub fn note_use(miss: Miss, complete: impl FnOnce(&mut Miss) -> BuildIds, stops: bool) {
    let mut journal = journal();
    let known = journal.record.misses.iter_mut().rfind(|other| is_same_buffer(other, &miss));
    let known = known.filter(|known| known.time == miss.time).map(|known| {
        known.used_again = Some(true);
        known.clone()
    });
    let miss = Miss { used_again: Some(true), ..miss };
    let miss = known.or_else(|| list(&mut journal, miss.clone(), complete)).unwrap_or(miss);
    journal.save();
    let end =
        if stops { "so the job stops (--keep-caches lets it go on)" } else { "and it goes on" };
    let (name, advice) = (&miss.name, advice(&journal, &miss));
    let message = format!(
        "{name} has posted work over stale pages: {miss} after it was registered. The wrong bytes \
         would move, {end}. {advice}"
    );
    if stops || !journal.job.is_quiet && journal.record.missed() <= MOST_LINES as u64 {
        journal.job.say_once(&format!("post {}", journal.record.missed()), &message);
    }
    if stops {
        super::stop(journal);
    }
}

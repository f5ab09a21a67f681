//! Tells the user the state of each of the process's caches.
//!
//! A cache that is slow or unsafe is announced as soon as it is found, so that a later crash cannot
//! hide it. The line for the others comes at exit, with their counts.

pub mod beacon;
mod counts;
mod journal;
pub mod misses;
mod output;
mod said;

use crate::{Gap, Holder, Record, Verdict};
pub use counts::Counts;
pub use journal::{begin, now};
use journal::{journal, Journal};
pub(crate) use output::without_signals;
pub use output::{escape_controls, is_a_control, is_standard_error_intact, log, say, warn};
use output::{say_as, say_once};
use std::{fmt, process, sync::MutexGuard, time::Duration};
use ummunotify_launch::{options::is_required, slurm};
use ummunotify_stacks::State;

/// The exit status of a process that we stop, and of the launcher's own failures.
pub const REFUSED: u8 = 125;

struct Finding {
    name: String,
    state: State,
    /// Why it is not watched. For the two worst states, this has the cure too.
    reason: Option<String>,
    counts: &'static Counts,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { name, counts, .. }, reason) = (self, self.reason.as_deref().unwrap_or(""));
        match self.state {
            State::Watched => write!(f, "{name} is watched ({counts})"),
            State::Replaced => write!(f, "{name} is replaced ({counts}), since {reason}"),
            State::Checked => write!(f, "{name} is checked ({counts})"),
            State::Uncached => write!(f, "safe, but slower: {name} is uncached: {reason}"),
            State::Unknown => write!(f, "NOT protected: {name} is unknown: {reason}"),
        }
    }
}

/// A forked child inherits these, so each has the number of the process that found it.
static FINDINGS: boxcar::Vec<(u32, Finding)> = boxcar::Vec::new();

fn findings() -> impl Iterator<Item = &'static Finding> {
    let me = process::id();
    FINDINGS.iter().filter(move |(_, (pid, _))| *pid == me).map(|(_, (_, finding))| finding)
}

/// Whether this process has found any cache.
pub fn has_findings() -> bool {
    !FINDINGS.is_empty() && findings().next().is_some()
}

fn known(name: &str, state: State) -> Option<&'static Finding> {
    findings().find(|known| known.name == name && known.state == state)
}

/// Returns the finding, and whether it is new.
fn record(
    name: &str,
    state: State,
    reason: Option<&str>,
    counts: impl FnOnce() -> &'static Counts,
) -> (&'static Finding, bool) {
    // Another thread may get the lock first.
    let mut journal = match known(name, state).ok_or_else(journal) {
        Ok(finding) => return (finding, false),
        Err(journal) => journal,
    };
    if let Some(finding) = known(name, state) {
        return (finding, false);
    }
    let (is_first, job) = (!has_findings(), journal.job);
    let finding =
        Finding { name: name.into(), state, reason: reason.map(Into::into), counts: counts() };
    let at = FINDINGS.push((process::id(), finding));
    journal.show();
    journal.save();
    drop(journal);
    // A wrapper around this process then knows that it has nothing to say.
    if let (true, false, Some(launch)) = (is_first, job.is_the_sites(), &job.launch) {
        said::is_first(launch, 0);
    }
    (&FINDINGS[at].1, true)
}

/// Reports a cache in one of the three good states. Those of one name share the counts that come first.
pub fn protected(
    name: &str,
    state: State,
    reason: Option<&str>,
    counts: impl FnOnce() -> &'static Counts,
) -> &'static Counts {
    let (finding, is_new) = record(name, state, reason, counts);
    if is_new {
        flush();
    }
    finding.counts
}

/// Reports a cache that is off. If caching is required, the process ends here.
pub fn uncached(name: &str, reason: &str) {
    announce(name, State::Uncached, reason);
}

/// Reports something that may be stale. If caching is required, the process ends here.
pub fn unknown(name: &str, reason: &str) {
    announce(name, State::Unknown, reason);
}

/// Hears that pages were replaced under a pin, and that the program may have a monitor of its own for that.
pub fn leave_undecided() {
    let mut journal = journal();
    if !std::mem::replace(&mut journal.is_undecided, true) {
        journal.save();
    }
}

fn announce(name: &str, state: State, reason: &str) {
    // Caches that are slow for one reason need only one line.
    let is_news = findings().all(|old| old.state != state || old.reason.as_deref() != Some(reason));
    let (finding, true) = record(name, state, Some(reason), || Counts::default().leak()) else {
        return;
    };
    if is_required() {
        stop(journal(), &format!("{finding}. A fresh cache is required, so the job stops"));
    }
    let job = journal().job;
    if !job.is_quiet && (is_news || state == State::Unknown) {
        say_once(job, &finding.to_string(), &finding.to_string());
    }
    flush();
}

/// It keeps the lock, so that no other thread goes on with what we have to prevent.
fn stop(mut journal: MutexGuard<'_, Journal>, message: &str) -> ! {
    journal.record.ended = Some(true);
    journal.save();
    let has_spoken = say_once(journal.job, "stop", message);
    journal.writer.inspect(|writer| writer.flush(true));
    if has_spoken {
        slurm::shared_step().inspect(|step| _ = slurm::cancel(step));
    } else {
        // Our exit could get the job killed before the other rank has said why.
        std::thread::sleep(Duration::from_millis(500));
    }
    // SAFETY: It has no preconditions. Exit handlers could wait for locks that our caller holds.
    unsafe { libc::_exit(REFUSED.into()) }
}

/// Waits, briefly, until the news so far is in the report. The caller must hold no lock of ours.
pub fn flush() {
    let writer = journal().writer;
    writer.inspect(|writer| writer.flush(false));
}

#[cold]
fn save() {
    journal().save();
}

/// Gives the verdict of a process that is ending. If it has no findings, the caller must have proof
/// that none of its pins could go stale.
pub fn conclude() {
    let (mut journal, worst) = (journal(), worst_state());
    journal.record.ended = Some(true);
    journal.save();
    let (job, writer) = (journal.job, journal.writer);
    let heading = match journal.verdict() {
        Verdict::NotProtected => "apart from that",
        Verdict::Undecided => "undecided, since pages were replaced under a registration that the program may watch itself",
        _ => "protected",
    };
    drop(journal);
    writer.inspect(|writer| writer.flush(true));
    // A script that has started the real program leaves the word to that.
    let is_a_wrapper = worst.is_none() && job.launch.as_deref().is_some_and(said::is_known);
    if is_a_wrapper || job.is_quiet || job.rank.is_some_and(|rank| rank != 0) {
        return;
    }
    let good = || findings().filter(|finding| finding.state < State::Uncached);
    let mut listed = Vec::from_iter(good().filter(|finding| finding.counts.has_watched()));
    if listed.is_empty() && worst < Some(State::Uncached) {
        listed.extend(good());
    }
    if !listed.is_empty() {
        let listed = Vec::from_iter(listed.iter().map(ToString::to_string));
        say_as(job, &format!("{heading}: {}", listed.join("; ")));
    } else if worst.is_none() {
        say_as(
            job,
            "nothing to protect: this process made no RDMA registration that could go stale",
        );
    }
}

fn worst_state() -> Option<State> {
    findings().map(|finding| finding.state).max()
}

impl Journal {
    fn verdict(&self) -> Verdict {
        match worst_state() {
            // We cannot refresh such a registration.
            _ if self.misses.iter().any(|miss| miss.holder != Holder::Cache) => {
                Verdict::NotProtected
            }
            Some(State::Unknown) => Verdict::NotProtected,
            Some(_) if !self.is_undecided => Verdict::Protected,
            None if self.record.ended == Some(true) => Verdict::NothingToProtect,
            _ => Verdict::Undecided,
        }
    }
}

/// Brings the caches of `record` up to date.
fn describe(record: &mut Record) {
    record.state = worst_state();
    (record.caches, record.unprotected) = Default::default();
    for Finding { name, state, reason, counts } in findings() {
        if *state == State::Unknown {
            let (name, reason) = (name.clone(), reason.clone().unwrap_or_default());
            record.unprotected.push(Gap { name, state: Some(*state), reason });
        } else {
            record.caches.push(counts.describe(name, *state, reason.as_deref()));
        }
    }
}

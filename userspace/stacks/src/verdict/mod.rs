//! Tells the user the state of each of the process's caches.
//!
//! A cache that is slow or unsafe is announced as soon as it is found, so that a later crash cannot
//! hide it. The line for the others comes at exit, with their counts.

pub mod beacon;
mod counts;
pub mod job;
mod journal;
pub mod misses;
mod output;
mod said;

use crate::report::{Gap, Holder, Record, State, Verdict};
pub use counts::Counts;
pub use journal::{begin, now};
use journal::{journal, Journal};
pub use output::{is_an_escape, is_standard_error_intact, say, tame};
use std::{fmt, process, sync::MutexGuard};
use ummunotify::Policy;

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

fn record(name: &str, state: State, reason: Option<&str>, counts: Counts) -> &'static Finding {
    let mut journal = journal();
    // Another thread may have got the lock first.
    if let Some(finding) = known(name, state) {
        return finding;
    }
    let (name, reason, counts) = (name.into(), reason.map(Into::into), Box::leak(counts.into()));
    if !has_findings() {
        journal.job.note_findings();
    }
    let at = FINDINGS.push((process::id(), Finding { name, state, reason, counts }));
    journal.show();
    journal.save();
    &FINDINGS[at].1
}

/// Reports a cache that we watch. Those of one name share their counts, which start as `counts`.
pub fn watched(name: &str, counts: Counts) -> &'static Counts {
    known(name, State::Watched).unwrap_or_else(|| record(name, State::Watched, None, counts)).counts
}

/// Reports a cache that ours has taken the place of.
pub fn replaced(name: &str, reason: &str) -> &'static Counts {
    let new = || record(name, State::Replaced, Some(reason), Counts::of_our_cache());
    known(name, State::Replaced).unwrap_or_else(new).counts
}

/// Reports code that holds registrations and has no cache that we know.
pub fn checked(name: &str) -> &'static Counts {
    known(name, State::Checked)
        .unwrap_or_else(|| record(name, State::Checked, None, Counts::default()))
        .counts
}

/// Whether [`replaced`] has been told of `name`.
pub fn is_replaced(name: &str) -> bool {
    known(name, State::Replaced).is_some()
}

/// Reports a cache that is off. If caching is required, the process ends here.
pub fn uncached(name: &str, reason: &str) {
    announce(name, State::Uncached, reason);
}

/// Reports something that may be stale. If caching is required, the process ends here.
pub fn unknown(name: &str, reason: &str) {
    announce(name, State::Unknown, reason);
}

fn announce(name: &str, state: State, reason: &str) {
    if known(name, state).is_some() {
        return;
    }
    // Caches that are slow for one reason need only one line.
    let is_news = findings().all(|old| old.state != state || old.reason.as_deref() != Some(reason));
    let (finding, journal) = (record(name, state, Some(reason), Counts::default()), journal());
    if is_required() {
        let message = format!("{finding}. A fresh cache is required, so the job stops");
        journal.job.say_once("stop", &message);
        stop(journal);
    }
    if !journal.job.is_quiet && (is_news || state == State::Unknown) {
        journal.job.say_once(&finding.to_string(), &finding.to_string());
    }
}

fn is_required() -> bool {
    matches!(Policy::from_environment(), Ok(Policy::Required))
}

fn stop(mut journal: MutexGuard<'_, Journal>) -> ! {
    journal.record.ended = Some(true);
    journal.save();
    if let Some(step) = crate::slurm::shared_step() {
        said::once(&format!("cancel {step}"), journal.job.rank.unwrap_or(0), || {
            _ = crate::slurm::cancel(&step)
        });
    }
    // SAFETY: It has no preconditions. Exit handlers could wait for locks that our caller holds.
    unsafe { libc::_exit(REFUSED.into()) }
}

/// Whether this process keeps a record.
pub fn is_recording() -> bool {
    journal().is_recording()
}

#[cold]
fn save() {
    journal().save();
}

/// Gives the verdict of a process that is ending. If it has no findings, the caller must have proof
/// that it pinned nothing.
pub fn conclude() {
    let (mut journal, worst) = (journal(), worst_state());
    journal.record.ended = Some(true);
    // A script that has started the real program leaves the word to that.
    let is_a_wrapper = worst.is_none() && journal.job.had_findings();
    if !(is_a_wrapper && journal.has_lost_its_line()) {
        journal.save();
    }
    let job = &journal.job;
    if is_a_wrapper || job.is_quiet || job.rank.is_some_and(|rank| rank != 0) {
        return;
    }
    let good = || findings().filter(|finding| finding.state < State::Uncached);
    let mut listed = Vec::from_iter(good().filter(|finding| finding.counts.has_watched()));
    if listed.is_empty() && worst < Some(State::Uncached) {
        listed.extend(good());
    }
    if !listed.is_empty() {
        let is_whole = worst != Some(State::Unknown) && !has_held_misses(&journal.record);
        let heading = if is_whole { "protected" } else { "apart from that" };
        let listed = Vec::from_iter(listed.iter().map(ToString::to_string));
        job.say(&format!("{heading}: {}", listed.join("; ")));
    } else if worst.is_none() {
        job.say("nothing to protect: this process registered no memory with an RDMA library");
    }
}

/// Whether a registration that we cannot refresh has gone stale.
fn has_held_misses(record: &Record) -> bool {
    record.misses.iter().any(|miss| miss.holder != Holder::Cache)
}

fn worst_state() -> Option<State> {
    findings().map(|finding| finding.state).max()
}

/// Brings the caches and the verdict of `record` up to date.
fn describe(record: &mut Record) {
    record.state = worst_state();
    record.verdict = match record.state {
        _ if has_held_misses(record) => Verdict::NotProtected,
        Some(State::Unknown) => Verdict::NotProtected,
        Some(_) => Verdict::Protected,
        None if record.ended == Some(true) => Verdict::NothingToProtect,
        None => Verdict::Undecided,
    };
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

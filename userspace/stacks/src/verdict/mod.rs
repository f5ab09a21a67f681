//! Tells the user the state of each of the process's caches.
//!
//! A cache that is slow or unsafe is announced as soon as it is found, so that a later crash cannot
//! hide it. The line for the others comes at exit, with their counts.

mod counts;
pub mod job;
mod output;

pub use counts::Counts;
use job::Job;
pub use output::{is_standard_error_intact, say};
use serde::Serialize;
use std::{fmt, process};
use ummunotify::Policy;

/// The exit status of a process that `--require` stops, and of the launcher's own failures.
pub const REFUSED: u8 = 125;

/// How a cache ended up, from the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It is on, and is told of each change.
    Watched,
    /// It is off, and ours is under `ibv_reg_mr`.
    Replaced,
    /// It is off, so each transfer pays for a registration.
    Uncached,
    /// It may be on, and we cannot keep it fresh.
    Unknown,
}

#[derive(Serialize)]
struct Finding {
    name: String,
    state: State,
    /// Why it is not watched. For the two worst states, this has the cure too.
    reason: Option<String>,
    #[serde(flatten)]
    counts: &'static Counts,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { name, counts, .. }, reason) = (self, self.reason.as_deref().unwrap_or(""));
        match self.state {
            State::Watched => write!(f, "{name} is watched ({counts})"),
            State::Replaced => write!(f, "{name} is replaced ({counts}), since {reason}"),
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
    let (name, reason, counts) = (name.into(), reason.map(Into::into), Box::leak(counts.into()));
    &FINDINGS[FINDINGS.push((process::id(), Finding { name, state, reason, counts }))].1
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
    let (job, finding) = (Job::current(), record(name, state, Some(reason), Counts::default()));
    if matches!(Policy::from_environment(), Ok(Policy::Required)) {
        job.say_once("stop", &format!("{finding}. A fresh cache is required, so the job stops"));
        report(&job);
        // SAFETY: It has no preconditions. Exit handlers could wait for locks that our caller holds.
        unsafe { libc::_exit(REFUSED.into()) }
    }
    if !job.is_quiet && (is_news || state == State::Unknown) {
        job.say_once(&finding.to_string(), &finding.to_string());
        job.is_first_to_conclude();
    }
}

/// Gives the verdict of a process that is ending. If it has no findings, the caller must have proof
/// that it pinned nothing.
pub fn conclude() {
    let job = Job::current();
    report(&job);
    if job.is_quiet || job.rank.is_some_and(|rank| rank != 0) {
        return;
    }
    let is_first = job.is_first_to_conclude();
    let worst = findings().map(|finding| finding.state).max();
    let good = || findings().filter(|finding| finding.state < State::Uncached);
    let mut listed = Vec::from_iter(good().filter(|finding| finding.counts.has_watched()));
    if listed.is_empty() && worst < Some(State::Uncached) {
        listed.extend(good());
    }
    if !listed.is_empty() {
        let heading = if worst == Some(State::Unknown) { "apart from that" } else { "protected" };
        let listed = Vec::from_iter(listed.iter().map(ToString::to_string));
        job.say(&format!("{heading}: {}", listed.join("; ")));
    } else if worst.is_none() && is_first {
        // A script that has started the real program leaves the line to that.
        job.say("nothing to protect: this process registered no memory with an RDMA library");
    }
}

fn report(job: &Job) {
    let Some(path) = &job.report else { return };
    let worst = findings().map(|finding| finding.state).max();
    let verdict = match worst {
        Some(State::Unknown) => "not_protected",
        Some(_) => "protected",
        None => "nothing_to_protect",
    };
    let (unknown, caches): (Vec<_>, Vec<_>) =
        findings().partition(|finding| finding.state == State::Unknown);
    let unknown = unknown.iter().map(|Finding { name, state, reason, .. }| {
        serde_json::json!({ "name": name, "state": state, "reason": reason })
    });
    let line = serde_json::json!({
        "verdict": verdict,
        "state": worst,
        "host": job::host(),
        "pid": process::id(),
        "rank": job.rank,
        "program": std::env::current_exe().unwrap_or_default().to_string_lossy(),
        "caches": caches,
        "unprotected": Vec::from_iter(unknown),
    });
    if let Err(error) = output::without_signals(|| job::append(path, &format!("{line}\n"))) {
        say(&format!("cannot write the report to {}: {error}", path.display()));
    }
}

//! Tells the user whether the process was protected.
//!
//! A cache that we cannot protect is announced as soon as it is found, so that a later crash cannot
//! hide it. Otherwise the one line comes at exit, with the counts.

mod counts;
pub mod job;

use crate::guest::say;
pub(crate) use counts::Counts;
use job::Job;
use serde::Serialize;
use std::{
    process,
    sync::atomic::{AtomicBool, Ordering},
};
use ummunotify::{Error, Monitor, Policy};

/// The exit status of a process that `--require` stops, and of the launcher's own failures.
pub const REFUSED: u8 = 125;

/// `libummunotify-fabric.so` has output of its own, and no verdict.
static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// A forked child inherits these, so each has the number of the process that found it.
static FINDINGS: boxcar::Vec<(u32, Finding)> = boxcar::Vec::new();

#[derive(Serialize)]
struct Cache {
    name: String,
    #[serde(flatten)]
    counts: &'static Counts,
}

/// Something that may cache registrations, and that we cannot protect.
#[derive(PartialEq, Serialize)]
struct Gap {
    name: String,
    reason: String,
}

enum Finding {
    Protected(Cache),
    Unprotected(Gap),
}

fn findings() -> impl Iterator<Item = &'static Finding> {
    let me = process::id();
    FINDINGS.iter().filter(move |(_, (pid, _))| *pid == me).map(|(_, (_, finding))| finding)
}

fn caches() -> impl Iterator<Item = &'static Cache> {
    findings().filter_map(|finding| match finding {
        Finding::Protected(cache) => Some(cache),
        Finding::Unprotected(_) => None,
    })
}

fn gaps() -> impl Iterator<Item = &'static Gap> {
    findings().filter_map(|finding| match finding {
        Finding::Protected(_) => None,
        Finding::Unprotected(gap) => Some(gap),
    })
}

/// Turns the verdict's output on.
pub fn enable() {
    IS_ENABLED.store(true, Ordering::Relaxed);
}

pub(crate) fn is_enabled() -> bool {
    IS_ENABLED.load(Ordering::Relaxed)
}

/// Opens the device, unless `UMMUNOTIFY_CACHE` turns us off.
pub fn open_monitor() -> ummunotify::Result<Monitor> {
    match Policy::from_environment() {
        Ok(Policy::Off) => return Err(Error::Disabled("UMMUNOTIFY_CACHE")),
        Err(error) => Job::current().say_once("setting", &format!("{error}: taking it as auto")),
        Ok(_) => {}
    }
    Monitor::open()
}

/// Reports a cache that we protect beside its own hooks. Those of one name share their counts.
pub(crate) fn protected(name: String) -> &'static Counts {
    let known = caches().find(|cache| cache.name == name).map(|cache| cache.counts);
    let counts = known.unwrap_or_else(|| Box::leak(Box::new(Counts::beside_hooks())));
    protected_with(name, counts);
    counts
}

/// Reports a cache that has its counts already.
pub(crate) fn protected_with(name: String, counts: &'static Counts) {
    if !caches().any(|cache| std::ptr::eq(cache.counts, counts)) {
        FINDINGS.push((process::id(), Finding::Protected(Cache { name, counts })));
    }
}

/// Reports something that we cannot protect. If protection is required, the process ends here.
pub fn unprotected(name: &str, reason: &str) {
    let gap = Gap { name: name.into(), reason: reason.into() };
    let is_first = gaps().next().is_none();
    if gaps().all(|known| *known != gap) {
        FINDINGS.push((process::id(), Finding::Unprotected(gap)));
    }
    let (job, line) = (Job::current(), format!("NOT protected: {name}: {reason}"));
    if matches!(Policy::from_environment(), Ok(Policy::Required)) {
        job.say_once("stop", &format!("{line}. Protection is required, so the job stops"));
        report(&job);
        // SAFETY: It has no preconditions. Exit handlers could wait for locks that our caller holds.
        unsafe { libc::_exit(REFUSED.into()) }
    }
    if is_first && is_enabled() && !job.is_quiet {
        job.say_once("unprotected", &line);
        job.is_first_to_conclude();
    }
}

/// Gives the verdict of a process that is ending.
pub fn conclude() {
    let job = Job::current();
    // The helpers that a program starts have nothing to say, and neither have its forked children.
    if findings().next().is_none() && !job.is_launched_process {
        return;
    }
    report(&job);
    if job.is_quiet || job.rank.is_some_and(|rank| rank != 0) || gaps().next().is_some() {
        return;
    }
    let is_first = job.is_first_to_conclude();
    let mut listed = Vec::from_iter(caches().filter(|cache| cache.counts.is_used()));
    if listed.is_empty() {
        listed.extend(caches());
    }
    if !listed.is_empty() {
        let listed = listed.iter().map(|cache| format!("{} ({})", cache.name, cache.counts));
        job.say(&format!("protected: {}", Vec::from_iter(listed).join("; ")));
    } else if is_first {
        // A script that has started the real program leaves the line to that.
        job.say("nothing to protect: no registration cache of UCX, Open MPI or libfabric was used");
    }
}

fn report(job: &Job) {
    let Some(path) = &job.report else { return };
    let (caches, gaps) = (Vec::from_iter(caches()), Vec::from_iter(gaps()));
    let verdict = match (&gaps[..], &caches[..]) {
        ([_, ..], _) => "not_protected",
        ([], [_, ..]) => "protected",
        ([], []) => "nothing_to_protect",
    };
    let line = serde_json::json!({
        "verdict": verdict,
        "host": job::host(),
        "pid": process::id(),
        "rank": job.rank,
        "program": std::env::current_exe().unwrap_or_default().to_string_lossy(),
        "caches": caches,
        "unprotected": gaps,
    });
    if let Err(error) = job::append(path, &format!("{line}\n")) {
        say(&format!("cannot write the report to {}: {error}", path.display()));
    }
}

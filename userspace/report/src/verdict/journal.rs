//! This process's record, which is appended to the report each time that it has news, since the process
//! may be killed at any moment.

use super::beacon::Beacon;
use crate::{
    name,
    writer::{self, Writer},
    Miss, PerProcess, Record, FORMAT,
};
use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    process,
    sync::MutexGuard,
    time::SystemTime,
};
use ummunotify_launch::{
    job::{self, Job},
    options::variable,
    slurm,
};

pub(super) struct Journal {
    pub(super) job: &'static Job,
    /// Its caches and misses are filled in as it is written.
    pub(super) record: Record,
    pub(super) misses: Vec<Miss>,
    /// The positions of those that have changed since the last record.
    pub(super) unwritten: BTreeSet<usize>,
    /// Whether pages were replaced under a pin that the program may or may not be watching itself.
    pub(super) is_undecided: bool,
    pub(super) writer: Option<&'static Writer>,
    beacon: Beacon,
}

/// The present time, as the records have it.
pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// A forked child gets one of its own.
pub(super) fn journal() -> MutexGuard<'static, Journal> {
    static JOURNAL: PerProcess<Journal> = PerProcess::new(Journal::new);
    JOURNAL.lock()
}

/// For the launcher: writes the record of a program that is about to start. A failure has the path.
pub fn begin(program: &Path) -> Result<(), (PathBuf, io::Error)> {
    let mut first = Journal::new();
    first.record.program = program.to_string_lossy().into();
    let Some(Writer { path, .. }) = first.writer else { return Ok(()) };
    writer::append(path, &first.next_record(), false).map_err(|error| (path.clone(), error))
}

impl Journal {
    fn new() -> Self {
        let (job, host, pid) = (Box::leak(Box::new(Job::current())), job::host(), process::id());
        let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let record = Record {
            format: Some(FORMAT),
            id: Some(format!("{host}:{pid}:{nanoseconds:x}")),
            launch: job.launch.clone(),
            ended: Some(false),
            job: slurm::job_name(variable).or(job.id.clone()),
            step: job.step.clone(),
            rank: job.rank,
            program: std::env::current_exe().unwrap_or_default().to_string_lossy().into(),
            started: Some(now()),
            missed: Some(0),
            host,
            pid,
            ..Record::default()
        };
        let writer = job.report.as_deref().map(|pattern| Writer::new(name::expand(pattern, job)));
        let (misses, unwritten, is_undecided, beacon) = Default::default();
        Self { job, record, misses, unwritten, is_undecided, writer, beacon }
    }

    /// Brings what `ummunotify status` sees up to date.
    pub(super) fn show(&mut self) {
        super::worst_state().inspect(|&state| self.beacon.show(state, self.record.missed()));
    }

    /// Hands a new record to the writer, and does not wait for that.
    pub(super) fn save(&mut self) {
        let Some(writer) = self.writer else { return };
        self.record.verdict = self.verdict();
        super::describe(&mut self.record);
        let (is_last, unwritten) =
            (self.record.ended == Some(true), std::mem::take(&mut self.unwritten));
        let is_due =
            |miss: &&Miss| is_last || miss.number.is_some_and(|at| unwritten.contains(&at));
        self.record.misses = self.misses.iter().filter(is_due).cloned().collect();
        writer.add(self.next_record(), is_last);
    }

    fn next_record(&mut self) -> String {
        self.record.time = Some(now());
        let text = serde_json::to_string(&self.record).unwrap_or_default();
        self.record.serial += 1;
        text
    }
}

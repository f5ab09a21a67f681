//! This process's record, which is written each time that it has news, since the process may be
//! killed at any moment.
//!
//! The launcher writes an undecided record first. Whichever of its processes is the first with news
//! takes that line, so that a wrapper and its program leave one between them.

use super::{
    beacon::Beacon,
    job::{self, Job},
    output::{say, without_signals},
};
use crate::{
    environment::{LINE, TALLY},
    report::{name, Line, Record, Verdict, FORMAT},
    PerProcess,
};
use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process,
    sync::MutexGuard,
    time::SystemTime,
};

pub(super) struct Journal {
    pub(super) job: Job,
    /// Its caches are filled in as it is written.
    pub(super) record: Record,
    pub(super) path: Option<PathBuf>,
    line: Option<Line>,
    has_complained: bool,
    /// The Slurm plugin's file, and our line in it.
    tally: Option<(PathBuf, Option<Line>)>,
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

/// For the launcher: writes the record of a program that is about to start. Returns the value for
/// [`LINE`], or else the path and what is wrong with it.
pub fn begin(program: &Path) -> Result<String, (PathBuf, io::Error)> {
    let mut first = Journal::new();
    (first.record.program, first.line) = (program.to_string_lossy().into(), None);
    match first.write() {
        Ok(()) => Ok(first.line.as_ref().map(Line::to_text).unwrap_or_default()),
        Err(error) => Err((first.path.unwrap_or_default(), error)),
    }
}

impl Journal {
    fn new() -> Self {
        let (job, host, pid, started) = (Job::current(), job::host(), process::id(), now());
        let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let record = Record {
            format: Some(FORMAT),
            id: Some(format!("{host}:{pid}:{nanoseconds:x}")),
            ended: Some(false),
            job: crate::slurm::job_name(job::variable).or(job.id.clone()),
            step: job.step.clone(),
            rank: job.rank,
            program: std::env::current_exe().unwrap_or_default().to_string_lossy().into(),
            started: Some(started),
            missed: Some(0),
            host,
            pid,
            ..Record::default()
        };
        let path = job.report.as_deref().map(|pattern| name::expand(pattern, &job));
        let line = job::variable(LINE).as_deref().and_then(Line::from_text);
        let tally = job::variable(TALLY).map(|path| (path.into(), None));
        Self { job, record, path, line, has_complained: false, tally, beacon: Beacon::default() }
    }

    pub(super) fn is_recording(&self) -> bool {
        self.path.is_some() || self.tally.is_some()
    }

    /// Brings what `ummunotify status` sees up to date.
    pub(super) fn show(&mut self) {
        super::worst_state().inspect(|&state| self.beacon.show(state, self.record.missed()));
    }

    /// Whether the launcher's line has gone to another process, or to this one before an `exec`.
    pub(super) fn has_lost_its_line(&self) -> bool {
        self.line.as_ref().zip(self.path.as_ref()).is_some_and(|(line, path)| !line.is_at(path))
    }

    pub(super) fn save(&mut self) {
        if !self.is_recording() {
            return;
        }
        super::describe(&mut self.record);
        // The user has not asked for that file, so its failures are not for the user to hear of.
        let _ = without_signals(|| self.write_to_the_tally());
        if let (Err(error), Some(path)) = (without_signals(|| self.write()), &self.path) {
            if !std::mem::replace(&mut self.has_complained, true) {
                say(&format!("cannot write the report to {}: {error}", path.display()));
            }
        }
    }

    fn write_to_the_tally(&mut self) -> io::Result<()> {
        if let Some((path, line)) =
            self.tally.as_mut().filter(|it| self.record.state.is_some() && it.0.exists())
        {
            let text = serde_json::to_string(&self.record)?;
            let head = text.find(",\"verdict\":").unwrap_or(text.len());
            *line = Some(Line::write(path, line.as_ref(), &text, head)?);
        }
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        self.record.time = Some(now());
        let text = serde_json::to_string(&self.record)?;
        // A pipe or a terminal can only be given the last word.
        if fs::metadata(path).is_ok_and(|about| !about.is_file() && !about.is_dir()) {
            let add =
                || File::options().append(true).open(path)?.write_all((text + "\n").as_bytes());
            return if self.record.ended == Some(true) { add() } else { Ok(()) };
        }
        let is_undecided = self.record.verdict == Verdict::Undecided;
        let head = text.find(if is_undecided { ",\"state\":" } else { ",\"verdict\":" });
        self.line = Some(Line::write(path, self.line.as_ref(), &text, head.unwrap_or(text.len()))?);
        Ok(())
    }
}

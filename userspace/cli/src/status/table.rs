//! The status, for people.

use super::{Changes, Process, Report, Totals};
use std::{fmt, io, io::Write};
use tabwriter::TabWriter;

const LEGEND: &str = "MISSED counts the changes that a transport did not see. UNMAPPED and REPLACED count changes to watched memory. \
                      FILTERED counts those, to any memory, that moved no page.";

impl Report {
    fn table(&self) -> io::Result<String> {
        let mut text = Vec::new();
        let mut table = TabWriter::new(&mut text);
        let columns =
            "PID USER JOB COMMAND STATE MISSED PINNED-KIB FILES REGIONS PENDING UNMAPPED REPLACED FILTERED \
                       REFUSED USER-REGIONS";
        writeln!(table, "{}", columns.replace(' ', "\t"))?;
        for process in &self.processes {
            let Process {
                pid, user, command, files, regions, pending, refused, user_regions, ..
            } = process;
            let Changes { unmapped, replaced, filtered } = &process.changes;
            let job = process.slurm_job_name.as_deref().unwrap_or("-");
            let state = process.state.map_or("-".into(), |state| state.to_string());
            let pinned = &(process.pinned_bytes >> 10);
            let counts = [
                &process.missed,
                pinned,
                files,
                regions,
                pending,
                unmapped,
                replaced,
                filtered,
                refused,
                user_regions,
            ];
            writeln!(
                table,
                "{pid}\t{user}\t{job}\t{command}\t{state}\t{}",
                counts.map(u64::to_string).join("\t")
            )?;
        }
        table.flush()?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.module_loaded {
            return writeln!(f, "The module is not loaded. `ummunotify doctor` says what to do.");
        } else if self.processes.is_empty() {
            writeln!(f, "No process that this user can read has the device open.")?;
        } else {
            writeln!(f, "{}{LEGEND}", self.table().map_err(|_| fmt::Error)?)?;
        }
        if let Some(Totals { changes: Changes { unmapped, replaced, filtered }, refused }) =
            &self.totals
        {
            writeln!(
                f,
                "Changes on this node since the module was loaded: {unmapped} unmapped, \
                 {replaced} replaced, {filtered} filtered. Refused watches: {refused}."
            )?;
        }
        if !self.limits.0.is_empty() {
            let limits = self.limits.0.iter().map(|(name, value)| format!("{name}={value}"));
            writeln!(f, "Limits: {}", Vec::from_iter(limits).join(" "))?;
        }
        match self.unreadable {
            0 => Ok(()),
            count => writeln!(f, "Processes that could not be read: {count}. Root can read all."),
        }
    }
}

//! `ummunotify status`

use serde::Serialize;
use std::{collections::BTreeMap, fmt, fs, io, io::Write, path::Path};
use tabwriter::TabWriter;

/// The sums over one process's open files.
#[derive(Default, Serialize)]
struct Process {
    pid: i32,
    command: String,
    files: u64,
    regions: u64,
    pending: u64,
    hits: Hits,
    refused: u64,
    /// What its user holds of `max_user_regions`, in all processes.
    user_regions: u64,
}

#[derive(Default, Serialize)]
struct Hits {
    unmapped: u64,
    replaced: u64,
    filtered: u64,
}

impl Process {
    /// Adds a descriptor's fdinfo, if it is the module's. Keys that a newer module adds are skipped.
    fn add(&mut self, fdinfo: &str) {
        for (key, value) in entries(fdinfo) {
            let sum = match key {
                "regions" => {
                    self.files += 1;
                    &mut self.regions
                }
                "pending" => &mut self.pending,
                "hits-unmapped" => &mut self.hits.unmapped,
                "hits-replaced" => &mut self.hits.replaced,
                "hits-filtered" => &mut self.hits.filtered,
                "refused" => &mut self.refused,
                "user-regions" => {
                    self.user_regions = 0;
                    &mut self.user_regions
                }
                _ => continue,
            };
            *sum = sum.saturating_add(value);
        }
    }
}

/// The module's limits, as fdinfo shows them. One that the module lacks is left out.
#[derive(Default, Serialize)]
struct Limits(BTreeMap<String, u64>);

impl Limits {
    fn add(&mut self, fdinfo: &str) {
        let limits = entries(fdinfo).filter(|(key, _)| key.starts_with("max-"));
        self.0.extend(limits.map(|(key, value)| (key.replace('-', "_"), value)));
    }
}

/// The module's keys and values in a descriptor's fdinfo.
fn entries(fdinfo: &str) -> impl Iterator<Item = (&str, u64)> {
    fdinfo.lines().filter_map(|line| {
        let (key, value) = line.strip_prefix("ummunotify-")?.split_once(":\t")?;
        Some((key, value.parse().ok()?))
    })
}

#[derive(Serialize)]
pub struct Report {
    module_loaded: bool,
    limits: Limits,
    processes: Vec<Process>,
    /// How many processes this user may not look into.
    unreadable: usize,
}

/// The entries of a `/proc` folder that are numbers, in order.
fn numbers(folder: impl AsRef<Path>) -> io::Result<Vec<i32>> {
    let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
    let mut numbers: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// Whether one descriptor is a duplicate of the other, as a reaper thread's is.
fn is_same_file(pid: i32, fd: i32, other: i32) -> bool {
    const KCMP_FILE: libc::c_long = 0;
    let [pid, fd, other] = [pid, fd, other].map(libc::c_long::from);
    // SAFETY: It takes only numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, pid, pid, KCMP_FILE, fd, other) == 0 }
}

/// A process names itself, so the name may hold terminal escapes, newlines, or invalid UTF-8.
fn plain_text(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        text.extend(chunk.valid().escape_debug());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Nothing here waits for the process: that is why it reads `comm`, and not `cmdline`.
fn inspect(pid: i32, limits: &mut Limits) -> io::Result<Process> {
    let (mut process, mut seen) = (Process { pid, ..Process::default() }, Vec::new());
    for fd in numbers(format!("/proc/{pid}/fd"))? {
        let target = match fs::read_link(format!("/proc/{pid}/fd/{fd}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            target => target?,
        };
        let is_ours = target.to_string_lossy().contains("/dev/ummunotify");
        if is_ours && !seen.iter().any(|&other| is_same_file(pid, fd, other)) {
            seen.push(fd);
            let fdinfo = fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default();
            process.add(&fdinfo);
            limits.add(&fdinfo);
        }
    }
    if process.files > 0 {
        let name = fs::read(format!("/proc/{pid}/comm"))?;
        process.command = plain_text(name.strip_suffix(b"\n").unwrap_or(&name));
    }
    Ok(process)
}

pub fn survey() -> io::Result<Report> {
    let pids = numbers("/proc/self/..")
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read /proc: {error}")))?;
    let (mut processes, mut limits, mut unreadable) = (Vec::new(), Limits::default(), 0);
    for pid in pids {
        match inspect(pid, &mut limits) {
            Ok(process) if process.files > 0 => processes.push(process),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => unreadable += 1,
            // It does not use the device, or it has gone.
            _ => {}
        }
    }
    let module_loaded = !processes.is_empty() || crate::kernel::module_is_loaded();
    Ok(Report { module_loaded, limits, processes, unreadable })
}

impl Report {
    fn table(&self) -> io::Result<String> {
        let mut text = Vec::new();
        let mut table = TabWriter::new(&mut text);
        writeln!(
            table,
            "PID\tCOMMAND\tFILES\tREGIONS\tPENDING\tUNMAPPED\tREPLACED\tFILTERED\tREFUSED\tUSER-REGIONS"
        )?;
        for process in &self.processes {
            let Process { pid, command, files, regions, pending, hits, refused, user_regions } =
                process;
            let Hits { unmapped, replaced, filtered } = hits;
            let counts =
                [files, regions, pending, unmapped, replaced, filtered, refused, user_regions];
            writeln!(table, "{pid}\t{command}\t{}", counts.map(u64::to_string).join("\t"))?;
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
            f.write_str(&self.table().map_err(|_| fmt::Error)?)?;
            let limits = self.limits.0.iter().map(|(name, value)| format!("{name}={value}"));
            writeln!(f, "Limits: {}", Vec::from_iter(limits).join(" "))?;
        }
        match self.unreadable {
            0 => Ok(()),
            count => writeln!(f, "Processes that could not be read: {count}. Root can read all."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_become_plain_text() {
        assert_eq!(plain_text(b"\x1b[2J\nx\xff"), r"\u{1b}[2J\nx\xff");
        assert_eq!(plain_text("\u{202e}\u{9b}é".as_bytes()), r"\u{202e}\u{9b}é");
    }

    #[test]
    fn files_add_up_and_unknown_keys_are_skipped() {
        let mut process = Process::default();
        process.add("pos:\t0\nummunotify-regions:\t2\nummunotify-later:\tx\n");
        process.add("ummunotify-regions:\t3\nummunotify-max-regions:\t9\n");
        process.add("pos:\t0\n");
        assert_eq!((process.files, process.regions), (2, 5));
    }
}

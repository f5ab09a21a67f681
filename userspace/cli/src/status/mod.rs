//! `ummunotify status`

mod job;
mod metrics;
mod table;

pub use metrics::prometheus;

use job::Jobs;
use nix::unistd::User;
use procfs_core::process::Status;
use serde::Serialize;
use std::{collections::BTreeMap, fs, io, os::fd::AsRawFd, path::Path};
use ummunotify_report::verdict::beacon;
use ummunotify_stacks::State;

/// The sums over one process's open files.
#[derive(Default, Serialize)]
struct Process {
    pid: i32,
    command: String,
    uid: u32,
    /// The user's name, or else the number.
    user: String,
    slurm_job: Option<u64>,
    /// As in `squeue`.
    slurm_job_name: Option<String>,
    /// That of its worst cache, if it has the preload and has met one.
    state: Option<State>,
    /// The changes that its transports did not see.
    missed: u64,
    /// All that it has pinned, through any cache or none.
    pinned_bytes: u64,
    files: u64,
    regions: u64,
    pending: u64,
    #[serde(rename = "hits")]
    changes: Changes,
    refused: u64,
    /// What its user holds of `max_user_regions`, in all processes.
    user_regions: u64,
}

/// The invalidations that overlapped a watched region.
#[derive(Default, Serialize)]
struct Changes {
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
                "hits-unmapped" => &mut self.changes.unmapped,
                "hits-replaced" => &mut self.changes.replaced,
                "hits-filtered" => &mut self.changes.filtered,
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

/// The counts of all processes since the module was loaded.
#[derive(Serialize)]
struct Totals {
    changes: Changes,
    refused: u64,
}

impl Totals {
    /// `None` if no file of the device could be read.
    fn from(fdinfo: &str) -> Option<Self> {
        let get = |wanted| entries(fdinfo).find(|(key, _)| *key == wanted).map(|(_, value)| value);
        let changes = Changes {
            unmapped: get("node-unmapped")?,
            replaced: get("node-replaced")?,
            filtered: get("node-filtered")?,
        };
        Some(Self { changes, refused: get("node-refused")? })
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
    totals: Option<Totals>,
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

/// Adds who the process is, and what it has pinned. Returns its number in its own namespace.
fn identify(process: &mut Process, jobs: &mut Jobs) -> io::Result<Option<u64>> {
    let read = |file| fs::read(format!("/proc/{}/{file}", process.pid));
    let (name, cgroups) = (read("comm")?, read("cgroup").unwrap_or_default());
    let status: Status = ummunotify::read_proc(format!("/proc/{}/status", process.pid))
        .ok_or(io::ErrorKind::InvalidData)?;
    process.command = plain_text(name.strip_suffix(b"\n").unwrap_or(&name));
    process.uid = status.ruid;
    let user = User::from_uid(process.uid.into()).ok().flatten();
    process.user = user.map_or(process.uid.to_string(), |user| plain_text(user.name.as_bytes()));
    process.pinned_bytes = status.vmpin.unwrap_or(0) << 10;
    let job = jobs.of(process.pid, &String::from_utf8_lossy(&cgroups));
    (process.slurm_job, process.slurm_job_name) = (job.id, job.name);
    Ok(status.nspid.and_then(|all| u64::try_from(*all.last()?).ok()))
}

/// Nothing here waits long for the process: that is why it does not read `cmdline`.
fn inspect(pid: i32, limits: &mut Limits, jobs: &mut Jobs) -> io::Result<Process> {
    let (mut process, mut seen) = (Process { pid, ..Process::default() }, Vec::new());
    let (mut beacons, fdinfo) = (Vec::new(), |fd| {
        fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default()
    });
    for fd in numbers(format!("/proc/{pid}/fd"))? {
        let target = match fs::read_link(format!("/proc/{pid}/fd/{fd}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            target => target?,
        };
        beacons.extend(beacon::read(&target.to_string_lossy()).map(|it| (it, fd)));
        let is_ours = target.to_string_lossy().contains("/dev/ummunotify");
        if is_ours && !seen.iter().any(|&other| is_same_file(pid, fd, other)) {
            seen.push(fd);
            let fdinfo = fdinfo(fd);
            process.add(&fdinfo);
            limits.add(&fdinfo);
        }
    }
    if process.files > 0 || !beacons.is_empty() {
        let own_number = identify(&mut process, jobs)?;
        if let Some(&((_, state), fd)) =
            beacons.iter().find(|((pid, _), _)| Some(*pid) == own_number)
        {
            let offset =
                fdinfo(fd).lines().find_map(|line| line.strip_prefix("pos:")?.trim().parse().ok());
            (process.state, process.missed) = (Some(state), offset.unwrap_or(0));
        }
    }
    Ok(process)
}

pub fn survey() -> io::Result<Report> {
    let pids = numbers("/proc/self/..")
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read /proc: {error}")))?;
    let (mut processes, mut limits, mut unreadable) = (Vec::new(), Limits::default(), 0);
    let mut jobs = Jobs::default();
    for pid in pids {
        match inspect(pid, &mut limits, &mut jobs) {
            Ok(process) if process.files > 0 || process.state.is_some() => processes.push(process),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => unreadable += 1,
            // It does not use the device, or it has gone.
            _ => {}
        }
    }
    // Any file shows the node's figures, and one that registers nothing costs nobody anything.
    let own = fs::File::open(ummunotify::DEVICE_PATH);
    let fdinfo =
        own.and_then(|own| fs::read_to_string(format!("/proc/self/fdinfo/{}", own.as_raw_fd())));
    let module_loaded = fdinfo.is_ok()
        || processes.iter().any(|it| it.files > 0)
        || crate::kernel::module_is_loaded();
    let fdinfo = fdinfo.unwrap_or_default();
    limits.add(&fdinfo);
    Ok(Report { module_loaded, limits, totals: Totals::from(&fdinfo), processes, unreadable })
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

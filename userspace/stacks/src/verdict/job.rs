//! This process's place in its job, which decides whether it speaks.

use super::output::{say, without_signals};
use crate::environment::{LAUNCH, QUIET, REPORT};
use nix::{
    fcntl::{Flock, FlockArg},
    unistd,
};
use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

/// The MPI launchers' come first, since mpirun can itself run inside one Slurm task.
const RANKS: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];

/// How many of the things that a user's jobs have said are remembered on a node.
const REMEMBERED: usize = 1024;

pub(super) struct Job {
    pub(super) rank: Option<u64>,
    pub(super) is_quiet: bool,
    pub(super) report: Option<PathBuf>,
    /// Names the process that the launcher became, if there is one.
    launched: Option<String>,
    /// Is the same for the job's ranks on this node.
    name: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// A process's number and its start time, which together are not used again.
fn process_name(pid: unistd::Pid) -> String {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let start = stat.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(19));
    format!("{pid}.{}", start.unwrap_or_default())
}

/// Names the calling process, and then its parent.
pub fn launch_mark() -> String {
    format!("{} {}", process_name(unistd::getpid()), process_name(unistd::getppid()))
}

/// Whether this is the process that the launcher became.
pub fn is_launched_process() -> bool {
    let (mark, me) = (variable(LAUNCH).unwrap_or_default(), unistd::getpid());
    // Most processes need not look into /proc to know that they are not.
    mark.split('.').next().and_then(|pid| pid.parse().ok()) == Some(me.as_raw())
        && mark.split(' ').next() == Some(&process_name(me))
}

/// Says something that is true of all the job's ranks, once for this node.
pub fn warn(message: &str) {
    Job::current().say_once(message, message);
}

pub(super) fn host() -> String {
    unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Adds `text` to the end of a file. The lock is for network file systems, where that is not atomic.
pub fn append(path: &Path, text: &str) -> io::Result<()> {
    let file = File::options().append(true).create(true).open(path)?;
    match Flock::lock(file, FlockArg::LockExclusive) {
        Ok(mut locked) => locked.write_all(text.as_bytes()),
        Err((mut file, _)) => file.write_all(text.as_bytes()),
    }
}

impl Job {
    pub(super) fn current() -> Self {
        let mark = variable(LAUNCH);
        let (launched, parent) = mark.as_ref().and_then(|mark| mark.split_once(' ')).unzip();
        let step = variable("SLURM_JOB_ID").zip(variable("SLURM_STEP_ID"));
        let step =
            step.filter(|_| variable("PMI_FD").is_none()).map(|(job, step)| job + "." + &step);
        let parent = || parent.map_or_else(|| process_name(unistd::getppid()), String::from);
        Self {
            rank: RANKS.iter().find_map(|name| variable(name)?.trim().parse().ok()),
            is_quiet: ummunotify::switch_from_environment(QUIET).unwrap_or(false),
            report: env::var_os(REPORT).filter(|path| !path.is_empty()).map(PathBuf::from),
            launched: launched.map(String::from),
            name: variable("PMIX_NAMESPACE").or(step).unwrap_or_else(parent),
        }
    }

    pub(super) fn say(&self, message: &str) {
        match self.rank {
            Some(rank) => say(&format!("rank {rank} on {}: {message}", host())),
            None => say(message),
        }
    }

    /// Says it, unless another rank of this job on this node has spoken of `topic`.
    pub(super) fn say_once(&self, topic: &str, message: &str) {
        match self.rank {
            Some(_) => once(&format!("{topic} {}", self.name), || self.say(message)),
            None => self.say(message),
        }
    }

    /// Whether no other process under this launcher has given a verdict. Asking counts as giving one.
    pub(super) fn is_first_to_conclude(&self) -> bool {
        let mut is_first = self.launched.is_none();
        if let Some(launched) = self.launched.as_ref().filter(|_| self.rank.unwrap_or(0) == 0) {
            once(&format!("verdict {launched}"), || is_first = true);
        }
        is_first
    }
}

/// Runs `action`, unless a process of this user on this node has already done so for `key`.
///
/// The others wait for it, or a rank that stops could get the job killed before anyone has said why.
/// If the record cannot be kept, too many lines are better than none.
fn once(key: &str, action: impl FnOnce()) {
    let key = key.escape_default().to_string();
    let Some(mut record) = open_record() else { return action() };
    let mut text = String::new();
    let _ = record.read_to_string(&mut text);
    if text.lines().all(|line| line != key) {
        action();
        let lines = std::iter::once(&*key).chain(text.lines()).take(REMEMBERED);
        let text = Vec::from_iter(lines).join("\n");
        let write = || record.write_all_at(text.as_bytes(), 0);
        let _ = without_signals(|| write().and_then(|()| record.set_len(text.len() as u64)));
    }
}

fn open_record() -> Option<Flock<File>> {
    let user = unistd::geteuid().as_raw();
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(format!("/dev/shm/ummunotify-said-{user}")).ok()?;
    // Anyone can put a file there.
    file.metadata()
        .ok()
        .filter(|file| file.is_file() && file.uid() == user && file.nlink() == 1)?;
    Flock::lock(file, FlockArg::LockExclusive).ok()
}

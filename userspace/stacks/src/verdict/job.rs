//! This process's place in its job, which decides whether it speaks.

use super::{output::say, said};
use crate::environment::{self, LAUNCH, QUIET, REPORT};
use nix::unistd::{self, Pid};
use std::{env, fs, path::PathBuf};

/// Where we cannot see which launcher came last, the earlier of these counts.
const RANKS: [&str; 6] =
    ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID", "RANK"];

const JOB_IDS: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"];

/// What the launchers and the scheduler have told this process.
pub struct Job {
    /// The scheduler's name for the job.
    pub id: Option<String>,
    /// Slurm's for the step.
    pub step: Option<String>,
    /// As the innermost launcher counts.
    pub rank: Option<u64>,
    /// Whether the user wants no verdict.
    pub is_quiet: bool,
    /// The pattern of the report's name.
    pub(super) report: Option<PathBuf>,
    /// Names the process that the launcher became, if there is one.
    launched: Option<String>,
    /// Is the same for the job's ranks on this node.
    name: String,
}

pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The field of a process's `stat` that has this number in proc(5).
fn stat_field(pid: Pid, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit(") ").next()?.split(' ').nth(number - 3)?.parse().ok()
}

/// A process's number and its start time, which together are not used again.
fn process_name(pid: Pid) -> String {
    format!("{pid}.{}", stat_field(pid, 22).unwrap_or_default())
}

/// Names the calling process.
pub fn launch_mark() -> String {
    process_name(unistd::getpid())
}

/// Whether this is the process that the launcher became.
pub fn is_launched_process() -> bool {
    let (mark, me) = (variable(LAUNCH).unwrap_or_default(), unistd::getpid());
    // Most processes need not look into /proc to know that they are not.
    mark.split('.').next().and_then(|pid| pid.parse().ok()) == Some(me.as_raw())
        && mark == process_name(me)
}

/// Says something that is true of all the job's ranks, once for this node.
pub fn warn(message: &str) {
    Job::current().say_once(message, message);
}

pub(crate) fn host() -> String {
    unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The variable that holds our rank, its value, and the process that set it.
///
/// Launchers nest, and each passes the outer ones' variables on. So the one that counts is the first
/// that we have and an ancestor has not.
fn find_rank() -> Option<(&'static str, u64, Pid)> {
    let is_torchrun = || variable("WORLD_SIZE").or_else(|| variable("LOCAL_RANK")).is_some();
    let number = |value: &str| value.trim().parse().ok();
    let ours = RANKS.into_iter().filter_map(|name| Some((name, number(&variable(name)?)?)));
    let ours = Vec::from_iter(ours.filter(|&(name, _)| name != "RANK" || is_torchrun()));
    let (&(first, rank), mut ancestor) = (ours.first()?, unistd::getppid());
    while let Ok(theirs) = fs::read(format!("/proc/{ancestor}/environ")) {
        let value = |name: &str| environment::find(theirs.split(|&it| it == 0), name.as_bytes());
        let is_new = |&&(name, rank): &&(&str, u64)| {
            value(name).and_then(|value| number(&String::from_utf8_lossy(value))) != Some(rank)
        };
        if let Some(&(name, rank)) = ours.iter().find(is_new) {
            return Some((name, rank, ancestor));
        }
        ancestor = Pid::from_raw(stat_field(ancestor, 4).unwrap_or(0) as i32);
    }
    Some((first, rank, ancestor))
}

impl Job {
    /// Reads the environment, and that of the process's ancestors.
    pub fn current() -> Self {
        let (id, step) = (JOB_IDS.into_iter().find_map(variable), variable("SLURM_STEP_ID"));
        let found = find_rank();
        let name = found.map(|(source, _, launcher)| {
            let is_pmix = source.starts_with("OMPI") || source.starts_with("PMIX");
            let restarts = variable("SLURM_RESTART_COUNT").unwrap_or_default();
            let step = || Some(format!("{}.{}.{restarts}", id.as_ref()?, step.as_ref()?));
            let named = variable("PMIX_NAMESPACE").filter(|_| is_pmix).or_else(step);
            named.unwrap_or_else(|| process_name(launcher))
        });
        Self {
            id,
            step,
            rank: found.map(|(_, rank, _)| rank),
            is_quiet: ummunotify::switch_from_environment(QUIET).unwrap_or(false),
            report: env::var_os(REPORT).filter(|path| !path.is_empty()).map(PathBuf::from),
            launched: variable(LAUNCH),
            name: name.unwrap_or_default(),
        }
    }

    pub(super) fn say(&self, message: &str) {
        match self.rank {
            Some(rank) => say(&format!("rank {rank} on {}: {message}", host())),
            None => say(message),
        }
    }

    /// Says it, unless another rank of this run on this node has spoken of `topic`.
    pub(super) fn say_once(&self, topic: &str, message: &str) {
        match self.rank {
            Some(rank) => said::once(&format!("{topic} {}", self.name), rank, || self.say(message)),
            None => self.say(message),
        }
    }

    /// Remembers that something under this launcher has had a cache, for [`Self::had_findings`].
    pub(super) fn note_findings(&self) {
        self.launched.iter().for_each(|launched| said::once(launched, 0, || ()));
    }

    /// Whether a worker has, or this process before an `exec`.
    pub(super) fn had_findings(&self) -> bool {
        self.launched.as_deref().is_some_and(said::is_known)
    }
}

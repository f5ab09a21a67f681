//! This process's place in its job, which decides whether it speaks.

use crate::{
    environment,
    options::{self, variable, BY_THE_SITE, LAUNCH, QUIET, REPORT},
};
use nix::unistd::{self, Pid};
use procfs_core::process::Stat;
use std::{env, fs, path::PathBuf};
use ummunotify::read_proc;

/// The variables that hold a rank. Where we cannot see which launcher came last, the earlier counts.
pub const RANKS: [&str; 6] =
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
    pub report: Option<PathBuf>,
    /// Names the process that the launcher became, if there is one.
    pub launch: Option<String>,
    /// Is the same for the job's ranks on this node.
    pub name: String,
}

fn stat(pid: Pid) -> Option<Stat> {
    read_proc(format!("/proc/{pid}/stat"))
}

/// A process's number and its start time, which together are not used again.
fn process_name(pid: Pid) -> String {
    format!("{pid}.{}", stat(pid).map_or(0, |it| it.starttime))
}

/// Names the calling process.
pub fn this_process() -> String {
    process_name(unistd::getpid())
}

/// Whether this is the process that the launcher became.
pub fn is_launched_process() -> bool {
    variable(LAUNCH) == Some(this_process())
}

/// This node's name.
pub fn host() -> String {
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
        ancestor = Pid::from_raw(stat(ancestor).map_or(0, |it| it.ppid));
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
            is_quiet: options::is_on(QUIET),
            report: env::var_os(REPORT).filter(|path| !path.is_empty()).map(PathBuf::from),
            launch: variable(LAUNCH),
            name: name.unwrap_or_default(),
        }
    }

    /// Whether the site has protected it, and its user has not asked for that.
    pub fn is_the_sites(&self) -> bool {
        self.launch.as_deref() == Some(BY_THE_SITE)
    }
}

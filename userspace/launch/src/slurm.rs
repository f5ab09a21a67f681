//! What we know of Slurm: how it names a job, and how to end a step.

use crate::options::variable;
use nix::{
    spawn::{posix_spawnp, PosixSpawnAttr, PosixSpawnFileActions},
    sys::wait::waitpid,
};
use std::{env, ffi::CString, os::unix::ffi::OsStringExt};

/// The commands that pass their environment on to a new job or step.
pub const SUBMITTERS: [&[u8]; 3] = [b"sbatch", b"salloc", b"srun"];

/// The job's name in `squeue`, such as `9`, `8_7` or `8+1`, by the variables that `variable` gives.
pub fn job_name(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let number = |name: &str| variable(name)?.parse::<u64>().ok();
    let id = number("SLURM_JOB_ID")?;
    let of_array =
        || Some(format!("{}_{}", number("SLURM_ARRAY_JOB_ID")?, number("SLURM_ARRAY_TASK_ID")?));
    let of_components = || {
        let offset = id.checked_sub(number("SLURM_JOB_ID_HET_GROUP_0")?)?;
        (offset < number("SLURM_HET_SIZE")?).then(|| format!("{}+{offset}", id - offset))
    };
    of_array().or_else(of_components).or(Some(id.to_string()))
}

/// The step that this process is in, if it has other tasks and is nobody's terminal.
pub fn shared_step() -> Option<String> {
    let number = |name| variable(name)?.parse::<u64>().ok();
    let step = format!("{}.{}", number("SLURM_JOB_ID")?, number("SLURM_STEP_ID")?);
    (number("SLURM_STEP_NUM_TASKS")? > 1 && variable("SLURM_PTY_PORT").is_none()).then_some(step)
}

/// Kills a step, and so perhaps its caller. `srun` would leave its other ranks waiting for ours.
///
/// The standard library's way to start a program would tie the preload to a newer glibc.
pub fn cancel(step: &str) -> Option<()> {
    let arguments = [c"scancel", c"--quiet", &CString::new(step).ok()?];
    let entries = env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()]);
    // Its own variables would narrow the choice of jobs, or make it ask first.
    let entries = entries.filter(|[name, _]| !name.starts_with(b"SCANCEL_"));
    let environment = Vec::from_iter(entries.filter_map(|it| CString::new(it.join(&b'=')).ok()));
    let (actions, attributes) = (PosixSpawnFileActions::init().ok()?, PosixSpawnAttr::init().ok()?);
    let child = posix_spawnp(arguments[0], &actions, &attributes, &arguments, &environment).ok()?;
    waitpid(child, None).ok().map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_job_is_named_as_squeue_names_it() {
        let name = |entries: &str| {
            super::job_name(|name| {
                let mut entries = entries.split(' ');
                entries.find_map(|it| Some(it.strip_prefix(&format!("{}=", &name[6..]))?.into()))
            })
        };
        assert_eq!(name("JOB_ID=9").unwrap(), "9");
        assert_eq!(name("JOB_ID=9 ARRAY_JOB_ID=8 ARRAY_TASK_ID=7").unwrap(), "8_7");
        assert_eq!(name("JOB_ID=9 JOB_ID_HET_GROUP_0=8 HET_SIZE=2").unwrap(), "8+1");
        assert_eq!(name("JOB_ID=\"}"), None);
    }
}

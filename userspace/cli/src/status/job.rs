//! Which Slurm job a process is in.

use std::{collections::HashMap, fs, sync::mpsc, thread, time::Duration};
use ummunotify_launch::{environment, slurm};

/// Reading a process's environment waits for a lock that the process may hold for ever.
const PATIENCE: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub id: Option<u64>,
    /// As in `squeue`.
    pub name: Option<String>,
}

/// The name of the job's cgroup: `job_NUMBER`, or from Slurm 26.05 an `s` and 13 characters.
fn cgroup(cgroups: &str) -> Option<&str> {
    let is_unique_id = |it: &str| {
        it.len() == 13 && it.bytes().all(|it| it.is_ascii_digit() || it.is_ascii_uppercase())
    };
    let is_job =
        |part: &&str| number(part).is_some() || part.strip_prefix('s').is_some_and(is_unique_id);
    cgroups
        .lines()
        .filter(|line| line.contains("slurm"))
        .flat_map(|line| line.split('/'))
        .find(is_job)
}

fn number(cgroup: &str) -> Option<u64> {
    cgroup.strip_prefix("job_")?.parse().ok()
}

/// The variables are the user's, so they count only if they agree with the cgroup.
fn name(cgroup: &str, environment: &[u8]) -> Option<Job> {
    let variable = |name: &str| {
        String::from_utf8(
            environment::find(environment.split(|&it| it == 0), name.as_bytes())?.into(),
        )
        .ok()
    };
    let id = variable("SLURM_JOB_ID")?
        .parse()
        .ok()
        .filter(|&id| number(cgroup).is_none_or(|it| it == id));
    Some(Job { id: Some(id?), name: slurm::job_name(variable) })
}

/// Remembers each job, so that a survey reads one environment for each.
#[derive(Default)]
pub struct Jobs(HashMap<String, Job>);

impl Jobs {
    pub fn of(&mut self, pid: i32, cgroups: &str) -> Job {
        let Some(cgroup) = cgroup(cgroups) else { return Job::default() };
        let find = || {
            let (sender, receiver) = mpsc::channel();
            let _ = thread::Builder::new()
                .spawn(move || sender.send(fs::read(format!("/proc/{pid}/environ"))));
            let environment =
                receiver.recv_timeout(PATIENCE).ok().and_then(Result::ok).unwrap_or_default();
            let plain =
                Job { id: number(cgroup), name: Some(cgroup.trim_start_matches("job_").into()) };
            name(cgroup, &environment).unwrap_or(plain)
        };
        self.0.entry(cgroup.into()).or_insert_with(find).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_found_in_each_layout_of_cgroups() {
        let cgroups = [
            "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0",
            "3:cpu:/\n2:memory:/slurm_n1/uid_1000/job_7/step_batch",
            "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0",
            "0::/user.slice/job_9",
        ];
        assert_eq!(
            cgroups.map(cgroup),
            [Some("job_42"), Some("job_7"), Some("s5K1KKYAYG5D00"), None]
        );
        let of =
            |cgroup| name(cgroup, b"SLURM_JOB_ID=9\0SLURM_ARRAY_JOB_ID=8\0SLURM_ARRAY_TASK_ID=7\0");
        let task = Some(Job { id: Some(9), name: Some("8_7".into()) });
        assert_eq!(["job_9", "s5K1KKYAYG5D00", "job_42"].map(of), [task.clone(), task, None]);
    }
}

//! A SPANK plugin that gives each of Slurm's tasks the launcher's environment.
//!
//! It runs as the user, just before the task's `exec`, and writes no file. Whatever goes wrong here, the job
//! goes on, unless it has required us.

mod settings;
mod spank;

use settings::Site;
use spank::{say, Task};
use std::{
    ffi::{CString, OsStr},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process,
};
use ummunotify::{Monitor, Policy};
use ummunotify_launch::{
    edits,
    environment::Plan,
    job,
    options::*,
    program::{self, Reception},
};
use ummunotify_report::verdict::{self, REFUSED};

fn start(task: &Task, site: &Site) {
    let users = settings::users_policy(task);
    if site.policy == Policy::Off && !matches!(users, Ok(Some(_))) {
        return;
    }
    let users = users.unwrap_or_else(|complaint| {
        if task.is_first_on_its_node && task.is_on_the_first_node {
            say(&complaint);
        }
        None
    });
    // Only the user's own choice may reach the jobs that this one submits.
    let choice = match (users, site.policy) {
        (Some(users), _) => Some(format!("{users:?}").to_lowercase()),
        (None, Policy::Required) => Some(REQUIRED_BY_THE_SITE.into()),
        (None, _) => None,
    };
    task.set(POLICY.as_bytes(), choice.as_ref().map(String::as_bytes));
    match users.unwrap_or(site.policy) {
        Policy::Off => edit(task, Plan::Undo),
        policy => protect(task, policy == Policy::Required),
    }
}

fn edit(task: &Task, plan: Plan) {
    for (name, value) in edits::on_this_node(&task.environment, plan, false) {
        task.set(&name, value.as_deref());
    }
}

fn c_string(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}

/// Another plugin, such as Pyxis, may have moved this process into a container.
fn within_reach(installed: &Path, name_inside: &str) -> Option<PathBuf> {
    [Path::new(IN_A_CONTAINER).join(name_inside), installed.into()]
        .into_iter()
        .find(|path| path.exists())
}

fn protect(task: &Task, is_required: bool) {
    // Slurm, too, looks in the working folder last.
    let folders = [task.variable("PATH").unwrap_or_default(), b"."].join(&b':');
    let file =
        which::which_in(OsStr::from_bytes(&task.program), Some(OsStr::from_bytes(&folders)), ".");
    let file = c_string(&file.unwrap_or_default());
    let (reception, is_in_a_container) = (Reception::of(&file), Path::new(IN_A_CONTAINER).exists());
    let is_reachable = task.variable("SLURM_CONTAINER").is_none();
    let preload = within_reach(&task.preload, "libummunotify-preload.so").filter(|_| is_reachable);
    let launcher = within_reach(&task.command, "ummunotify").filter(|it| {
        is_reachable && which::which(it).is_ok() && Reception::of(&c_string(it)) == Reception::Loads
    });

    let obstacle = match reception.reason() {
        _ if preload.is_none() => {
            Some(format!("{} is missing on its node, or in its container", task.preload.display()))
        }
        // Most of a site's programs have no cache to speak of.
        Some(reason) if is_in_a_container || program::may_use_a_transport(&file) => {
            Some(reason.into())
        }
        _ => is_required.then(Monitor::open).and_then(Result::err).map(|error| error.to_string()),
    };
    // A debugger would stop in the launcher, and a user's own preload may not load there. So it is only for
    // what we cannot do here. Slurm completes a `--bcast` folder only in the first word.
    let has_an_option =
        [REPORT, TRACE].iter().any(|name| task.variable(name).is_some_and(|it| !it.is_empty()));
    let wants_the_launcher =
        reception == Reception::PassesOn || has_an_option || is_required && obstacle.is_some();
    let usable = launcher.as_ref().filter(|_| wants_the_launcher && !task.program.ends_with(b"/"));
    let must_stop = is_required && obstacle.is_some() && reception.reason().is_some();
    if !must_stop
        && usable.is_some_and(|it| {
            task.prepend(&[it.as_os_str().as_bytes(), b"run", b"--for-site", b"--"])
        })
    {
        return;
    }

    let keeps_caches = task.variable(KEEP).is_some_and(ummunotify::is_on);
    let cannot_follow = (reception == Reception::PassesOn)
        .then(|| format!("{} cannot take us into its image", task.command.display()));
    if let Some(obstacle) = obstacle.or(cannot_follow) {
        tell(task, &obstacle, is_required, keeps_caches);
    }
    let preload = preload.filter(|_| reception.is_harmless());
    edit(
        task,
        Plan::Protect {
            preload: preload.as_ref().map(|it| it.as_os_str().as_bytes()),
            keeps_caches,
        },
    );
    task.set(LAUNCH.as_bytes(), Some(BY_THE_SITE.as_bytes()));
    task.set(LAUNCHER.as_bytes(), launcher.as_ref().map(|it| it.as_os_str().as_bytes()));
}

/// Gives bad news, once for each node. If a cache is required, the task ends here.
fn tell(task: &Task, obstacle: &str, is_required: bool, keeps_caches: bool) {
    let (program, host) = (String::from_utf8_lossy(&task.program), job::host());
    let (heading, state) =
        if keeps_caches { ("NOT protected", "unknown") } else { ("safe, but slower", "uncached") };
    let end = if is_required { ". A fresh cache is required, so the job stops" } else { "" };
    let message = format!("on {host}: {heading}: {program} is {state}: {obstacle}{end}");
    if task.is_first_on_its_node {
        if is_required || !task.variable(QUIET).is_some_and(ummunotify::is_on) {
            say(&message);
        }
        verdict::log(&format!(
            "job {}: {message}",
            String::from_utf8_lossy(task.variable("SLURM_JOB_ID").unwrap_or(b"?"))
        ));
    }
    if is_required {
        process::exit(REFUSED.into());
    }
}

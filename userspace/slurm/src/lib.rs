//! A SPANK plugin that starts each of Slurm's tasks through the launcher, and ends the job's output with
//! one line.
//!
//! Slurm loads it into `srun` and `sbatch`, and into each node's `slurmstepd`, which is root's and forks
//! the tasks. Whatever goes wrong here, the job goes on, unless it has required us.

mod helper;
mod places;
mod settings;
mod spank;

use places::Folders;
use settings::Site;
use spank::{say, Call, Hook};
use std::{
    fs::{self, File},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    process::{self, Stdio},
    sync::{
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
        Mutex, PoisonError,
    },
};
use ummunotify::Policy;
use ummunotify_stacks::{
    edits,
    environment::{Plan, KEEP, POLICY, TALLY},
    slurm,
    verdict::REFUSED,
};

static LAUNCHER_WORKS: AtomicBool = AtomicBool::new(false);
static ENDED_TASKS: AtomicU32 = AtomicU32::new(0);

/// The folders that this `srun` has made, each with the name of its step.
static OUR_FOLDERS: Mutex<Vec<(String, PathBuf)>> = Mutex::new(Vec::new());

fn obey(hook: Hook, call: &Call) {
    let our_folders = || OUR_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
    match (hook, call.items.is_remote) {
        _ if call.items.is_extern => {}
        (Hook::Prepare, true) => {
            let _ = places::create_spool_file(call);
            LAUNCHER_WORKS.store(helper::works(call), Relaxed);
        }
        (Hook::Prepare, false) => {
            Site::new(&call.arguments).complaints.iter().for_each(|it| say(it))
        }
        (Hook::Launch, _) => {
            let folder = Folders::new(call).filter(|it| !it.of_job.exists()).map(|it| it.of_step);
            let folder = folder.filter(|folder| places::create_folder(folder).is_ok());
            our_folders().extend(folder.map(|it| (step_name(call), it)));
        }
        (Hook::StartTask, _) => {
            if call.items.task == 0 {
                open_the_slip(call);
            }
            protect(call);
        }
        (Hook::EndTask, _) if ENDED_TASKS.fetch_add(1, Relaxed) + 1 < call.items.local_tasks => {}
        // The second is for a step whose tasks have not all started.
        (Hook::EndTask | Hook::End, true) => fill_in_the_slip(call),
        (Hook::EndTask | Hook::End, false) => {
            for (name, folder) in our_folders().drain(..) {
                helper::tally(call, &name, vec!["--sum".into(), folder.into()], Stdio::null());
            }
        }
    }
}

fn step_name(call: &Call) -> String {
    let job = slurm::job_name(|name| String::from_utf8(call.variable(name)?.into()).ok());
    let job = job.unwrap_or(call.items.job.to_string());
    match call.items.is_batch {
        true => format!("job {job}"),
        false => format!("step {job}.{}", call.items.step),
    }
}

/// As the user. An empty slip shows that this node has yet to report.
fn open_the_slip(call: &Call) {
    let Some(folders) = Folders::new(call) else { return };
    if call.items.is_batch {
        let _ = places::create_folder(&folders.of_job);
    }
    folders.slips(call).iter().any(|slip| File::create_new(slip).is_ok());
}

/// As root, which opens only the spool file, and does not read even that.
fn fill_in_the_slip(call: &Call) {
    let path = places::spool_file(call);
    let Ok(records) = File::open(&path) else { return };
    let _ = fs::remove_file(path);
    let mut options = Vec::new();
    if let Some(folders) = Folders::new(call) {
        options.extend(folders.slips(call).map(|slip| ["--slip".into(), slip.into()]));
        options.extend(call.items.is_batch.then(|| ["--sum".into(), folders.of_job.into()]));
    }
    helper::tally(call, &step_name(call), options.concat(), records.into());
}

/// As the user, just before the task's `exec`.
fn protect(call: &Call) {
    let edit = |plan| {
        for (name, value) in edits::of(&call.environment, plan) {
            call.set(&name, value.as_deref());
        }
    };
    let say_once = |message: &str| {
        if call.items.task == 0 && call.items.node == 0 {
            say(message);
        }
    };
    let users = settings::users_policy(call).unwrap_or_else(|complaint| {
        say_once(&complaint);
        None
    });
    let policy = match (users, Site::new(&call.arguments).policy) {
        (None, Policy::Off) => return,
        (users, sites) => users.unwrap_or(sites),
    };
    call.set(POLICY.as_bytes(), Some(format!("{policy:?}").to_lowercase().as_bytes()));
    if policy == Policy::Off {
        return edit(Plan::Undo);
    }
    let tally = Some(places::spool_file(call)).filter(|path| path.exists());
    call.set(TALLY.as_bytes(), tally.as_ref().map(|path| path.as_os_str().as_bytes()));

    let command = call.command.as_os_str().as_bytes();
    let obstacle = if !LAUNCHER_WORKS.load(Relaxed) {
        format!("{} does not start on this node", call.command.display())
    } else if call.variable("SLURM_CONTAINER").is_some() || !call.command.exists() {
        "the launcher is not in its container".into()
    } else if call.program.ends_with(b"/") {
        // Slurm completes that name only in the first word.
        "--bcast names a folder, and not a file".into()
    } else if call.prepend(&[command, b"run", b"--quiet", b"--for-site", b"--"]) {
        return;
    } else {
        "Slurm would not let the launcher start it".into()
    };
    if policy == Policy::Required {
        say(&format!("{obstacle}. A fresh cache is required, so the job stops"));
        process::exit(REFUSED.into());
    }
    let keeps_caches = call.variable(KEEP).is_some_and(ummunotify::is_on);
    edit(Plan::Protect { preload: None, keeps_caches });
    say_once(&format!("{} runs without the preload, since {obstacle}", step_name(call)));
}

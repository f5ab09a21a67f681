//! `ummunotify run`: becomes the program, with the transports' caches off and the preload in place.
//!
//! There is no process in between, so signals and the exit status need no passing on.

mod apptainer;
mod charliecloud;
pub mod prolog;

use std::{
    env,
    ffi::{CString, OsStr, OsString},
    io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::PathBuf,
    process::{Command, ExitCode},
    sync::atomic::{AtomicBool, Ordering},
};
use ummunotify::{Monitor, Policy};
use ummunotify_launch::{
    edits,
    environment::{self, Plan},
    job,
    options::{
        self, is_required, BY_THE_SITE, KEEP, LAUNCH, LAUNCHER, POLICY, QUIET, REPORT, TRACE,
    },
    program::{self, Reception},
};
use ummunotify_report::{
    name,
    verdict::{self, REFUSED},
};

const PRELOAD: &str = "libummunotify-preload.so";

#[derive(clap::Args)]
pub struct Options {
    /// Stop the job if the device is missing, or if a cache is uncached or unknown
    #[arg(long)]
    require: bool,
    /// Leave on the caches that cannot be watched, though they may send stale bytes
    #[arg(long)]
    keep_caches: bool,
    /// Do not print the verdict
    #[arg(long, short)]
    quiet: bool,
    /// Append each process's records, as lines of JSON, to FILE, where %j is the job, %s the step, %t the rank,
    /// %N the host and %u the user
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Record where each stale buffer was registered and changed, by default in ummunotify-%j.jsonl
    #[arg(long)]
    trace: bool,
    /// For the preload: the job is running already, and the program's own name follows its path
    #[arg(long, hide = true)]
    followed: bool,
    /// For the preload: look for the program as MPI_Comm_spawn would, in these folders first
    #[arg(long, hide = true)]
    spawned: Option<OsString>,
    /// For the preload: one of the job's options, as NAME=VALUE
    #[arg(long, hide = true)]
    set: Vec<OsString>,
    /// For the Slurm plugin: the user has not asked for us, so no failure of ours may stop the program
    #[arg(long, hide = true)]
    for_site: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// It returns only if the program could not be started.
pub fn launch(options: Options) -> ExitCode {
    let (status, message) = match prepare(&options) {
        Err(message) => (REFUSED, message),
        Ok(mut command) => {
            if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
                // SAFETY: There is no fork, and the hook only sets a signal's disposition.
                unsafe {
                    command.pre_exec(|| {
                        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                        Ok(())
                    })
                };
            }
            let error = command.exec();
            // As in a shell.
            let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            (status, format!("cannot run {:?}: {error}", command.get_program()))
        }
    };
    verdict::say(&message);
    ExitCode::from(status)
}

fn prepare(options: &Options) -> Result<Command, String> {
    for (name, value) in options.set.iter().map(|entry| environment::split(entry.as_bytes())) {
        if let Some(name) = options::ALL.iter().find(|it| it.as_bytes() == name) {
            env::set_var(name, OsStr::from_bytes(value));
        }
    }
    let mut command = command(options);
    let failure = match protect(options, &mut command) {
        Err(message) if options.for_site && !is_required() => message,
        result => return result.map(|()| command),
    };
    verdict::warn(&format!("{failure}. The program runs with its caches off"));
    apply(options, &mut command, Plan::Protect { preload: None, keeps_caches: false });
    Ok(command)
}

fn protect(options: &Options, command: &mut Command) -> Result<(), String> {
    if Policy::from_environment().map_err(|error| error.to_string())? == Policy::Off {
        if options.require {
            return Err(format!("--require needs a cache, and {POLICY} turns it off: drop either"));
        }
        apply(options, command, Plan::Undo);
        return Ok(());
    }

    let ours = Installation::find()?;
    pass_options_on(options, &ours);
    let is_on = |name| ummunotify::switch_from_environment(name).map_err(|error| error.to_string());
    if !options.followed {
        begin_the_report(is_on(TRACE)?, command.get_program())?;
    }
    let keeps_caches = is_on(QUIET).and(is_on(KEEP))?;
    let path = which::which(command.get_program()).unwrap_or_default();
    let file = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
    let mut reception = Reception::of(&file);
    let reason = if program::file_name(&file) == b"ch-run" {
        reception = Reception::Loads;
        *command = charliecloud::prepare(&ours, command);
        None
    } else if reception == Reception::PassesOn {
        let image =
            apptainer::Start::of(&path, &Vec::from_iter(command.get_args().map(Into::into)));
        image.and_then(|image| image.prepare(&ours, keeps_caches).err())
    } else {
        // Most of a site's programs have no cache to speak of.
        reception.reason().filter(|_| !options.for_site || program::may_use_a_transport(&file))
    };

    // We give the verdict ourselves where the preload could not, or would come too late.
    let no_device =
        is_required().then(Monitor::open).and_then(Result::err).map(|it| it.to_string());
    if let Some(reason) = no_device.as_deref().or(reason) {
        let state = if keeps_caches { verdict::unknown } else { verdict::uncached };
        state(&command.get_program().to_string_lossy(), reason);
        verdict::conclude();
    }
    let preload = reception.is_harmless().then(|| ours.preload.as_os_str().as_bytes());
    apply(options, command, Plan::Protect { preload, keeps_caches });
    Ok(())
}

/// A site's jobs must start even while the homes hang.
fn apply(options: &Options, command: &mut Command, plan: Plan) {
    for (name, value) in edits::on_this_node(&edits::current(), plan, !options.for_site) {
        match value {
            Some(value) => command.env(OsStr::from_bytes(&name), OsStr::from_bytes(&value)),
            None => command.env_remove(OsStr::from_bytes(&name)),
        };
    }
}

fn command(options: &Options) -> Command {
    let mut words = options.command.iter();
    let program = words.next().cloned().unwrap_or_default();
    // Slurm, too, looks in the working folder last.
    let found = (options.for_site || options.spawned.is_some()).then(|| {
        let folders =
            options.spawned.iter().cloned().chain(env::var_os("PATH")).chain([".".into()]);
        which::which_in(&program, Some(Vec::from_iter(folders).join(OsStr::new(":"))), ".").ok()
    });
    let mut command = Command::new(found.flatten().map_or(program, Into::into));
    if options.followed {
        command.arg0(words.next().cloned().unwrap_or_default());
    }
    command.args(words);
    command
}

fn pass_options_on(options: &Options, ours: &Installation) {
    if options.for_site {
        env::set_var(LAUNCH, BY_THE_SITE);
    } else if !options.followed {
        env::set_var(LAUNCH, job::this_process());
    } else if env::var_os(LAUNCH).is_none() {
        env::set_var(LAUNCH, "unknown");
    }
    env::set_var(LAUNCHER, &ours.command);
    let flags = [
        (options.require, POLICY, "required"),
        (options.quiet, QUIET, "1"),
        (options.keep_caches, KEEP, "1"),
        (options.trace, TRACE, "1"),
    ];
    flags.iter().filter(|flag| flag.0).for_each(|(_, name, value)| env::set_var(name, value));
    if let Some(report) = &options.report {
        env::set_var(REPORT, report);
    }
}

fn begin_the_report(is_tracing: bool, program: &OsStr) -> Result<(), String> {
    let chosen = env::var_os(REPORT).filter(|pattern| !pattern.is_empty());
    let Some(pattern) = chosen.or(is_tracing.then(|| "ummunotify-%j.jsonl".into())) else {
        return Ok(());
    };
    // The program may change its folder.
    let pattern = name::absolute(pattern.as_ref())
        .map_err(|error| format!("cannot find {pattern:?}: {error}"))?;
    env::set_var(REPORT, pattern);
    verdict::begin(program.as_ref()).map_err(|(path, error)| {
        let is_anothers = error.kind() == io::ErrorKind::PermissionDenied && path.exists();
        let cure =
            if is_anothers { ". Put %j or %u in the name, to have a file of your own" } else { "" };
        format!("cannot write to {path:?}: {error}{cure}")
    })
}

/// Where our files are.
struct Installation {
    command: PathBuf,
    preload: PathBuf,
}

impl Installation {
    /// `make install` leaves a link at a fixed place beside the command, wherever the libraries go.
    fn find() -> Result<Self, String> {
        let command = env::current_exe()
            .map_err(|error| format!("cannot find this command's file: {error}"))?;
        let places = [format!("../libexec/ummunotify/{PRELOAD}"), PRELOAD.into()]
            .map(|place| command.with_file_name(place));
        let found = places.iter().find_map(|place| place.canonicalize().ok());
        let found = found.ok_or_else(|| {
            format!("{:?} is missing: install the preload with this command", places[0])
        })?;
        // An upgrade removes the file that has the release in its name, and running jobs still need one.
        let found = Some(found.with_file_name(format!("{PRELOAD}.0")))
            .filter(|it| it.exists())
            .unwrap_or(found);
        if found.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
            return Err(format!(
            "LD_PRELOAD cannot name {found:?}: install it in a folder without a space or a colon"
        ));
        }
        Ok(Self { command, preload: found })
    }
}

/// Rust's start-up ignores SIGPIPE, and its `exec` resets that, whatever we had inherited.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[link_section = ".init_array"]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn remember() {
        // SAFETY: Rust's start-up is about to make the same call.
        let inherited = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        SIGPIPE_WAS_IGNORED.store(inherited == libc::SIG_IGN, Ordering::Relaxed);
    }
    remember
};

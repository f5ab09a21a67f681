//! `ummunotify run`: becomes the program, with the preload in its environment.
//!
//! There is no process in between, so signals and the exit status need no passing on.

use elf::{abi::PT_INTERP, endian::AnyEndian, file::Class, ElfStream};
use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::atomic::{AtomicBool, Ordering},
};
use ummunotify::Policy;
use ummunotify_preload::verdict::{self, job, REFUSED};

const PRELOAD: &str = "libummunotify-preload.so";

#[derive(clap::Args)]
pub struct Options {
    /// Stop the job if the device is missing, or if a transport cannot be protected
    #[arg(long)]
    require: bool,
    /// Do not print the verdict
    #[arg(long, short)]
    quiet: bool,
    /// Add one line of JSON for each process to FILE
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// It returns only if the program could not be started.
pub fn launch(options: Options) -> ExitCode {
    let (status, message) = match prepare(&options) {
        Err(message) => (REFUSED, message),
        Ok(mut command) => {
            let error = command.exec();
            // As in a shell.
            let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            (status, format!("cannot run {:?}: {error}", command.get_program()))
        }
    };
    eprintln!("ummunotify: {message}");
    ExitCode::from(status)
}

fn prepare(options: &Options) -> Result<Command, String> {
    let [program, arguments @ ..] = &options.command[..] else { return Err("no program".into()) };
    let preload = find_preload()?;
    let is_required = set_environment(options)?;

    // We give the verdict ourselves where the preload could not, or would come too late.
    verdict::enable();
    let no_device = is_required.then(verdict::open_monitor).and_then(Result::err);
    let unloadable = || which::which(program).ok().as_deref().and_then(why_preloads_fail);
    if let Some(reason) =
        no_device.map(|error| error.to_string()).or_else(|| unloadable().map(String::from))
    {
        verdict::unprotected(&program.to_string_lossy(), &reason);
        verdict::conclude();
    }

    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", before(preload.as_os_str(), "LD_PRELOAD"));
    // gcc's AddressSanitizer refuses to start behind any preload.
    command.env("ASAN_OPTIONS", before("verify_asan_link_order=0".as_ref(), "ASAN_OPTIONS"));
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: There is no fork, and the hook only sets a signal's disposition.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    Ok(command)
}

/// Passes the options on. Returns whether protection is required.
fn set_environment(options: &Options) -> Result<bool, String> {
    env::set_var(job::LAUNCH, job::launch_mark());
    if options.require {
        env::set_var("UMMUNOTIFY_CACHE", "required");
    }
    if options.quiet {
        env::set_var(job::QUIET, "1");
    }
    if let Some(report) = &options.report {
        // The program may change its folder.
        let path =
            std::path::absolute(report).and_then(|path| job::append(&path, "").map(|()| path));
        env::set_var(
            job::REPORT,
            path.map_err(|error| format!("cannot write to {report:?}: {error}"))?,
        );
    }
    let policy = ummunotify::switch_from_environment(job::QUIET).and(Policy::from_environment());
    policy.map(|policy| policy == Policy::Required).map_err(|error| error.to_string())
}

/// `first`, and then whatever the variable holds already.
fn before(first: &OsStr, variable: &str) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    Vec::from_iter([first].into_iter().chain(rest.as_deref())).join(OsStr::new(":"))
}

/// `make install` leaves a link at a fixed place beside the command, wherever the libraries go.
fn find_preload() -> Result<PathBuf, String> {
    let command =
        env::current_exe().map_err(|error| format!("cannot find this command's file: {error}"))?;
    let places = [format!("../libexec/ummunotify/{PRELOAD}"), PRELOAD.into()]
        .map(|place| command.with_file_name(place));
    let found = places.iter().find_map(|place| place.canonicalize().ok());
    let found = found.ok_or_else(|| {
        format!("{:?} is missing: install the preload with this command", places[0])
    })?;
    if found.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(format!(
            "LD_PRELOAD cannot name {found:?}: install it in a folder without a space or a colon"
        ));
    }
    Ok(found)
}

/// Why the loader will leave our preload out of `program`, if it will.
fn why_preloads_fail(program: &Path) -> Option<&'static str> {
    let about = program.metadata().ok()?;
    let gains_user =
        about.mode() & libc::S_ISUID != 0 && about.uid() != nix::unistd::getuid().as_raw();
    let gains_group =
        about.mode() & libc::S_ISGID != 0 && about.gid() != nix::unistd::getgid().as_raw();
    if gains_user || gains_group {
        return Some("it is set-user-ID or set-group-ID, so the loader ignores preloads");
    }
    let elf = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
    let is_the_loader = program.file_name().is_some_and(|name| name.as_bytes().starts_with(b"ld"));
    if elf.ehdr.class != Class::ELF64 {
        Some("it is a 32-bit program, and the preload is for 64-bit ones")
    } else if elf.segments().iter().all(|segment| segment.p_type != PT_INTERP) && !is_the_loader {
        Some("it is linked statically, so nothing can be preloaded into it")
    } else {
        None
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

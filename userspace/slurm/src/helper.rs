//! Runs the `ummunotify` command as the job's user, which is how root gets at anything of the user's.

use crate::spank::{say, Call};
use std::{
    ffi::OsString,
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

/// A file system that hangs must not keep a node from its next job.
const PATIENCE: Duration = Duration::from_secs(20);

const LONGEST_OUTPUT: u64 = 4096;

/// Returns what it has printed, if it has succeeded in time.
fn run(call: &Call, arguments: &[OsString], input: Stdio) -> Option<String> {
    let mut command = Command::new(&call.command);
    command.args(arguments).env_clear().current_dir("/");
    command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null());
    if call.items.is_remote {
        let (user, group, groups) = (call.items.user, call.items.group, call.groups.clone());
        let become_the_user = move || {
            // SAFETY: The calls take numbers, and a list of that length. Slurm's own files close too.
            let has_failed = unsafe {
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
                libc::setgroups(groups.len(), groups.as_ptr()) != 0
                    || libc::setresgid(group, group, group) != 0
                    || libc::setresuid(user, user, user) != 0
            };
            if has_failed {
                Err(io::Error::last_os_error())
            } else {
                Ok(())
            }
        };
        // SAFETY: It neither allocates nor locks.
        unsafe { command.pre_exec(become_the_user) };
    }
    let mut child = command.spawn().ok()?;
    let (output, (sender, receiver)) = (child.stdout.take()?, mpsc::channel());
    let read = move || sender.send(io::read_to_string(output.take(LONGEST_OUTPUT)));
    let text =
        thread::Builder::new().spawn(read).ok().and_then(|_| receiver.recv_timeout(PATIENCE).ok());
    // It has said all, or it never will. One that is stuck in the kernel is left for Slurm to reap.
    let _ = child.kill();
    text.inspect(|_| drop(child.wait()))?.ok()
}

/// Whether the command can start at all.
pub fn works(call: &Call) -> bool {
    run(call, &["--version".into()], Stdio::null()).is_some_and(|text| !text.is_empty())
}

/// Runs `ummunotify tally`, and passes its line on.
pub fn tally(call: &Call, name: &str, options: Vec<OsString>, records: Stdio) {
    let arguments = [vec!["tally".into(), name.into()], options].concat();
    run(call, &arguments, records).unwrap_or_default().lines().for_each(say);
}

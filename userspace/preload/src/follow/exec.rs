//! Stands in front of `exec`, `posix_spawn`, `system` and `popen`.
//!
//! A program of the system's with an intact environment goes straight to libc. For any other,
//! [`super::plan`] works in a mapping of its own, since the caller's stack may be tiny.

use super::{
    environ,
    plan::{Lookup, Room, Start, HAS_NEW_FILES},
    strings, Job, Strings,
};
use crate::host::{keeping_errno, preserving_thread_state, stack, uncancelled, Next};
use nix::errno::Errno;
use std::{
    cell::Cell,
    ffi::{c_char, c_int, CStr, CString, OsStr},
    os::unix::ffi::OsStrExt,
    process, ptr, slice,
    sync::atomic::Ordering::Relaxed,
};
use ummunotify_launch::environment::{self, PRELOADS};
use ummunotify_report::verdict::REFUSED;

type Exec = unsafe extern "C" fn(*const c_char, Strings) -> c_int;
type ExecWith = unsafe extern "C" fn(*const c_char, Strings, Strings) -> c_int;
type ExecAt = unsafe extern "C" fn(c_int, *const c_char, Strings, Strings, c_int) -> c_int;
type Spawn = unsafe extern "C" fn(usize, *const c_char, usize, usize, Strings, Strings) -> c_int;

macro_rules! from_libc {
    ($($name:ident: $type:ty = $symbol:literal;)*) => {
        // SAFETY: These are their types.
        $(static $name: Next<$type> = unsafe { Next::new($symbol) };)*
    };
}

from_libc! {
    EXECV: Exec = c"execv";
    EXECVE: ExecWith = c"execve";
    EXECVP: Exec = c"execvp";
    EXECVPE: ExecWith = c"execvpe";
    FEXECVE: unsafe extern "C" fn(c_int, Strings, Strings) -> c_int = c"fexecve";
    EXECVEAT: ExecAt = c"execveat";
    SPAWN: Spawn = c"posix_spawn";
    SPAWNP: Spawn = c"posix_spawnp";
}

/// A stack, and then room for a program's new arguments and environment.
#[derive(Clone, Copy)]
struct Scratch {
    start: usize,
    len: usize,
    /// The process that has mapped it.
    owner: u32,
}

thread_local! {
    /// A child of `vfork` shares this, and its `exec` leaves the mapping behind for this thread to free.
    static SCRATCH: Cell<Option<Scratch>> = const { Cell::new(None) };
}

/// Calls `go` with what `plan` makes of `start`.
///
/// # Safety
///
/// `start` must be valid.
#[inline(never)]
unsafe fn with_scratch(
    start: Start,
    plan: &dyn Fn(&mut Room<'_>) -> Option<Start>,
    go: &dyn Fn(Option<Start>) -> c_int,
) -> c_int {
    // SAFETY: Our caller promises that.
    let (arguments, entries) = unsafe { (strings(start.argv), strings(start.envp)) };
    // Each entry may become two, and we add a few of our own, and a few paths.
    let pointers = arguments.count() + 2 * entries.clone().count() + 64;
    let text =
        entries.map(|entry| 2 * entry.len() + 32).sum::<usize>() + 4 * libc::PATH_MAX as usize;
    let (len, owner) = (stack::BYTES + pointers * size_of::<usize>() + text, process::id());
    if let Some(old) = SCRATCH.take().filter(|old| old.owner != owner) {
        // SAFETY: That child has gone. A mapping of this process's own belongs to a call that we interrupt.
        unsafe { stack::unmap(old.start, old.len) };
    }
    let Some(first) = keeping_errno(|| stack::map(len)) else { return go(Some(start)) };
    SCRATCH.set(Some(Scratch { start: first, len, owner }));
    // SAFETY: The three parts lie one after another in the mapping, which is ours alone. Nothing unwinds.
    unsafe {
        let list = (first + stack::BYTES) as *mut usize;
        let text = slice::from_raw_parts_mut(list.add(pointers).cast(), text);
        let room = &mut Room { pointers: slice::from_raw_parts_mut(list, pointers), text };
        let work = || uncancelled(|| keeping_errno(|| plan(room)));
        let status = go(psm::on_stack(first as *mut u8, stack::BYTES, work));
        SCRATCH.set(None);
        keeping_errno(|| stack::unmap(first, len));
        status
    }
}

/// Calls `go` to start the program. It gets `None` if the program must not start.
///
/// # Safety
///
/// `start` must be valid.
unsafe fn follow(
    start: Start,
    lookup: Lookup,
    may_detour: bool,
    go: &dyn Fn(Option<Start>) -> c_int,
) -> c_int {
    let Some(job) = Job::get().filter(|_| !start.path.is_null()) else { return go(Some(start)) };
    // SAFETY: Our caller promises that.
    unsafe {
        if !job.must_examine(CStr::from_ptr(start.path), lookup) && job.is_intact(start.envp) {
            return go(Some(start));
        }
        with_scratch(start, &|room| job.plan(start, lookup, may_detour, room), go)
    }
}

/// The same for an `exec`, which `real` makes, or lacks if it returns `None`.
///
/// # Safety
///
/// `start` must be valid.
unsafe fn exec(start: Start, lookup: Lookup, real: impl Fn(Start) -> Option<c_int>) -> c_int {
    let go = |start: Option<Start>| {
        // SAFETY: It has no preconditions.
        let start = start.unwrap_or_else(|| unsafe { libc::_exit(REFUSED.into()) });
        real(start).unwrap_or_else(|| (Errno::ENOSYS.set(), -1).1)
    };
    // SAFETY: Our caller promises that.
    unsafe { follow(start, lookup, !matches!(lookup, Lookup::At(_)), &go) }
}

fn lookup(searches: bool) -> Lookup {
    if searches {
        Lookup::Search
    } else {
        Lookup::Plain
    }
}

/// The body of `execve` and `execvpe`.
///
/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_execve(
    path: *const c_char,
    argv: Strings,
    envp: Strings,
    searches: bool,
) -> c_int {
    let real = if searches { &EXECVPE } else { &EXECVE };
    // SAFETY: We pass on what our caller gave us, or our own valid lists.
    unsafe {
        exec(Start { path, argv, envp }, lookup(searches), |it| {
            Some(real.get()?(it.path, it.argv, it.envp))
        })
    }
}

/// The body of `execv` and `execvp`.
///
/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_execv(
    path: *const c_char,
    argv: Strings,
    searches: bool,
) -> c_int {
    let (plain, with) = if searches { (&EXECVP, &EXECVPE) } else { (&EXECV, &EXECVE) };
    // SAFETY: We pass on what our caller gave us, or our own valid lists.
    unsafe {
        exec(Start { path, argv, envp: environ() }, lookup(searches), |it| {
            match it.envp == environ() {
                true => Some(plain.get()?(it.path, it.argv)),
                false => Some(with.get()?(it.path, it.argv, it.envp)),
            }
        })
    }
}

/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_fexecve(fd: c_int, argv: Strings, envp: Strings) -> c_int {
    let start = Start { path: c"".as_ptr(), argv, envp };
    // SAFETY: We pass on what our caller gave us, or our own valid list.
    unsafe { exec(start, Lookup::At(fd), |it| Some(FEXECVE.get()?(fd, argv, it.envp))) }
}

/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_execveat(
    fd: c_int,
    path: *const c_char,
    argv: Strings,
    envp: Strings,
    flags: c_int,
) -> c_int {
    // SAFETY: We pass on what our caller gave us, or our own valid list.
    unsafe {
        exec(Start { path, argv, envp }, Lookup::At(fd), |it| {
            Some(EXECVEAT.get()?(fd, path, argv, it.envp, flags))
        })
    }
}

/// The body of `posix_spawn` and `posix_spawnp`.
///
/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_posix_spawn(
    pid: usize,
    path: *const c_char,
    actions: usize,
    attributes: usize,
    argv: Strings,
    envp: Strings,
    searches: bool,
) -> c_int {
    let Some(real) = if searches { &SPAWNP } else { &SPAWN }.get() else { return libc::ENOSYS };
    // SAFETY: We pass on what our caller gave us, or our own valid lists.
    unsafe {
        // The actions may change the folder in which a relative path is looked up.
        let may_detour = actions == 0 || path.is_null() || *path == b'/' as c_char || searches;
        follow(Start { path, argv, envp }, lookup(searches), may_detour, &|it| {
            it.map_or(libc::EPERM, |it| real(pid, it.path, actions, attributes, it.argv, it.envp))
        })
    }
}

/// `system` and `popen` start a shell with our own environment, from inside libc. If the program
/// has spoilt that, this returns a command that launches `command`, for the caller to `free`.
///
/// # Safety
///
/// `command` must be null, or a string.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_shell_command(command: *const c_char) -> *mut c_char {
    // SAFETY: libc is about to read the environment too.
    let is_spoilt = |job: &Job| !unsafe { job.is_intact(environ()) };
    let Some(job) = Job::get().filter(|job| !command.is_null() && is_spoilt(job)) else {
        return ptr::null_mut();
    };
    // SAFETY: Our caller promises that it is a string.
    let command = unsafe { CStr::from_ptr(command) };
    let launched = preserving_thread_state(|| {
        let shell = [c"--followed", c"--", c"/bin/sh", c"sh", c"-c", command];
        let words =
            [c"exec", job.usable_launcher()?].into_iter().chain(job.arguments()).chain(shell);
        CString::new(shlex::bytes::try_join(words.map(CStr::to_bytes)).ok()?).ok()
    });
    // SAFETY: It is a string.
    launched.map_or(ptr::null_mut(), |command| unsafe { libc::strdup(command.as_ptr()) })
}

/// Hears that the process may have another root now. If the preload is not there, it leaves the process's
/// own environment too, or the loader would complain in the shell of each `system`.
#[no_mangle]
extern "C" fn ummunotify_rs_files_have_changed() {
    HAS_NEW_FILES.store(true, Relaxed);
    if Job::get().is_some_and(|job| keeping_errno(|| job.reachable_preload().is_none())) {
        preserving_thread_state(|| {
            let name = OsStr::from_bytes(PRELOADS);
            let old = std::env::var_os(name).unwrap_or_default();
            let others =
                environment::paths(old.as_bytes()).filter(|it| !environment::is_a_preload(it));
            std::env::set_var(name, OsStr::from_bytes(&Vec::from_iter(others).join(&b':')));
        });
    }
}

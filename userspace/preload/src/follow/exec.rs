//! Stands in front of `exec` and `posix_spawn`.
//!
//! They can be called after `vfork`, or in a signal handler, so nothing here allocates or locks.

use super::{environ, strings, Job, Strings, JOB};
use crate::host::{keeping_errno, Next};
use nix::{
    sys::stat::stat,
    unistd::{access, AccessFlags},
};
use std::{
    ffi::{c_char, c_int, c_void, CStr, CString},
    mem::MaybeUninit,
    ptr, slice,
};
use ummunotify::Policy;
use ummunotify_stacks::{
    environment::{self, Plan, Sink, KEEP, LAUNCH, POLICY},
    program::{self, Reception},
};

type Exec = unsafe extern "C" fn(*const c_char, Strings) -> c_int;
type ExecWith = unsafe extern "C" fn(*const c_char, Strings, Strings) -> c_int;
type ExecAt = unsafe extern "C" fn(c_int, *const c_char, Strings, Strings, c_int) -> c_int;
type Spawn = unsafe extern "C" fn(usize, *const c_char, usize, usize, Strings, Strings) -> c_int;

macro_rules! from_libc {
    ($($name:ident: $type:ty = $symbol:literal;)*) => {
        // SAFETY: These are their types.
        $(static $name: Next<$type> = unsafe { Next::new($symbol) };)*

        pub(super) fn prepare() {
            $($name.get();)*
        }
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

/// A program that is about to start.
#[derive(Clone, Copy)]
struct Start {
    path: *const c_char,
    argv: Strings,
    envp: Strings,
}

/// Lends `work` that many words of this thread's stack.
fn with_room<R>(words: usize, work: impl FnOnce(&mut [usize]) -> R) -> R {
    type Work<'a> = &'a mut dyn FnMut(*mut usize);
    extern "C" {
        fn ummunotify_with_room(
            words: usize,
            call: unsafe extern "C" fn(*mut usize, *mut c_void),
            work: *mut c_void,
        );
    }
    unsafe extern "C" fn call(room: *mut usize, work: *mut c_void) {
        // SAFETY: It is the pointer from below.
        unsafe { (*work.cast::<Work<'_>>())(room) }
    }
    let (mut work, mut result) = (Some(work), MaybeUninit::uninit());
    let mut work: Work<'_> = &mut |room| {
        // SAFETY: `entry.c` has zeroed that many words.
        let room = unsafe { slice::from_raw_parts_mut(room, words) };
        work.take().map(|work| result.write(work(room)));
    };
    // SAFETY: It calls `call` once, with our pointer, and that writes the result.
    unsafe {
        ummunotify_with_room(words, call, (&raw mut work).cast());
        result.assume_init()
    }
}

/// Measures an environment. With room in `list` and `text`, it also writes it down.
#[derive(Default)]
struct Writer<'a> {
    list: &'a mut [usize],
    text: &'a mut [u8],
    entries: usize,
    bytes: usize,
}

impl Sink for Writer<'_> {
    fn keep(&mut self, entry: &[u8]) {
        self.list.get_mut(self.entries).into_iter().for_each(|it| *it = entry.as_ptr().addr());
        self.entries += 1;
    }

    fn add(&mut self, pieces: &mut dyn Iterator<Item = &[u8]>) {
        let start = self.bytes;
        for piece in pieces {
            let room = self.text.get_mut(self.bytes..self.bytes + piece.len());
            room.into_iter().for_each(|room| room.copy_from_slice(piece));
            self.bytes += piece.len();
        }
        // The room is zeroed.
        self.bytes += 1;
        let entry = self.text.as_ptr().wrapping_add(start);
        self.list.get_mut(self.entries).into_iter().for_each(|it| *it = entry.addr());
        self.entries += 1;
    }
}

impl Job {
    /// Calls `go` with the environment that a program must get in place of `envp`.
    ///
    /// # Safety
    ///
    /// `envp` must be valid.
    unsafe fn with_environment<R>(
        &self,
        envp: Strings,
        takes_us: bool,
        go: impl FnOnce(Strings) -> R,
    ) -> R {
        // SAFETY: Our caller promises that.
        let theirs = unsafe { strings(envp) };
        let value = |name: &[u8]| environment::find(theirs.clone(), name);
        let was_emptied = value(LAUNCH.as_bytes()).is_none();
        let lost = |entry: &&[u8]| was_emptied && value(environment::split(entry).0).is_none();
        let old = theirs.clone().chain(self.options().filter(lost));
        let option = |name: &str| environment::find(old.clone(), name.as_bytes());
        let preload = takes_us.then_some(self.preload.to_bytes());
        let plan = match option(POLICY).and_then(Policy::parse) {
            Some(Policy::Off) => Plan::Undo,
            _ => {
                Plan::Protect { preload, keeps_caches: option(KEEP).is_some_and(ummunotify::is_on) }
            }
        };

        let mut size = Writer::default();
        environment::rewrite(old.clone(), plan, &mut size);
        if !was_emptied && size.bytes == 0 && size.entries == theirs.clone().count() {
            return go(envp);
        }
        with_room(size.entries + 1 + size.bytes.div_ceil(size_of::<usize>()), |room| {
            let (list, text) = room.split_at_mut(size.entries + 1);
            // SAFETY: Words are bytes.
            let text = unsafe { slice::from_raw_parts_mut(text.as_mut_ptr().cast(), size.bytes) };
            let writer =
                &mut Writer { list: &mut list[..size.entries], text, entries: 0, bytes: 0 };
            environment::rewrite(old.clone(), plan, writer);
            go(list.as_ptr().cast())
        })
    }

    /// The launcher, if it can be started from here, and is not the program that we are in.
    pub(super) fn usable_launcher(&self) -> Option<&CStr> {
        let identity = |path: &CStr| stat(path).ok().map(|it| (it.st_dev, it.st_ino));
        let launcher = self.launcher.as_deref().filter(|it| is_runnable(it))?;
        let is_other = identity(launcher)? != identity(c"/proc/self/exe")?;
        (is_other && Reception::of(launcher) == Reception::Loads).then_some(launcher)
    }

    /// Calls `go` to start the program at `file`, which `start` names.
    ///
    /// One that may use a transport, and that we cannot enter, is started through the launcher,
    /// which tells the user so. So is Apptainer.
    ///
    /// # Safety
    ///
    /// `start` must be valid.
    unsafe fn start(
        &self,
        start: Start,
        file: &CStr,
        may_detour: bool,
        go: impl FnOnce(Start) -> c_int,
    ) -> c_int {
        let (takes_us, launcher) = keeping_errno(|| {
            let reception = Reception::of(file);
            // After `chroot`, we may be out of reach.
            let is_within_reach = || access(&*self.preload, AccessFlags::R_OK).is_ok();
            let is_of_note = may_detour
                && (reception != Reception::Loads && is_runnable(file))
                && (reception == Reception::PassesOn || program::may_use_a_transport(file));
            let takes_us = reception.is_harmless() && is_within_reach();
            (takes_us, is_of_note.then(|| self.usable_launcher()).flatten())
        });
        let go = |envp| {
            let Some(launcher) = launcher else { return go(Start { envp, ..start }) };
            let ours = [launcher, c"run", c"--followed", c"--", file].map(CStr::to_bytes);
            // SAFETY: Our caller promises that.
            let arguments = ours.into_iter().chain(unsafe { strings(start.argv) });
            with_room(arguments.clone().count() + 1, |argv| {
                argv.iter_mut().zip(arguments).for_each(|(to, from)| *to = from.as_ptr().addr());
                go(Start { path: launcher.as_ptr(), argv: argv.as_ptr().cast(), envp })
            })
        };
        // SAFETY: Our caller promises that.
        unsafe { self.with_environment(start.envp, takes_us, go) }
    }
}

fn is_runnable(path: &CStr) -> bool {
    let is_a_file = || stat(path).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG);
    access(path, AccessFlags::X_OK).is_ok() && is_a_file()
}

/// Writes `pieces` into `room`, as one string.
fn join<'a>(room: &'a mut [u8], pieces: &[&[u8]]) -> Option<&'a CStr> {
    let bytes = pieces.iter().copied().flatten().chain(&[0]);
    room.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    CStr::from_bytes_until_nul(room).ok()
}

/// The file that `execvp` would start.
fn search<'a>(name: &'a CStr, room: &'a mut [u8]) -> Option<&'a CStr> {
    if name.to_bytes().contains(&b'/') {
        return Some(name);
    }
    let folders =
        // SAFETY: libc is about to read it too.
        environment::find(unsafe { strings(environ()) }, b"PATH").unwrap_or(b"/bin:/usr/bin");
    folders.split(|&byte| byte == b':').find(|&folder| {
        let folder = if folder.is_empty() { b"." } else { folder };
        join(room, &[folder, b"/", name.to_bytes()]).is_some_and(is_runnable)
    })?;
    CStr::from_bytes_until_nul(room).ok()
}

/// # Safety
///
/// `start` must be valid.
unsafe fn follow(start: Start, searches: bool, go: impl FnOnce(Start) -> c_int) -> c_int {
    let Some(job) = JOB.get().filter(|_| !start.path.is_null()) else { return go(start) };
    // SAFETY: Our caller promises that.
    let (name, mut room) = (unsafe { CStr::from_ptr(start.path) }, [0; 1024]);
    let file = if searches { keeping_errno(|| search(name, &mut room)) } else { None };
    // SAFETY: As above.
    unsafe { job.start(start, file.unwrap_or(name), true, go) }
}

/// The same, for the file `path` in the folder `fd`, or for that descriptor's own file.
///
/// # Safety
///
/// `start` must be valid.
unsafe fn follow_at(fd: c_int, start: Start, go: impl FnOnce(Strings) -> c_int) -> c_int {
    use std::io::Write;
    let Some(job) = JOB.get().filter(|_| !start.path.is_null()) else { return go(start.envp) };
    // SAFETY: Our caller promises that.
    let (name, mut room) = (unsafe { CStr::from_ptr(start.path) }, [0; 1024]);
    let mut rest = &mut room[..1023];
    if fd != libc::AT_FDCWD && !name.to_bytes().starts_with(b"/") {
        let _ = write!(rest, "/proc/self/fd/{fd}{}", if name.is_empty() { "" } else { "/" });
    }
    let _ = rest.write_all(name.to_bytes());
    let file = CStr::from_bytes_until_nul(&room).unwrap_or_default();
    // SAFETY: As above.
    unsafe { job.start(start, file, false, |start| go(start.envp)) }
}

fn unsupported() -> c_int {
    nix::errno::Errno::ENOSYS.set();
    -1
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
    let Some(real) = if searches { &EXECVPE } else { &EXECVE }.get() else { return unsupported() };
    // SAFETY: We pass on what our caller gave us, or our own valid lists.
    unsafe { follow(Start { path, argv, envp }, searches, |it| real(it.path, it.argv, it.envp)) }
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
    let reals = if searches { (&EXECVP, &EXECVPE) } else { (&EXECV, &EXECVE) };
    let (Some(plain), Some(with)) = (reals.0.get(), reals.1.get()) else { return unsupported() };
    // SAFETY: We pass on what our caller gave us, or our own valid lists.
    unsafe {
        follow(Start { path, argv, envp: environ() }, searches, |it| match it.envp == environ() {
            true => plain(it.path, it.argv),
            false => with(it.path, it.argv, it.envp),
        })
    }
}

/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_fexecve(fd: c_int, argv: Strings, envp: Strings) -> c_int {
    let Some(real) = FEXECVE.get() else { return unsupported() };
    // SAFETY: We pass on what our caller gave us, or our own valid list.
    unsafe { follow_at(fd, Start { path: c"".as_ptr(), argv, envp }, |envp| real(fd, argv, envp)) }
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
    let Some(real) = EXECVEAT.get() else { return unsupported() };
    // SAFETY: We pass on what our caller gave us, or our own valid list.
    unsafe { follow_at(fd, Start { path, argv, envp }, |envp| real(fd, path, argv, envp, flags)) }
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
        follow(Start { path, argv, envp }, searches, |it| {
            real(pid, it.path, actions, attributes, it.argv, it.envp)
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
    let launched = crate::host::politely(|| {
        let job = JOB.get().filter(|_| !command.is_null())?;
        // SAFETY: libc is about to read both.
        let (is_spoilt, command) = unsafe {
            (
                job.with_environment(environ(), true, |envp| envp != environ()),
                CStr::from_ptr(command),
            )
        };
        let launcher = is_spoilt.then(|| job.usable_launcher())??;
        let (ours, shell) =
            (job.arguments(), [c"--followed", c"--", c"/bin/sh", c"sh", c"-c", command]);
        let words = [c"exec", launcher].into_iter().chain(ours.iter().map(|it| &**it)).chain(shell);
        CString::new(shlex::bytes::try_join(words.map(CStr::to_bytes)).ok()?).ok()
    });
    // SAFETY: It is a string.
    launched.map_or(ptr::null_mut(), |command| unsafe { libc::strdup(command.as_ptr()) })
}

//! Works out how a program must be started, where it cannot simply go to libc.
//!
//! This can be after `vfork`, or in a signal handler, so nothing here allocates or locks.

use super::{environ, strings, Job, Strings};
use nix::{
    sys::stat::stat,
    unistd::{access, AccessFlags},
};
use std::{
    ffi::{c_char, c_int, CStr},
    io::{IoSlice, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use ummunotify::Policy;
use ummunotify_launch::{
    environment::{self, Plan, Sink},
    job::RANKS,
    options::{BY_THE_SITE, INSIDE, IN_A_CONTAINER, KEEP, LAUNCH, LAUNCHER, POLICY, QUIET},
    program::{self, Reception},
    slurm::SUBMITTERS,
};

/// Whether this process may have got another root since it was loaded.
pub(super) static HAS_NEW_FILES: AtomicBool = AtomicBool::new(false);

/// A program that is about to start.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) path: *const c_char,
    pub(super) argv: Strings,
    pub(super) envp: Strings,
}

/// How a call finds the file that its path names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lookup {
    Plain,
    /// Through `PATH`, unless it has a slash.
    Search,
    /// In the folder that has this descriptor, or as that descriptor's own file.
    At(c_int),
}

/// The distribution's own programs can load the preload, or else use no transport.
fn is_the_systems(path: &[u8]) -> bool {
    let is_in = |folder: &&[u8]| {
        path.strip_prefix(*folder).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    };
    let folders: [&[u8]; 7] =
        [b"/bin", b"/sbin", b"/usr/bin", b"/usr/sbin", b"/usr/lib", b"/usr/lib64", b"/usr/libexec"];
    folders.iter().any(is_in)
}

fn search_path<'a>() -> impl Iterator<Item = &'a [u8]> {
    // SAFETY: libc is about to read it too.
    let folders = environment::find(unsafe { strings(environ()) }, b"PATH");
    folders.unwrap_or(b"/bin:/usr/bin").split(|&byte| byte == b':')
}

fn is_runnable(path: &CStr) -> bool {
    let is_a_file = || stat(path).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG);
    access(path, AccessFlags::X_OK).is_ok() && is_a_file()
}

/// Writes the path of the file that `name` stands for into `room`.
fn locate<'a>(name: &CStr, lookup: Lookup, room: &'a mut [u8]) -> Option<&'a CStr> {
    let name = name.to_bytes();
    let mut put = |folder: &[u8], slash: bool| {
        let mut rest = &mut *room;
        [folder, if slash { b"/" } else { b"" }, name, b"\0"]
            .iter()
            .try_for_each(|it| rest.write_all(it))
            .ok()?;
        CStr::from_bytes_until_nul(room).ok().map(is_runnable)
    };
    match lookup {
        Lookup::Search if !name.contains(&b'/') => {
            search_path().find(|folder| {
                put(if folder.is_empty() { b"." } else { folder }, true) == Some(true)
            })?;
        }
        Lookup::At(fd) if fd != libc::AT_FDCWD && !name.starts_with(b"/") => {
            let mut folder = [0; 32];
            write!(&mut folder[..], "/proc/self/fd/{fd}").ok()?;
            put(CStr::from_bytes_until_nul(&folder).ok()?.to_bytes(), !name.is_empty())
                .filter(|it| *it)?;
        }
        _ if name.contains(&b'/') => _ = put(b"", false).filter(|it| *it)?,
        _ => _ = put(b".", true).filter(|it| *it)?,
    }
    CStr::from_bytes_until_nul(room).ok()
}

/// Writes lists of pointers, and the strings that are new, into zeroed memory.
pub(super) struct Room<'a> {
    pub(super) pointers: &'a mut [usize],
    pub(super) text: &'a mut [u8],
}

impl Room<'_> {
    fn push(&mut self, pointer: *const u8) {
        if let Some((first, rest)) = std::mem::take(&mut self.pointers).split_first_mut() {
            (*first, self.pointers) = (pointer.addr(), rest);
        }
    }

    /// Returns the list of what `fill` has pushed.
    fn list(&mut self, fill: impl FnOnce(&mut Self)) -> Strings {
        let first = self.pointers.as_ptr();
        fill(self);
        self.push(std::ptr::null());
        first.cast()
    }
}

impl Sink for Room<'_> {
    fn keep(&mut self, entry: &[u8]) {
        self.push(entry.as_ptr());
    }

    fn add(&mut self, pieces: &mut dyn Iterator<Item = &[u8]>) {
        self.push(self.text.as_ptr());
        pieces.chain([&[0][..]]).for_each(|piece| _ = self.text.write_all(piece));
    }
}

impl Job {
    /// What a program with these entries is to get, if it is to have the preload at `preload`.
    fn plan_for<'a>(
        entries: impl Iterator<Item = &'a [u8]> + Clone,
        preload: Option<&'a CStr>,
    ) -> Plan<'a> {
        let option = |name: &str| environment::find(entries.clone(), name.as_bytes());
        match option(POLICY).and_then(Policy::parse) {
            Some(Policy::Off) => Plan::Undo,
            _ => Plan::Protect {
                preload: preload.map(CStr::to_bytes),
                keeps_caches: option(KEEP).is_some_and(ummunotify::is_on),
            },
        }
    }

    /// Whether it has all that the launcher gave it. This makes no system call.
    ///
    /// # Safety
    ///
    /// `envp` must be valid.
    pub(super) unsafe fn is_intact(self, envp: Strings) -> bool {
        // SAFETY: Our caller promises that.
        let entries = unsafe { strings(envp) };
        environment::find(entries.clone(), LAUNCH.as_bytes()).is_some()
            && environment::is_intact(
                entries.clone(),
                Self::plan_for(entries, Some(self.preload())),
            )
    }

    /// Whether another job would get a protection that only the site has asked for, or paths in a container.
    fn submits_a_job(self, path: &CStr) -> bool {
        SUBMITTERS.contains(&program::file_name(path))
            && (self.option(LAUNCH).is_some_and(|it| it.to_bytes() == BY_THE_SITE.as_bytes())
                || self.option(INSIDE).is_some()
                || self.preload().to_bytes().starts_with(IN_A_CONTAINER.as_bytes()))
    }

    /// Whether we must look at the program's file, to know that it can load us. This makes no system call.
    pub(super) fn must_examine(self, path: &CStr, lookup: Lookup) -> bool {
        let is_the_systems = match path.to_bytes() {
            name if lookup == Lookup::Search && !name.contains(&b'/') => {
                search_path().all(is_the_systems)
            }
            name => is_the_systems(name),
        };
        !is_the_systems
            || HAS_NEW_FILES.load(Relaxed)
            || self.is_required()
            || program::starts_containers(path)
            || self.submits_a_job(path)
    }

    /// The launcher, if it can be started from here, and is not the program that we are in.
    pub(super) fn usable_launcher(self) -> Option<&'static CStr> {
        let identity = |path: &CStr| stat(path).ok().map(|it| (it.st_dev, it.st_ino));
        let launcher = self.option(LAUNCHER).filter(|it| is_runnable(it))?;
        let is_other = identity(launcher)? != identity(c"/proc/self/exe")?;
        (is_other && Reception::of(launcher) == Reception::Loads).then_some(launcher)
    }

    /// Its path as it is from here, which may be inside a container by now.
    pub(super) fn reachable_preload(self) -> Option<&'static CStr> {
        let inside = self.option(INSIDE).filter(|_| HAS_NEW_FILES.load(Relaxed));
        inside
            .into_iter()
            .chain([self.preload()])
            .find(|path| access(*path, AccessFlags::R_OK).is_ok())
    }

    /// Returns how to start the program, or `None` if it must not start.
    ///
    /// One that may use a transport, and that cannot load us, is started through the launcher, which tells
    /// the user so. So is one that starts a container.
    ///
    /// # Safety
    ///
    /// `start` must be valid, and have a path.
    pub(super) unsafe fn plan(
        self,
        start: Start,
        lookup: Lookup,
        may_detour: bool,
        room: &mut Room<'_>,
    ) -> Option<Start> {
        // SAFETY: Our caller promises that.
        let (name, arguments, theirs) =
            unsafe { (CStr::from_ptr(start.path), strings(start.argv), strings(start.envp)) };
        let (path, text) = std::mem::take(&mut room.text).split_at_mut(libc::PATH_MAX as usize);
        room.text = text;
        let file = locate(name, lookup, path);
        let value = |name: &[u8]| environment::find(theirs.clone(), name);
        let reception = match file.map_or(Reception::Loads, Reception::of) {
            // The launcher has prepared it, and the preload is to follow it into its container.
            Reception::PassesOn if value(INSIDE.as_bytes()).is_some() => Reception::Loads,
            reception => reception,
        };
        let preload = self.reachable_preload().filter(|_| reception.is_harmless());

        let was_emptied = value(LAUNCH.as_bytes()).is_none();
        let lost = |entry: &&[u8]| was_emptied && value(environment::split(entry).0).is_none();
        let old = theirs.clone().chain(self.options().filter(lost));
        let plan = if self.submits_a_job(name) {
            Plan::Submit
        } else {
            Self::plan_for(old.clone(), preload)
        };
        let envp = room.list(|room| environment::rewrite(old.clone(), plan, room));
        let (Some(file), Plan::Protect { .. }) = (file, plan) else {
            return Some(Start { envp, ..start });
        };

        if HAS_NEW_FILES.load(Relaxed) && preload.is_none() && !self.tell_of_the_loss(file, old) {
            return None;
        }
        let is_of_note = match reception {
            Reception::Loads => false,
            Reception::PassesOn => true,
            _ => program::may_use_a_transport(file),
        };
        let Some(launcher) = (may_detour && is_of_note).then(|| self.usable_launcher()).flatten()
        else {
            return Some(Start { envp, ..start });
        };
        let ours = [launcher, c"run", c"--followed", c"--", file].map(CStr::to_bytes);
        let argv =
            room.list(|room| ours.into_iter().chain(arguments).for_each(|word| room.keep(word)));
        Some(Start { path: launcher.as_ptr(), argv, envp })
    }

    /// Says that a program in a new root goes without the preload. Returns whether it may start all the same.
    fn tell_of_the_loss<'a>(
        self,
        file: &CStr,
        entries: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> bool {
        let value = |name: &str| environment::find(entries.clone(), name.as_bytes());
        let speaks = RANKS.into_iter().find_map(value).is_none_or(|rank| rank == b"0")
            && !value(QUIET).is_some_and(ummunotify::is_on);
        let end = if self.is_required() {
            ". A fresh cache is required, so the job stops\n"
        } else {
            "\n"
        };
        let name = Some(file.to_bytes())
            .filter(|it| it.iter().all(u8::is_ascii_graphic))
            .unwrap_or(b"a program");
        let reason = " is uncached: it cannot load the preload in its container or root";
        let line = [b"ummunotify: safe, but slower: ", name, reason.as_bytes(), end.as_bytes()];
        if speaks || self.is_required() {
            let _ = nix::sys::uio::writev(std::io::stderr(), &line.map(IoSlice::new));
        }
        !self.is_required()
    }
}

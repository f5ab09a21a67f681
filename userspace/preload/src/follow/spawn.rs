//! Stands in front of `MPI_Comm_spawn`, whose workers `mpirun` starts, and not this process.
//!
//! Each command becomes the launcher's. MPI's handles differ between libraries, so we pass them only to
//! the library that the call is for. Each fits in one word.

use super::{strings, Job, Strings};
use crate::host::{is_active, preserving_thread_state, uncancelled, Caller, Object, Scope, Symbol};
use std::{
    ffi::{c_char, c_int, CStr, CString},
    ptr, slice,
};

type Word = usize;

const ERR_OTHER: c_int = 15;

/// The MPI library, or the layer over one, that a call is for.
struct Mpi {
    scope: Scope,
    real: Symbol,
    library: Object,
}

impl Mpi {
    /// # Safety
    ///
    /// `name` must be a string.
    unsafe fn of(name: *const c_char, caller: Caller) -> Option<Self> {
        // SAFETY: Our caller promises that.
        let (scope, name) = (Scope::of(caller), unsafe { CStr::from_ptr(name) });
        let real = scope.real(name, None)?;
        Some(Self { library: Object::holding(real.address())?, scope, real })
    }

    /// Only the root's commands are valid. A tool that lacks this function passes the call on to us again.
    fn is_root(&self, root: c_int, communicator: Word) -> bool {
        let Some(function) = self.library.own_symbol(c"PMPI_Comm_rank") else { return false };
        type Rank = unsafe extern "C" fn(Word, *mut c_int) -> c_int;
        let mut rank = -1;
        // SAFETY: That is its type, and the communicator is our caller's.
        unsafe { function.cast::<Rank>()(communicator, &mut rank) == 0 && rank == root }
    }

    /// `MPI_INFO_NULL` and the size of a handle, if we know this library's.
    fn null_info(&self) -> Option<(Word, usize)> {
        let has = |name| self.library.own_symbol(name).is_some();
        if self.library.is_called("libmpi_abi") {
            Some((0x130, 8))
        } else if has(c"ompi_mpi_info_null") {
            // The program may have its own copy of that.
            Some((self.scope.any(c"ompi_mpi_info_null")?.address(), 8))
        } else {
            has(c"MPIR_Dup_fn").then_some((0x1c00_0000, 4))
        }
    }

    /// The folders in which the key `path` of one of `infos` has MPI look for the command.
    ///
    /// # Safety
    ///
    /// `infos` must be an array of handles that has the position `at`.
    unsafe fn folders(&self, infos: *const u8, at: usize) -> Option<CString> {
        type Get = unsafe extern "C" fn(Word, *const c_char, c_int, *mut u8, *mut c_int) -> c_int;
        let ((null, size), mut info, mut text, mut is_set) =
            (self.null_info()?, [0; 8], vec![0; 4096], 0);
        // SAFETY: Our caller promises that.
        info[..size].copy_from_slice(unsafe { slice::from_raw_parts(infos.add(at * size), size) });
        let info = Some(Word::from_ne_bytes(info)).filter(|info| *info != null)?;
        let function = self.library.own_symbol(c"PMPI_Info_get")?;
        // SAFETY: That is its type, and there is room for the value and its NUL.
        unsafe {
            function.cast::<Get>()(info, c"path".as_ptr(), 4095, text.as_mut_ptr(), &mut is_set)
        };
        CStr::from_bytes_until_nul(&text).ok().filter(|_| is_set != 0).map(Into::into)
    }
}

/// The arguments of the launcher for one command.
struct Launch {
    _words: Vec<CString>,
    argv: Vec<*const c_char>,
}

impl Launch {
    /// # Safety
    ///
    /// `command` and `argv` must be as `MPI_Comm_spawn` takes them at its root.
    unsafe fn new(
        job: Job,
        folders: Option<CString>,
        command: *const c_char,
        argv: Strings,
    ) -> Self {
        let folders = folders.unwrap_or_default();
        let mut words = Vec::from_iter(job.arguments().map(CString::from));
        words.extend(CString::new([b"--spawned=", folders.to_bytes()].concat()));
        words.push(c"--".into());
        let ours = words.iter().map(|word| word.as_ptr()).chain([command]);
        // SAFETY: Our caller promises that.
        let theirs = unsafe { strings(argv) }.map(|word| word.as_ptr().cast());
        Self { argv: ours.chain(theirs).chain([ptr::null()]).collect(), _words: words }
    }
}

/// Returns the job and its launcher, if this rank is to put that in front of `command`. A tool may
/// have passed on a call that we have seen already.
///
/// # Safety
///
/// `command` must give the first command, if this rank is the root.
unsafe fn launcher(
    mpi: &Mpi,
    root: c_int,
    communicator: Word,
    command: impl FnOnce() -> *const c_char,
) -> Option<(Job, &'static CStr)> {
    let job = Job::get().filter(|_| is_active() && mpi.is_root(root, communicator))?;
    let (launcher, command) = (job.usable_launcher()?, command());
    // SAFETY: Our caller promises that it is a string.
    (!command.is_null() && unsafe { CStr::from_ptr(command) } != launcher)
        .then_some((job, launcher))
}

/// The body of `MPI_Comm_spawn`, under the name `name`.
///
/// # Safety
///
/// As for MPI's.
#[no_mangle]
#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn ummunotify_rs_spawn(
    command: *const c_char,
    argv: Strings,
    count: c_int,
    info: Word,
    root: c_int,
    communicator: Word,
    out: Word,
    errors: Word,
    name: *const c_char,
    caller: Caller,
) -> c_int {
    type Spawn =
        unsafe extern "C" fn(*const c_char, Strings, c_int, Word, c_int, Word, Word, Word) -> c_int;
    // SAFETY: That is its type. We pass on what our caller gave us, or the launcher in front of it.
    unsafe {
        let Some(mpi) = preserving_thread_state(|| Mpi::of(name, caller)) else {
            return ERR_OTHER;
        };
        let launch = preserving_thread_state(|| {
            let (job, launcher) = launcher(&mpi, root, communicator, || command)?;
            Some((
                launcher,
                Launch::new(job, mpi.folders((&raw const info).cast(), 0), command, argv),
            ))
        });
        let (command, argv) =
            launch.as_ref().map_or((command, argv), |it| (it.0.as_ptr(), it.1.argv.as_ptr()));
        uncancelled(|| {
            mpi.real.cast::<Spawn>()(command, argv, count, info, root, communicator, out, errors)
        })
    }
}

/// The body of `MPI_Comm_spawn_multiple`, under the name `name`.
///
/// # Safety
///
/// As for MPI's.
#[no_mangle]
#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn ummunotify_rs_spawn_multiple(
    count: c_int,
    commands: Strings,
    argvs: *const Strings,
    counts: Word,
    infos: *const u8,
    root: c_int,
    communicator: Word,
    out: Word,
    errors: Word,
    name: *const c_char,
    caller: Caller,
) -> c_int {
    type Spawn = unsafe extern "C" fn(
        c_int,
        Strings,
        *const Strings,
        Word,
        *const u8,
        c_int,
        Word,
        Word,
        Word,
    ) -> c_int;
    // SAFETY: That is its type. We pass on what our caller gave us, or the launcher in front of it.
    // At the root, each array has `count` elements, and only that of the arguments may be null.
    unsafe {
        let Some(mpi) = preserving_thread_state(|| Mpi::of(name, caller)) else {
            return ERR_OTHER;
        };
        let launches = preserving_thread_state(|| {
            let is_whole = count > 0 && !commands.is_null() && !infos.is_null();
            let first = || if is_whole { *commands } else { ptr::null() };
            let (job, launcher) = launcher(&mpi, root, communicator, first)?;
            let launches = Vec::from_iter((0..count as usize).map(|at| {
                let argv = if argvs.is_null() { ptr::null() } else { *argvs.add(at) };
                Launch::new(job, mpi.folders(infos, at), *commands.add(at), argv)
            }));
            let argvs = Vec::from_iter(launches.iter().map(|launch| launch.argv.as_ptr()));
            Some((vec![launcher.as_ptr(); launches.len()], argvs, launches))
        });
        let (commands, argvs) =
            launches.as_ref().map_or((commands, argvs), |it| (it.0.as_ptr(), it.1.as_ptr()));
        uncancelled(|| {
            mpi.real.cast::<Spawn>()(
                count,
                commands,
                argvs,
                counts,
                infos,
                root,
                communicator,
                out,
                errors,
            )
        })
    }
}

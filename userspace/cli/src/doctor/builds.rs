//! The MPI, UCX and libfabric builds that a job started from this shell could load.

use libloading::os::unix::{Library, RTLD_LAZY};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    ffi::{c_char, c_int, c_void, CStr, OsStr},
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};
use ummunotify_selftest::child::isolated;
use ummunotify_stacks::{libfabric_version, Stack, LIBFABRIC, OPEN_MPI, UCX};

const LIBRARIES: [&str; 6] = [
    "libmpi.so.40",
    "libmpi.so.12",
    "libmpich.so.12",
    "libmpi_cray.so.12",
    "libucp.so.0",
    "libfabric.so.1",
];

#[derive(Deserialize, Serialize)]
pub struct Build {
    name: String,
    version: String,
    path: String,
    /// Whether `ummunotify run` knows this release.
    known: bool,
    note: Option<String>,
}

/// Looks where the loader does, and beside the stacks' own commands on `PATH`.
pub fn find() -> Vec<Build> {
    let commands = ["mpirun", "mpiexec", "ucx_info", "fi_info"].into_iter();
    let prefixes = commands.flat_map(|name| which::which_all(name).into_iter().flatten());
    let folders =
        prefixes.flat_map(|command| ["../lib", "../lib64"].map(|lib| command.with_file_name(lib)));
    let beside = folders.flat_map(|folder| LIBRARIES.map(|name| folder.join(name)));
    let mut candidates = Vec::from_iter(beside.filter_map(|path| path.canonicalize().ok()));
    candidates.sort();
    candidates.dedup();

    let mut builds: Vec<Build> = Vec::new();
    for candidate in LIBRARIES.map(PathBuf::from).into_iter().chain(candidates) {
        // Loading runs their code, which patches libc and may crash.
        let build = isolated(|| Ok(examine(&candidate))).ok().flatten();
        builds.extend(build.filter(|new| builds.iter().all(|old| old.path != new.path)));
    }
    builds
}

/// The paths of the MPI libraries among those.
pub fn mpis_of_this_shell() -> BTreeSet<PathBuf> {
    find().into_iter().filter(|it| it.path.contains("/libmpi")).map(|it| it.path.into()).collect()
}

/// The version of the copy of `stack` whose own library is at `path`.
pub fn version_of(stack: &Stack, path: &Path) -> Option<String> {
    let ask = || {
        if *stack == OPEN_MPI {
            // SAFETY: We are in a child that only asks for the version, which is an array of text.
            return unsafe {
                let library = Library::open(Some(path), RTLD_LAZY).ok()?;
                let text = *library.get::<*const c_char>(b"opal_version_string").ok()?;
                Some(CStr::from_ptr(text).to_string_lossy().into_owned())
            };
        }
        // Of UCX's libraries, only libucp tells its version.
        let prefix = if *stack == UCX { OsStr::new("libucp") } else { path.file_name()? };
        let beside = std::fs::read_dir(path.parent()?).ok()?.flatten();
        let tellers =
            beside.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()));
        tellers.into_iter().find_map(|entry| Some(examine(&entry.path())?.version))
    };
    isolated(|| Ok(ask())).ok().flatten()
}

fn examine(candidate: &Path) -> Option<Build> {
    // SAFETY: We are in a child that only asks for the version.
    let library = Box::leak(Box::new(unsafe { Library::open(Some(candidate), RTLD_LAZY) }.ok()?));
    let name = candidate.file_name()?.to_string_lossy();
    // SAFETY: These are the functions' types in the three public headers.
    let (function, stack, text) = unsafe {
        if name.starts_with("libucp") {
            let version =
                *library.get::<extern "C" fn() -> *const c_char>(b"ucp_get_version_string").ok()?;
            (version as usize, Some(&UCX), CStr::from_ptr(version()).to_string_lossy().into_owned())
        } else if name.starts_with("libfabric") {
            let version = *library.get::<extern "C" fn() -> u32>(b"fi_version").ok()?;
            (version as usize, Some(&LIBFABRIC), libfabric_version(version()))
        } else {
            let version = *library
                .get::<extern "C" fn(*mut u8, *mut c_int) -> c_int>(b"MPI_Get_library_version")
                .ok()?;
            // No MPI's MPI_MAX_LIBRARY_VERSION_STRING is over 8,192.
            let mut text = vec![0; 1 << 16];
            version(text.as_mut_ptr(), &mut 0);
            let text = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned();
            (version as usize, text.starts_with("Open MPI").then_some(&OPEN_MPI), text)
        }
    };
    let number = text.trim_start_matches(|c: char| !c.is_ascii_digit());
    let version = number.split([',', ' ', '\t', '\n']).next().unwrap_or_default().to_owned();
    let (name, known, note) = match stack {
        Some(stack) => {
            let note = |why| format!("{why}, so its cache is replaced by ours");
            (
                stack.to_string(),
                stack.obstacle(&version).is_none(),
                stack.obstacle(&version).map(note),
            )
        }
        None if text.starts_with("MPICH") => {
            ("MPICH".into(), true, Some("it is protected through a shared UCX or libfabric".into()))
        }
        None => {
            let title = text.lines().next().unwrap_or_default().escape_debug().to_string();
            (title, false, Some("run a job to see the state of its caches".into()))
        }
    };
    Some(Build { name, version, path: file_of(function)?, known, note })
}

fn file_of(function: usize) -> Option<String> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: On success it fills in the structure, with a name that the loader keeps.
    let name = unsafe {
        (libc::dladdr(function as *const c_void, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    };
    Some(
        Path::new(OsStr::from_bytes(name?.to_bytes()))
            .canonicalize()
            .ok()?
            .to_string_lossy()
            .into(),
    )
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (status, verdict) = if self.known { ("ok", "known") } else { ("WARN", "not known") };
        let Self { name, version, path, .. } = self;
        write!(
            f,
            "{status:5} {:11} {name} {version} is {verdict} ({})",
            "stack",
            path.escape_debug()
        )?;
        self.note.iter().try_for_each(|note| write!(f, ": {note}"))?;
        writeln!(f)
    }
}

//! `ummunotify doctor PROGRAM`: what that program would load, and the state that each cache would get.
//!
//! It asks the loader, and never starts the program.

use super::builds;
use elf::{endian::AnyEndian, ElfBytes};
use serde::Serialize;
use std::{
    collections::BTreeSet,
    env,
    ffi::{CString, OsStr},
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};
use ummunotify::Policy;
use ummunotify_launch::{environment::users_value, options, program::Reception};
use ummunotify_report::verdict::escape_controls;
use ummunotify_stacks::{decide, series_of, Stack, State, LIBFABRIC, STACKS, UCX};

#[derive(Serialize)]
struct Cache {
    name: String,
    path: String,
    state: State,
    reason: Option<String>,
    /// Whether it is loaded only if the program or its MPI chooses it.
    on_demand: bool,
}

#[derive(Serialize)]
pub struct Program {
    path: String,
    /// The MPI libraries that it would load, or could.
    mpi: Vec<String>,
    caches: Vec<Cache>,
    /// The libraries that it needs, and that the loader cannot find.
    missing: Vec<String>,
}

fn is_called(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// What the loader would load for `files`, and the names that it cannot find.
fn needs<'a>(files: impl Iterator<Item = &'a PathBuf>) -> (BTreeSet<PathBuf>, Vec<String>) {
    let output = Command::new("ldd").arg("--").args(files).env("LC_ALL", "C").output();
    let text = output
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.trim().split_once(" => "));
    let found = pairs
        .clone()
        .filter_map(|(_, rest)| Path::new(rest.rsplit_once(" (")?.0).canonicalize().ok());
    (
        found.collect(),
        pairs.filter(|(_, rest)| *rest == "not found").map(|(name, _)| name.into()).collect(),
    )
}

/// The shared libraries in `folders` that are `wanted`.
fn libraries_in(
    folders: impl IntoIterator<Item = PathBuf>,
    wanted: impl Fn(&Path) -> bool,
) -> BTreeSet<PathBuf> {
    let all =
        folders.into_iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
    let shared =
        all.map(|entry| entry.path()).filter(|path| path.to_string_lossy().contains(".so"));
    shared.filter(|path| wanted(path)).filter_map(|path| path.canonicalize().ok()).collect()
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}

/// What `object` may open later by itself.
fn plugins_of(object: &Path) -> BTreeSet<PathBuf> {
    let beside =
        |places: &[&str]| Vec::from_iter(places.iter().map(|place| object.with_file_name(place)));
    if is_called(object, "libopen-pal") {
        let places = beside(&["openmpi", "openmpi/lib/openmpi3"]);
        let kinds = ["mca_btl_", "mca_mtl_", "mca_pml_", "mca_osc_"];
        libraries_in(places, |path| kinds.iter().any(|kind| is_called(path, kind)))
    } else if is_called(object, "libfabric") {
        let chosen = Some(folders_in("FI_PROVIDER_PATH")).filter(|chosen| !chosen.is_empty());
        let places = chosen.unwrap_or_else(|| beside(&["libfabric", "prov"]));
        libraries_in(places, |path| path.to_string_lossy().ends_with("-fi.so"))
    } else if is_called(object, "libmpi") && holds(object, "I_MPI_OFI_LIBRARY") {
        let places = [folders_in("LD_LIBRARY_PATH"), beside(&[".", "libfabric"])].concat();
        let first =
            places.iter().find_map(|place| place.join("libfabric.so.1").canonicalize().ok());
        first.into_iter().collect()
    } else {
        BTreeSet::new()
    }
}

fn holds(object: &Path, text: &str) -> bool {
    fs::read(object).is_ok_and(|bytes| memchr::memmem::find(&bytes, text.as_bytes()).is_some())
}

/// Whether it uses a function whose name starts with `prefix`.
fn imports(object: &Path, prefix: &str) -> bool {
    let imports =
        |bytes: &[u8]| {
            let (symbols, names) =
                ElfBytes::<AnyEndian>::minimal_parse(bytes).ok()?.dynamic_symbol_table().ok()??;
            let mut wanted = symbols.iter().filter(|symbol| symbol.is_undefined());
            Some(wanted.any(|it| {
                names.get(it.st_name as usize).is_ok_and(|name| name.starts_with(prefix))
            }))
        };
    fs::read(object).is_ok_and(|bytes| imports(&bytes) == Some(true))
}

/// The stack whose cache is in `object`, its name, and why we could not watch it.
fn cache_in(object: &Path) -> Option<(Option<&'static Stack>, String, Option<String>)> {
    let is_its_library = |stack: &&Stack| stack.library.is_some_and(|name| is_called(object, name));
    if let Some(stack) =
        STACKS.into_iter().find(is_its_library).filter(|_| !is_called(object, "libucs_"))
    {
        let version = builds::version_of(stack, object).unwrap_or("of an unknown version".into());
        let is_libucp = |path: &Path| {
            *stack == UCX && is_called(path, "libucp") && series_of(&version) >= Some((1, 14))
        };
        let is_inlined = libraries_in(object.parent().map(Into::into), is_libucp)
            .iter()
            .any(|it| !imports(it, "ucs_pgtable_lookup"));
        let obstacle = is_inlined.then(|| "its lookups make no call that we can see".into());
        return Some((
            Some(stack),
            format!("{stack} {version}"),
            stack.obstacle(&version).or(obstacle),
        ));
    }
    let helpers =
        STACKS.iter().flat_map(|stack| stack.helpers).chain(&["librdmacm", "libibverbs", "libucs"]);
    if helpers.into_iter().any(|name| is_called(object, name)) || !imports(object, "ibv_reg_mr") {
        return None;
    }
    let name = object.file_name()?.to_string_lossy();
    Some(match STACKS.into_iter().find(|stack| holds(object, stack.signature)) {
        Some(stack) if *stack == LIBFABRIC && name.ends_with("-fi.so") => {
            (Some(stack), format!("{stack} {name}"), Some("it is a library of its own".into()))
        }
        Some(stack) => (
            Some(stack),
            format!("{stack} in {name}"),
            Some("it is not a shared library of its own".into()),
        ),
        None => (None, name.into(), None),
    })
}

/// What is installed for the Python at `interpreter`, as in its virtual environment.
fn python_packages(interpreter: &Path) -> Vec<PathBuf> {
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let versions =
        entries(interpreter.with_file_name("../lib")).filter(|it| is_called(it, "python"));
    versions.flat_map(|version| entries(version.join("site-packages"))).collect()
}

/// Whether it is the folder in which a wheel carries its own copies of libraries.
fn is_a_bundle(package: &Path) -> bool {
    package.extension().is_some_and(|extension| extension == "libs")
}

/// The interpreter, if `path` is a script.
fn interpreter(path: &Path) -> Option<PathBuf> {
    let bytes = fs::read(path).ok()?;
    let line = bytes.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let command = words.find(|word| !word.ends_with(b"/env") && !word.starts_with(b"-"))?;
    which::which(OsStr::from_bytes(command)).ok()
}

/// `no_device` says why the device cannot be used here, if it cannot.
pub fn examine(name: &OsStr, no_device: Option<String>) -> Result<Program, String> {
    let is_a_library = || {
        Some(PathBuf::from(name))
            .filter(|path| path.is_file())
            .and_then(|it| std::path::absolute(it).ok())
    };
    let given = which::which(name).ok().or_else(is_a_library);
    let given = given.ok_or_else(|| format!("cannot find the program {name:?}"))?;
    let path = interpreter(&given).unwrap_or(given.clone());
    let (mut at_start, missing) = needs([&path].into_iter());
    at_start.insert(path.clone());

    // An interpreter, as of a virtual environment, loads the MPI that was installed beside it.
    let mut all = at_start.clone();
    if !all.iter().any(|object| is_called(object, "libmpi")) && is_called(&path, "python") {
        let is_mpi = |path: &Path| is_called(path, "libmpi.so");
        let beside =
            Some(libraries_in([path.with_file_name("../lib")], is_mpi)).filter(|it| !it.is_empty());
        let packages = python_packages(&path);
        let bundled =
            libraries_in(packages.iter().filter(|it| is_a_bundle(it)).cloned(), |library| {
                STACKS.iter().filter_map(|stack| stack.library).any(|name| is_called(library, name))
            });
        if bundled.is_empty() || packages.iter().any(|package| is_called(package, "mpi4py")) {
            all.extend(beside.unwrap_or_else(builds::mpis_of_this_shell));
        }
        all.extend(bundled);
    }
    let mut done = BTreeSet::new();
    while done != all {
        let new = Vec::from_iter(all.difference(&done).cloned());
        done = all.clone();
        all.extend(new.iter().flat_map(|object| plugins_of(object)).chain(needs(new.iter()).0));
    }

    let reception =
        CString::new(given.as_os_str().as_bytes()).ok().and_then(|it| Reception::of(&it).reason());
    let no_way_in = reception.map(String::from).or(no_device);
    let mut caches = Vec::new();
    for object in &all {
        let Some((stack, name, obstacle)) = cache_in(object) else { continue };
        let (state, reason) = foresee(stack, no_way_in.clone(), obstacle);
        // Our monitor cannot reach such a libfabric either.
        let has_its_cost = reception.is_some()
            || stack == Some(&LIBFABRIC)
                && !is_called(object, "libfabric")
                && holds(object, "efa_mr");
        let cost = stack.and_then(|it| it.cost).filter(|_| has_its_cost && state != State::Unknown);
        let reason = reason.map(|reason| {
            cost.map_or(reason.clone(), |cost| format!("{reason}. As it is, {cost}"))
        });
        let (path, on_demand) = (object.to_string_lossy().into(), !at_start.contains(object));
        caches.push(Cache { name, path, state, reason, on_demand });
    }
    if let (true, Some(reason)) = (caches.is_empty(), reception) {
        let (name, path) = ("whatever it has inside".into(), path.to_string_lossy().into());
        let (state, reason) = foresee(Some(STACKS[0]), Some(reason.into()), None);
        caches.push(Cache { name, path, state, reason, on_demand: false });
    }
    let mpi = all
        .iter()
        .filter(|object| is_called(object, "libmpi"))
        .map(|it| it.to_string_lossy().into());
    Ok(Program { path: path.to_string_lossy().into(), mpi: mpi.collect(), caches, missing })
}

/// The preload's own decision, but from this shell's variables alone.
fn foresee(
    stack: Option<&Stack>,
    no_way_in: Option<String>,
    obstacle: Option<String>,
) -> (State, Option<String>) {
    if matches!(Policy::from_environment(), Ok(Policy::Off)) {
        return (State::Unknown, Some("UMMUNOTIFY_CACHE turns us off".into()));
    }
    let Some(stack) = stack else {
        return (if no_way_in.is_some() { State::Unknown } else { State::Checked }, no_way_in);
    };
    let users =
        |name: &str| users_value(name.as_bytes(), |name| env::var(OsStr::from_bytes(name)).ok());
    decide(
        stack.declined_by(users),
        || no_way_in,
        obstacle.as_deref(),
        options::is_on(options::KEEP),
    )
}

impl Program {
    pub(super) fn can_start(&self) -> bool {
        self.missing.is_empty()
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |status: &str, name: &str, text: String| {
            writeln!(f, "{status:5} {name:11} {}", escape_controls(&text))
        };
        row("ok", "program", self.path.clone())?;
        for name in &self.missing {
            row(
                "FAIL",
                "library",
                format!("{name} is not found: load its module, or set LD_LIBRARY_PATH"),
            )?;
        }
        self.mpi.iter().try_for_each(|path| row("ok", "mpi", path.clone()))?;
        for Cache { name, path, state, reason, on_demand } in &self.caches {
            let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let (status, when) = (
                if *state < State::Uncached { "ok" } else { "WARN" },
                if *on_demand { ", if it is chosen" } else { "" },
            );
            row(status, "cache", format!("{name} would be {state}{when} ({path}){reason}"))?;
        }
        if self.caches.is_empty() {
            row("WARN", "cache", "it loads none by itself: if it starts another program or opens a library, name that".into())?;
        }
        Ok(())
    }
}

//! The environment of a launched program: the switches, the preload, and the launcher's options.
//!
//! The launcher makes it, and the preload makes it again for each program that the job starts. That
//! can be after `vfork` or in a signal handler, so nothing here allocates.

use crate::Switch;

/// Names the process that the launcher became.
pub const LAUNCH: &str = "UMMUNOTIFY_LAUNCH";
/// The path of the launcher.
pub const LAUNCHER: &str = "UMMUNOTIFY_LAUNCHER";
/// Holds the [`ummunotify::Policy`].
pub const POLICY: &str = "UMMUNOTIFY_CACHE";
/// Leaves on the caches that we cannot watch.
pub const KEEP: &str = "UMMUNOTIFY_KEEP_CACHES";
/// Turns the verdict's line off.
pub const QUIET: &str = "UMMUNOTIFY_QUIET";
/// Names the file that each process adds its verdict to.
pub const REPORT: &str = "UMMUNOTIFY_REPORT";
/// Says where in that file the launcher has put its own line.
pub const LINE: &str = "UMMUNOTIFY_REPORT_LINE";
/// Turns stack traces on.
pub const TRACE: &str = "UMMUNOTIFY_TRACE";
/// Names the file in which the Slurm plugin wants the record of each process that has a cache.
pub const TALLY: &str = "UMMUNOTIFY_TALLY";
/// What makes a process part of a job.
pub const OPTIONS: [&str; 9] = [LAUNCH, LAUNCHER, POLICY, KEEP, QUIET, REPORT, LINE, TRACE, TALLY];

/// In front of a switch's name, it holds the value that the user had given.
pub const WAS: &str = "UMMUNOTIFY_WAS_";

const PRELOADS: &[u8] = b"LD_PRELOAD";
const ASAN_OPTIONS: &[u8] = b"ASAN_OPTIONS";
/// gcc's AddressSanitizer refuses to start behind any preload.
const ASAN_OPTION: &[u8] = b"verify_asan_link_order=0";

/// What a program is to get.
#[derive(Clone, Copy)]
pub enum Plan<'a> {
    /// Our protection.
    Protect {
        /// The path of the preload, unless it must be kept from this program.
        preload: Option<&'a [u8]>,
        /// Whether the switches stay as the user has them.
        keeps_caches: bool,
    },
    /// What it would have had if no launcher had come before it.
    Undo,
}

/// Receives the entries of the new environment.
pub trait Sink {
    /// Takes one of the old entries, as it is.
    fn keep(&mut self, entry: &[u8]);
    /// Takes a new one, in pieces.
    fn add(&mut self, pieces: &mut dyn Iterator<Item = &[u8]>);
}

impl Sink for Vec<Vec<u8>> {
    fn keep(&mut self, entry: &[u8]) {
        self.push(entry.into());
    }

    fn add(&mut self, pieces: &mut dyn Iterator<Item = &[u8]>) {
        self.push(pieces.flatten().copied().collect());
    }
}

/// The name and the value of an entry.
pub fn split(entry: &[u8]) -> (&[u8], &[u8]) {
    let equals = memchr::memchr(b'=', entry);
    equals.map_or((entry, &[]), |at| (&entry[..at], &entry[at + 1..]))
}

/// The value of the variable `name`.
pub fn find<'a>(mut entries: impl Iterator<Item = &'a [u8]>, name: &[u8]) -> Option<&'a [u8]> {
    entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix(b"="))
}

/// Whether the file at `path` is a copy of the preload, under either of its names.
pub fn is_a_preload(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.starts_with(b"libummunotify-preload.so") || name.starts_with(b"libummunotify-fabric.so")
}

/// Gives `sink` the environment for a program. One that is right already is kept, entry for entry.
pub fn rewrite<'a>(old: impl Iterator<Item = &'a [u8]> + Clone, plan: Plan, sink: &mut dyn Sink) {
    let Plan::Protect { preload, keeps_caches } = plan else { return undo(old, sink) };
    let value_of = |name: &[u8]| find(old.clone(), name);
    for entry in old.clone() {
        let (name, value) = split(entry);
        if name == PRELOADS {
            preloads(Some(entry), preload, sink);
        } else if name == ASAN_OPTIONS && preload.is_some() {
            asan_options(Some(entry), sink);
        } else if let Some(real) = name.strip_prefix(WAS.as_bytes()) {
            // Once the user has set the switch afresh, what it was no longer counts.
            if Switch::named(real).is_some_and(|(_, switch)| switch.is_ours(value_of(real))) {
                sink.keep(entry);
            }
        } else {
            match Switch::named(name).filter(|_| !keeps_caches) {
                Some((_, switch))
                    if !switch.is_ours(Some(value)) && switch.overrides(name, Some(value)) =>
                {
                    sink.add(&mut [WAS.as_bytes(), entry].into_iter());
                    turn_off(name, switch, sink);
                }
                _ => sink.keep(entry),
            }
        }
    }

    for (_, switch) in Switch::all().filter(|_| !keeps_caches) {
        let name = switch.name.as_bytes();
        if switch.overrides(name, None) && value_of(name).is_none() {
            turn_off(name, switch, sink);
        }
    }
    if value_of(PRELOADS).is_none() {
        preloads(None, preload, sink);
    }
    if value_of(ASAN_OPTIONS).is_none() && preload.is_some() {
        asan_options(None, sink);
    }
}

fn undo<'a>(old: impl Iterator<Item = &'a [u8]> + Clone, sink: &mut dyn Sink) {
    let value_of = |name: &[u8]| find(old.clone(), name);
    let is_ours =
        |name| Switch::named(name).is_some_and(|(_, switch)| switch.is_ours(value_of(name)));
    let was_launched = value_of(LAUNCH.as_bytes()).is_some();
    for entry in old.clone() {
        match split(entry).0 {
            _ if !was_launched => sink.keep(entry),
            PRELOADS => preloads(Some(entry), None, sink),
            name if is_ours(name)
                || [LAUNCH, LAUNCHER, LINE, TALLY].iter().any(|it| it.as_bytes() == name) => {}
            name => match name.strip_prefix(WAS.as_bytes()) {
                Some(real) if is_ours(real) => sink.keep(&entry[WAS.len()..]),
                Some(_) => {}
                None => sink.keep(entry),
            },
        }
    }
}

fn turn_off(name: &[u8], switch: &Switch, sink: &mut dyn Sink) {
    if let Some(off) = switch.off {
        sink.add(&mut [name, b"=", off.to_bytes()].into_iter());
    }
}

/// Ours goes first, unless it is there already. Any other copy of it goes.
fn preloads(entry: Option<&[u8]>, preload: Option<&[u8]>, sink: &mut dyn Sink) {
    let list = entry.map_or(&[][..], |entry| split(entry).1);
    let paths = list.split(|byte| b" :".contains(byte)).filter(|path| !path.is_empty());
    if paths.clone().filter(|path| is_a_preload(path)).eq(preload) {
        return entry.into_iter().for_each(|entry| sink.keep(entry));
    }
    let paths = preload.into_iter().chain(paths.filter(|path| !is_a_preload(path)));
    let mut pieces = paths.flat_map(|path| [b":", path]).skip(1).peekable();
    if pieces.peek().is_some() {
        sink.add(&mut [PRELOADS, b"="].into_iter().chain(pieces));
    }
}

fn asan_options(entry: Option<&[u8]>, sink: &mut dyn Sink) {
    match entry {
        Some(entry) if memchr::memmem::find(entry, ASAN_OPTION).is_some() => sink.keep(entry),
        _ => {
            let theirs = entry.into_iter().flat_map(|entry| [b":", split(entry).1]);
            sink.add(&mut [ASAN_OPTIONS, b"=", ASAN_OPTION].into_iter().chain(theirs));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &str = "/lib/libummunotify-preload.so.0";

    fn made(old: &[impl AsRef<str>], preload: Option<&str>, keeps_caches: bool) -> Vec<String> {
        let (plan, mut new) =
            (Plan::Protect { preload: preload.map(str::as_bytes), keeps_caches }, vec![]);
        rewrite(old.iter().map(|entry| entry.as_ref().as_bytes()), plan, &mut new);
        new.into_iter().map(|entry| String::from_utf8(entry).unwrap()).collect()
    }

    fn about(word: &str, old: &[&str]) -> Vec<String> {
        made(old, Some(OURS), false).into_iter().filter(|entry| entry.contains(word)).collect()
    }

    #[test]
    fn a_setting_that_leaves_a_cache_on_is_overridden_and_remembered() {
        assert_eq!(about("MAX_COUNT", &[]), ["FI_MR_CACHE_MAX_COUNT=00"]);
        assert_eq!(
            about("MAX_COUNT", &["FI_MR_CACHE_MAX_COUNT=64"]),
            ["UMMUNOTIFY_WAS_FI_MR_CACHE_MAX_COUNT=64", "FI_MR_CACHE_MAX_COUNT=00"]
        );
        assert_eq!(
            about("MPI_UCX", &["MPI_UCX_RCACHE_ENABLE=y"]),
            ["UMMUNOTIFY_WAS_MPI_UCX_RCACHE_ENABLE=y", "MPI_UCX_RCACHE_ENABLE=nO"]
        );
        assert_eq!(
            about("MONITOR", &["FI_MR_CACHE_MONITOR=disabled"]),
            ["UMMUNOTIFY_WAS_FI_MR_CACHE_MONITOR=disabled"]
        );
        assert_eq!(about("PSM3", &["PSM3_MR_CACHE_MODE=2"])[1], "PSM3_MR_CACHE_MODE=00");
    }

    #[test]
    fn a_setting_that_is_safe_stands() {
        for entry in ["UCX_RCACHE_ENABLE=No", "UCX_IB_REG_METHODS=odp", "PSM3_MR_CACHE_MODE=1"] {
            assert_eq!(about(entry.split('=').next().unwrap(), &[entry]), [entry]);
        }
        assert_eq!(about("PSM3", &[]), [""; 0]);
        let set_afresh = ["UMMUNOTIFY_WAS_UCX_RCACHE_ENABLE=y", "UCX_RCACHE_ENABLE=n"];
        assert_eq!(about("RCACHE_ENABLE", &set_afresh), set_afresh[1..]);
    }

    #[test]
    fn an_environment_that_is_right_stays_as_it_is() {
        let old =
            ["A=1", "FI_MR_CACHE_MONITOR=memhooks", "UCX_RCACHE_ENABLE=y", "ASAN_OPTIONS=a=1"];
        let once = made(&old, Some(OURS), false);
        assert_eq!(made(&once, Some(OURS), false), once);
        assert!(once.contains(&"ASAN_OPTIONS=verify_asan_link_order=0:a=1".into()));
    }

    #[test]
    fn undoing_gives_the_users_own_settings_back() {
        let old = ["FI_MR_CACHE_MONITOR=memhooks", "UCX_RCACHE_ENABLE=y", "LD_PRELOAD=tool.so"];
        let (mut launched, mut new) = (made(&old, Some(OURS), false), Vec::<Vec<u8>>::new());
        launched.retain(|entry| !entry.starts_with("ASAN"));
        launched.push(format!("{LAUNCH}=1.2"));
        rewrite(launched.iter().map(String::as_bytes), Plan::Undo, &mut new);
        assert_eq!(new, old.map(str::as_bytes));
    }

    #[test]
    fn the_preload_joins_others_and_can_be_taken_out() {
        let with_a_tool = format!("LD_PRELOAD=tool.so {OURS}");
        assert_eq!(about("PRELOAD", &[&with_a_tool]), [&*with_a_tool]);
        assert_eq!(
            about("PRELOAD", &["LD_PRELOAD=a.so:libummunotify-fabric.so b.so"]),
            [format!("LD_PRELOAD={OURS}:a.so:b.so")]
        );
        assert_eq!(made(&[with_a_tool], None, true), ["LD_PRELOAD=tool.so"]);
        assert_eq!(made(&[format!("LD_PRELOAD={OURS}")], None, true), [""; 0]);
    }
}

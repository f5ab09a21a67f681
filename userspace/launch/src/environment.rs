//! The environment of a launched program: the switches, the preload, and the launcher's options.
//!
//! The launcher makes it, and the preload makes it again for each program that the job starts. That
//! can be after `vfork` or in a signal handler, so nothing here allocates.

use crate::options::{self, LAUNCH, POLICY, REQUIRED_BY_THE_SITE};
use ummunotify_stacks::{Switch, WAS};

/// The loader's list of preloads.
pub const PRELOADS: &[u8] = b"LD_PRELOAD";
const ASAN_OPTIONS: &[u8] = b"ASAN_OPTIONS";
/// gcc's AddressSanitizer refuses to start behind any preload. Users would write a 0.
const ASAN_OPTION: &[u8] = b"verify_asan_link_order=no";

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
    /// The same, but it keeps the options that the user has chosen, for a job that it submits.
    Submit,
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

/// The paths in a value of `LD_PRELOAD`.
pub fn paths(list: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    list.split(|byte| b" :".contains(byte)).filter(|path| !path.is_empty())
}

/// The value that the user has given the variable `name`, which the launcher may have overridden since.
pub fn users_value<T: AsRef<[u8]>>(
    name: &[u8],
    value_of: impl Fn(&[u8]) -> Option<T>,
) -> Option<T> {
    let (value, was) = (value_of(name), || value_of(&[WAS.as_bytes(), name].concat()));
    let bytes = value.as_ref().map(T::as_ref);
    match Switch::named(name) {
        Some((_, switch)) if switch.is_ours(bytes, || was().is_some()) => {
            was().filter(|it| !it.as_ref().is_empty())
        }
        _ => value,
    }
}

/// Whether the launcher has set the switch `name`.
fn is_ours<'a>(old: impl Iterator<Item = &'a [u8]> + Clone, name: &[u8]) -> bool {
    let has_was =
        || find(old.clone().filter_map(|it| it.strip_prefix(WAS.as_bytes())), name).is_some();
    Switch::named(name).is_some_and(|(_, switch)| switch.is_ours(find(old.clone(), name), has_was))
}

/// Whether [`rewrite`] would change nothing.
pub fn is_intact<'a>(old: impl Iterator<Item = &'a [u8]> + Clone, plan: Plan) -> bool {
    /// How many entries it has kept, until one has been added.
    struct Kept(Option<usize>);
    impl Sink for Kept {
        fn keep(&mut self, _: &[u8]) {
            self.0 = self.0.map(|count| count + 1);
        }
        fn add(&mut self, _: &mut dyn Iterator<Item = &[u8]>) {
            self.0 = None;
        }
    }
    let mut kept = Kept(Some(0));
    rewrite(old.clone(), plan, &mut kept);
    kept.0 == Some(old.count())
}

/// Gives `sink` the environment for a program. One that is right already is kept, entry for entry.
pub fn rewrite<'a>(old: impl Iterator<Item = &'a [u8]> + Clone, plan: Plan, sink: &mut dyn Sink) {
    let Plan::Protect { preload, keeps_caches } = plan else { return undo(old, plan, sink) };
    let value_of = |name: &[u8]| find(old.clone(), name);
    for entry in old.clone() {
        let (name, value) = split(entry);
        if name == PRELOADS {
            preloads(Some(entry), preload, sink);
        } else if name == ASAN_OPTIONS && preload.is_some() {
            asan_options(Some(entry), sink);
        } else if let Some(real) = name.strip_prefix(WAS.as_bytes()) {
            // Once the user has set the switch afresh, what it was no longer counts.
            if is_ours(old.clone(), real) {
                sink.keep(entry);
            }
        } else {
            match Switch::named(name).filter(|_| !keeps_caches) {
                Some((_, switch)) if switch.overrides(name, Some(value)) => {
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

fn undo<'a>(old: impl Iterator<Item = &'a [u8]> + Clone, plan: Plan, sink: &mut dyn Sink) {
    if find(old.clone(), LAUNCH.as_bytes()).is_none() {
        return old.for_each(|entry| sink.keep(entry));
    }
    let is_among = |name: &[u8], names: &[&str]| names.iter().any(|it| it.as_bytes() == name);
    let [_, _, users_options @ .., _] = options::ALL;
    let staying = if matches!(plan, Plan::Submit) { &users_options[..] } else { &[POLICY] };
    for entry in old.clone() {
        let (name, value) = split(entry);
        if name == PRELOADS {
            preloads(Some(entry), None, sink);
        } else if let Some(theirs) =
            value.strip_prefix(ASAN_OPTION).filter(|_| name == ASAN_OPTIONS)
        {
            theirs.strip_prefix(b":").inspect(|it| sink.add(&mut [name, b"=", it].into_iter()));
        } else if let Some(real) = name.strip_prefix(WAS.as_bytes()) {
            if is_ours(old.clone(), real) && !value.is_empty() {
                sink.keep(&entry[WAS.len()..]);
            }
        } else if is_among(name, &options::ALL) {
            if is_among(name, staying) && value != REQUIRED_BY_THE_SITE.as_bytes() {
                sink.keep(entry);
            }
        } else if !is_ours(old.clone(), name) {
            sink.keep(entry);
        }
    }
}

fn turn_off(name: &[u8], switch: &Switch, sink: &mut dyn Sink) {
    sink.add(&mut [name, b"=", switch.off.to_bytes()].into_iter());
}

/// Ours goes first, unless it is there already. Any other copy of it goes.
fn preloads(entry: Option<&[u8]>, preload: Option<&[u8]>, sink: &mut dyn Sink) {
    let paths = paths(entry.map_or(&[][..], |entry| split(entry).1));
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
        Some(entry)
            if entry.split(|byte| b"=:, ".contains(byte)).any(|it| it == split(ASAN_OPTION).0) =>
        {
            sink.keep(entry)
        }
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
        assert_eq!(about("MAX_SIZE", &[]), ["FI_MR_CACHE_MAX_SIZE=01"]);
        assert_eq!(
            about("MAX_SIZE", &["FI_MR_CACHE_MAX_SIZE=64"]),
            ["UMMUNOTIFY_WAS_FI_MR_CACHE_MAX_SIZE=64", "FI_MR_CACHE_MAX_SIZE=01"]
        );
        assert_eq!(
            about("MPI_UCX", &["MPI_UCX_RCACHE_ENABLE=y"]),
            ["UMMUNOTIFY_WAS_MPI_UCX_RCACHE_ENABLE=y", "MPI_UCX_RCACHE_ENABLE=nO"]
        );
        assert_eq!(about("PSM3", &["PSM3_MR_CACHE_MODE=2"])[1], "PSM3_MR_CACHE_MODE=00");
    }

    #[test]
    fn a_setting_that_is_safe_stands() {
        for entry in [
            "UCX_RCACHE_ENABLE=No",
            "UCX_IB_REG_METHODS=odp",
            "FI_MR_CACHE_MONITOR=disabled",
            "PSM3_MR_CACHE_MODE=1",
        ] {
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
        assert!(once.contains(&"ASAN_OPTIONS=verify_asan_link_order=no:a=1".into()));
    }

    fn undone(mut launched: Vec<String>, plan: Plan) -> Vec<String> {
        let mut new = Vec::<Vec<u8>>::new();
        launched.push(format!("{LAUNCH}=1.2"));
        rewrite(launched.iter().map(String::as_bytes), plan, &mut new);
        new.into_iter().map(|entry| String::from_utf8(entry).unwrap()).collect()
    }

    #[test]
    fn undoing_gives_the_users_own_settings_back() {
        let old = ["FI_MR_CACHE_MONITOR=disabled", "UCX_RCACHE_ENABLE=y", "LD_PRELOAD=tool.so"];
        for asan in [None, Some("ASAN_OPTIONS=a=1"), Some("ASAN_OPTIONS=verify_asan_link_order=0")]
        {
            let old = Vec::from_iter(old.into_iter().chain(asan));
            assert_eq!(undone(made(&old, Some(OURS), false), Plan::Undo), old);
        }
        let on_slingshot = ["FI_MR_CACHE_MONITOR=disabled", "UMMUNOTIFY_WAS_FI_MR_CACHE_MONITOR="];
        assert_eq!(undone(made(&on_slingshot, Some(OURS), false), Plan::Undo), [""; 0]);
    }

    #[test]
    fn a_submitted_job_inherits_the_users_choices_and_not_the_sites() {
        let submitted = |entries: &[&str]| undone(made(entries, Some(OURS), false), Plan::Submit);
        let users = ["UMMUNOTIFY_CACHE=required", "UMMUNOTIFY_TRACE=1"];
        assert_eq!(submitted(&users), users);
        assert_eq!(submitted(&["UMMUNOTIFY_CACHE=requireD", "UMMUNOTIFY_LAUNCHER=/x"]), [""; 0]);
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

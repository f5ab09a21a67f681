//! The description of a library that caches registrations.

use crate::Switch;
use std::{ffi::CStr, fmt, ops::RangeInclusive};

/// A major and a minor version.
pub type Series = (u32, u32);

/// A library that caches registrations. With this alone, its cache is off and ours is under it.
pub struct Stack {
    /// What its users call it.
    pub name: &'static str,
    /// How the name of the shared library that reads the switches starts, if it has one of its own.
    pub library: Option<&'static str>,
    /// Text that only its code holds, by which it is recognised inside any other file.
    pub signature: &'static str,
    /// How the names of the other libraries that pin for its cache start.
    pub helpers: &'static [&'static str],
    /// The functions with which other code makes a cache that no switch turns off.
    pub entry_points: &'static [&'static CStr],
    /// The releases whose cache the preload can watch, or `None` if it needs no release's layouts.
    pub releases: Option<&'static [RangeInclusive<Series>]>,
    /// The variables that the launcher sets.
    pub switches: &'static [Switch],
    /// The variables with which users ask for no cache, each with the test of its value.
    pub(crate) refusals: &'static [(&'static str, IsOff)],
    /// The variables that limit its cache's bytes and entries. They hold for ours in its place.
    pub limits: [Option<&'static str>; 2],
    /// What it costs that its switches are set, besides a registration for each transfer.
    pub cost: Option<&'static str>,
}

type IsOff = fn(&str) -> bool;

impl Stack {
    /// Says why the preload cannot watch `version`, such as "1.18.1", if it cannot.
    pub fn obstacle(&self, version: &str) -> Option<String> {
        let (releases, series) = (self.releases?, series_of(version));
        let is_known = releases.iter().any(|known| series.is_some_and(|it| known.contains(&it)));
        let known = releases.iter().map(|known| match (*known.start(), *known.end()) {
            (first, last) if first == last => format!("{}.{}", first.0, first.1),
            (first, (last, u32::MAX)) => format!("{}.{} to {last}.x", first.0, first.1),
            (first, last) => format!("{}.{} to {}.{}", first.0, first.1, last.0, last.1),
        });
        (!is_known).then(|| {
            format!("this ummunotify watches only {self} {}", Vec::from_iter(known).join(", "))
        })
    }

    /// The variable that asks for no cache, if one does. `value_of` gives the user's value of each.
    pub fn declined_by(&self, value_of: impl Fn(&str) -> Option<String>) -> Option<&'static str> {
        let refuses =
            |(name, is_off): &&(&str, IsOff)| value_of(name).is_some_and(|it| is_off(it.trim()));
        self.refusals.iter().find(refuses).map(|(name, _)| *name)
    }
}

impl PartialEq for Stack {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

/// The first two numbers of a version.
pub fn series_of(version: &str) -> Option<Series> {
    let mut numbers =
        version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

/// What `fi_version` returns, as text.
pub fn libfabric_version(packed: u32) -> String {
    format!("{}.{}", packed >> 16, packed & 0xffff)
}

#[cfg(test)]
mod tests {
    use crate::*;

    #[test]
    fn only_known_releases_pass() {
        for version in ["4.0.7", "4.1.7rc1", "6.0.0a1"] {
            assert_eq!(OPEN_MPI.obstacle(version), None);
        }
        for version in ["6.1.0", "3.1.0", "", "git"] {
            let refusal = OPEN_MPI.obstacle(version).unwrap();
            assert_eq!(refusal, "this ummunotify watches only Open MPI 4.0 to 4.1, 5.0, 6.0");
        }
        assert_eq!(series_of("7.3.4+deb13-amd64"), Some((7, 3)));
        assert_eq!(UCX.obstacle("2.12"), None);
        assert!(LIBFABRIC.obstacle("1.19").unwrap().ends_with("1.20 to 2.x"));
    }
}

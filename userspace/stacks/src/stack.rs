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
    pub mark: &'static str,
    /// How the names of the other libraries that pin for its cache start.
    pub helpers: &'static [&'static str],
    /// The functions with which other code makes a cache that no switch turns off.
    pub doors: &'static [&'static CStr],
    /// The releases whose cache the preload can watch.
    pub releases: &'static [RangeInclusive<Series>],
    /// The variables that the launcher sets. The first is the one with which users ask for no cache.
    pub switches: &'static [Switch],
}

impl Stack {
    /// Says why the preload cannot watch `version`, such as "1.18.1", if it cannot.
    pub fn check(&self, version: &str) -> Result<Series, String> {
        let is_known = |series: &Series| self.releases.iter().any(|known| known.contains(series));
        series_of(version).filter(is_known).ok_or_else(|| {
            let known = self.releases.iter().map(|known| match (*known.start(), *known.end()) {
                (first, last) if first == last => format!("{}.{}", first.0, first.1),
                (first, (last, u32::MAX)) => format!("{}.{} to {last}.x", first.0, first.1),
                (first, last) => format!("{}.{} to {}.{}", first.0, first.1, last.0, last.1),
            });
            format!("this ummunotify watches only {self} {}", Vec::from_iter(known).join(", "))
        })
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
        assert_eq!(UCX.check("1.23.0"), Ok((1, 23)));
        for (version, series) in [("4.0.7", (4, 0)), ("4.1.7rc1", (4, 1)), ("6.0.0a1", (6, 0))] {
            assert_eq!(OPEN_MPI.check(version), Ok(series));
        }
        for version in ["1.24.0", "1.9.0", "2.12", "", "git"] {
            let refusal = UCX.check(version).unwrap_err();
            assert_eq!(refusal, "this ummunotify watches only UCX 1.12 to 1.23");
        }
        assert_eq!(series_of("7.3.4+deb13-amd64"), Some((7, 3)));
        assert!(OPEN_MPI.check("6.1.0").unwrap_err().ends_with("4.0 to 4.1, 5.0, 6.0"));
        assert!(LIBFABRIC.check("1.19").unwrap_err().ends_with("1.20 to 2.x"));
    }
}

//! The releases of each library whose insides we know.

use std::{fmt, ops::RangeInclusive};

/// A major and a minor version.
pub type Series = (u32, u32);

/// A library that has a registration cache.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Stack {
    Ucx,
    OpenMpi,
    Libfabric,
}

impl Stack {
    fn known(self) -> &'static [RangeInclusive<Series>] {
        match self {
            // We use the layouts of `ucs/memory/rcache.h`, which any release may change.
            Self::Ucx => &[(1, 12)..=(1, 22)],
            // And those of `opal/mca/rcache/rcache.h`.
            Self::OpenMpi => &[(4, 1)..=(4, 1), (5, 0)..=(5, 0)],
            // Importing a monitor is part of the stable interface.
            Self::Libfabric => &[(1, 13)..=(2, u32::MAX)],
        }
    }

    /// Says why we stand aside for `version`, such as "1.18.1", if we do.
    pub fn check(self, version: &str) -> Result<Series, String> {
        let series = series_of(version);
        series.filter(|series| self.known().iter().any(|known| known.contains(series))).ok_or_else(
            || {
                let known = self.known().iter().map(|known| match (*known.start(), *known.end()) {
                    (first, last) if first == last => format!("{}.{}", first.0, first.1),
                    (first, (last, u32::MAX)) => format!("{}.{} to {last}.x", first.0, first.1),
                    (first, last) => format!("{}.{} to {}.{}", first.0, first.1, last.0, last.1),
                });
                format!("this ummunotify knows only {self} {}", Vec::from_iter(known).join(" and "))
            },
        )
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ucx => "UCX",
            Self::OpenMpi => "Open MPI",
            Self::Libfabric => "libfabric",
        })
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
    use super::*;

    #[test]
    fn only_known_releases_pass() {
        assert_eq!(Stack::Ucx.check("1.22.0"), Ok((1, 22)));
        assert_eq!(Stack::OpenMpi.check("4.1.7rc1"), Ok((4, 1)));
        for version in ["1.23.0", "1.9.0", "2.12", "", "git"] {
            assert_eq!(
                Stack::Ucx.check(version).unwrap_err(),
                "this ummunotify knows only UCX 1.12 to 1.22"
            );
        }
        assert_eq!(series_of("7.3.4+deb13-amd64"), Some((7, 3)));
        assert!(Stack::OpenMpi.check("6.0.0").unwrap_err().ends_with("4.1 and 5.0"));
        assert!(Stack::Libfabric.check("1.12").unwrap_err().ends_with("1.13 to 2.x"));
    }
}

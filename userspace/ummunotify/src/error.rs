//! Everything that can go wrong, each with its cause and, where there is one, its cure.

use std::{fmt, io, ops::Range};

/// The result of this crate's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// `/dev/ummunotify` does not exist, or no driver serves it.
    NotLoaded,
    /// This process may not open `/dev/ummunotify`.
    PermissionDenied,
    /// Nobody can open `/dev/ummunotify` here, since it is on a mount that allows no devices.
    MountedNodev,
    /// The device is served by the 2009 driver, or by a module that is older than this library.
    OldDriver,
    /// A range is already registered under this cookie.
    CookieInUse(u64),
    /// No range is registered under this cookie.
    UnknownCookie(u64),
    /// The range is empty, backwards, or beyond the address space.
    BadRange(Range<usize>),
    /// Part of the range is not mapped.
    Unmapped(Range<usize>),
    /// The range starts in a reservation, a device's memory or a hole, where the kernel sees no
    /// change of pages.
    NotOrdinary(Range<usize>),
    /// The module's `max_regions` or `max_user_regions` allows no more ranges.
    LimitReached,
    /// The module's `max_files` or `max_user_regions` allows no more monitors.
    TooManyMonitors,
    /// The range is longer than the backend's [`max_len`](crate::Backend::max_len).
    TooLong {
        /// The length of its pages, in bytes.
        len: usize,
        /// The limit.
        max_len: usize,
    },
    /// Other code has closed our descriptor of the device.
    DescriptorLost,
    /// [Checking mode](crate::Builder::check_hits) found that this entry's pages had changed.
    Stale(Range<usize>),
    /// The object belongs to the parent of this forked process.
    Forked,
    /// A callback tried to start a drain inside the drain that called it.
    Reentered,
    /// The named setting turns caching off.
    Disabled(&'static str),
    /// A setting has a value that makes no sense.
    BadSetting {
        /// The environment variable or builder method.
        name: &'static str,
        /// What it was given.
        value: String,
        /// What it takes.
        expected: &'static str,
    },
    /// The backend could not register the range.
    Backend(io::Error),
    /// A system call failed for another reason.
    Os {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn os(action: &'static str, source: impl Into<io::Error>) -> Self {
        Self::Os { action, source: source.into() }
    }

    /// A copy, for a reason that is given more than once. `io::Error` prevents deriving one.
    pub(crate) fn duplicate(&self) -> Self {
        let copy = |source: &io::Error| match source.raw_os_error() {
            Some(errno) => io::Error::from_raw_os_error(errno),
            None => io::Error::new(source.kind(), source.to_string()),
        };
        match self {
            Self::NotLoaded => Self::NotLoaded,
            Self::PermissionDenied => Self::PermissionDenied,
            Self::MountedNodev => Self::MountedNodev,
            Self::OldDriver => Self::OldDriver,
            Self::CookieInUse(cookie) => Self::CookieInUse(*cookie),
            Self::UnknownCookie(cookie) => Self::UnknownCookie(*cookie),
            Self::BadRange(range) => Self::BadRange(range.clone()),
            Self::Unmapped(range) => Self::Unmapped(range.clone()),
            Self::NotOrdinary(range) => Self::NotOrdinary(range.clone()),
            Self::LimitReached => Self::LimitReached,
            Self::TooManyMonitors => Self::TooManyMonitors,
            &Self::TooLong { len, max_len } => Self::TooLong { len, max_len },
            Self::DescriptorLost => Self::DescriptorLost,
            Self::Stale(range) => Self::Stale(range.clone()),
            Self::Forked => Self::Forked,
            Self::Reentered => Self::Reentered,
            Self::Disabled(setting) => Self::Disabled(setting),
            Self::BadSetting { name, value, expected } => {
                Self::BadSetting { name, value: value.clone(), expected }
            }
            Self::Backend(source) => Self::Backend(copy(source)),
            Self::Os { action, source } => Self::Os { action, source: copy(source) },
        }
    }

    /// The nearest `errno` value, as the C library reports it.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NotLoaded => libc::ENODEV,
            Self::PermissionDenied | Self::MountedNodev => libc::EACCES,
            Self::OldDriver | Self::Disabled(_) => libc::EOPNOTSUPP,
            Self::CookieInUse(_) => libc::EEXIST,
            Self::UnknownCookie(_) => libc::ENOENT,
            Self::BadRange(_) | Self::BadSetting { .. } => libc::EINVAL,
            Self::Unmapped(_) => libc::EFAULT,
            Self::NotOrdinary(_) => libc::ENXIO,
            Self::LimitReached | Self::TooManyMonitors => libc::ENOSPC,
            Self::TooLong { .. } => libc::E2BIG,
            Self::Stale(_) => libc::ESTALE,
            Self::Forked | Self::DescriptorLost => libc::EBADF,
            Self::Reentered => libc::EDEADLK,
            Self::Backend(source) | Self::Os { source, .. } => {
                source.raw_os_error().unwrap_or(match source.kind() {
                    io::ErrorKind::OutOfMemory => libc::ENOMEM,
                    io::ErrorKind::Unsupported => libc::EOPNOTSUPP,
                    _ => libc::EIO,
                })
            }
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotLoaded => f.write_str(
                "the ummunotify module is not loaded: run `modprobe ummunotify` as root, \
                 and pass /dev/ummunotify into any container",
            ),
            Self::PermissionDenied => f.write_str(
                "permission denied on /dev/ummunotify: join the group that owns it, \
                 or have the job's or container's device list allow it",
            ),
            Self::MountedNodev => f.write_str(
                "/dev/ummunotify is on a nodev mount: with Apptainer, pass \
                 `--bind /dev/ummunotify` only together with --contain",
            ),
            Self::OldDriver => f.write_str(
                "/dev/ummunotify is served by an older driver than this library needs: install \
                 this release's module, and reload it with `rmmod ummunotify; modprobe ummunotify`",
            ),
            Self::CookieInUse(cookie) => write!(f, "cookie {cookie} is already in use"),
            Self::UnknownCookie(cookie) => write!(f, "cookie {cookie} is not registered"),
            Self::BadRange(range) => {
                let fault = match range.start.cmp(&range.end) {
                    std::cmp::Ordering::Equal => "is empty",
                    std::cmp::Ordering::Greater => "ends before it starts",
                    std::cmp::Ordering::Less => "lies beyond the address space",
                };
                write!(f, "the range {:#x}..{:#x} {fault}", range.start, range.end)
            }
            Self::Unmapped(range) => {
                write!(f, "part of the range {:#x}..{:#x} is not mapped", range.start, range.end)
            }
            Self::LimitReached => f.write_str(
                "the limit on watched ranges is reached: watch fewer, \
                 or raise the module's max_regions or max_user_regions parameter",
            ),
            Self::TooManyMonitors => f.write_str(
                "the limit on open files of /dev/ummunotify is reached: share a monitor or a \
                 cache, or raise the module's max_files or max_user_regions parameter",
            ),
            Self::NotOrdinary(range) => write!(
                f,
                "the range {:#x}..{:#x} is not ordinary memory, so its changes cannot be seen",
                range.start, range.end
            ),
            Self::TooLong { len, max_len } => write!(
                f,
                "the range takes {len} bytes, and the backend registers at most {max_len}: split it"
            ),
            Self::DescriptorLost => f.write_str(
                "other code has closed our descriptor of /dev/ummunotify, as close_range does: \
                 leave it open, or make a new cache or monitor afterwards",
            ),
            Self::Stale(range) => write!(
                f,
                "the pages of {:#x}..{:#x} changed with no event: run `ummunotify selftest`",
                range.start, range.end
            ),
            Self::Forked => f.write_str("used after fork: the child must open one of its own"),
            Self::Reentered => f.write_str("a callback cannot drain events inside its own drain"),
            Self::Disabled(setting) => write!(f, "caching is turned off by {setting}"),
            Self::BadSetting { name, value, expected } => {
                write!(f, "{name} is {value:?}, but must be {expected}")
            }
            Self::Backend(source) => write!(f, "registration failed: {source}{}", advice(source)),
            Self::Os { action, source } => write!(f, "cannot {action}: {source}"),
        }
    }
}

/// What a backend's bare errno means, given that the range is mapped and nothing idle is in the way.
fn advice(source: &io::Error) -> &'static str {
    match source.raw_os_error() {
        Some(libc::ENOMEM) => "; drop some handles, or raise the memlock limit (ulimit -l)",
        Some(libc::EFAULT) => {
            "; the memory is mapped, but is read-only or otherwise cannot be pinned as this backend \
             must for this access: make it writable, or copy the bytes"
        }
        _ => "",
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Backend(source) | Self::Os { source, .. } => Some(source),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Backend(source) => source.kind(),
            other => Self::from_raw_os_error(other.errno()).kind(),
        };
        Self::new(kind, error)
    }
}

//! The environment variables.

use crate::{memory, Error, Result};
use std::io::Write;

/// Whether to cache, like MPI's `leave_pinned`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Cache if the device is there. Otherwise register for each get, and say why in
    /// [`Cache::mode`](crate::Cache::mode).
    #[default]
    Auto,
    /// Cache, or fail to build.
    Required,
    /// Register for each get.
    Off,
}

impl Policy {
    /// What `UMMUNOTIFY_CACHE` asks for, for adapters with a cache of their own.
    pub fn from_environment() -> Result<Self> {
        Ok(policy_variable()?.map_or(Self::Auto, |(policy, _)| policy))
    }

    /// Reads a value of that variable, without allocating.
    #[doc(hidden)]
    pub fn parse(value: &[u8]) -> Option<Self> {
        parse_word(value, policy)
    }
}

/// A value, and the variable or builder method that it came from.
pub(super) type Sourced<T> = Option<(T, &'static str)>;

#[derive(Default)]
pub(super) struct Settings {
    pub(super) policy: Sourced<Policy>,
    pub(super) max_entries: Sourced<usize>,
    pub(super) max_bytes: Sourced<usize>,
    pub(super) print_stats: Sourced<bool>,
    pub(super) check_hits: Sourced<bool>,
    pub(super) remote_keys: Sourced<bool>,
    pub(super) gpu_memory: Sourced<bool>,
}

const SWITCH: &str = "1 or 0";
const STATS: &str = "UMMUNOTIFY_STATS";

impl Settings {
    /// Fills in from the environment what is not set. A bad value is an error even if unused.
    pub(super) fn or_environment(self) -> Result<Self> {
        const SIZE: &str = "a size such as 1G, 512 MiB or 65536, or `unlimited`";
        const COUNT: &str = "a count such as 4096 or 64k, or `unlimited`";
        Ok(Self {
            policy: self.policy.or(policy_variable()?),
            max_entries: self.max_entries.or(variable("UMMUNOTIFY_MAX_ENTRIES", COUNT, count)?),
            max_bytes: self.max_bytes.or(variable("UMMUNOTIFY_MAX_BYTES", SIZE, size)?),
            print_stats: self.print_stats.or_else(stats_variable),
            check_hits: self.check_hits.or(variable("UMMUNOTIFY_CHECK", SWITCH, switch)?),
            remote_keys: self.remote_keys.or(variable("UMMUNOTIFY_REMOTE_KEYS", SWITCH, switch)?),
            gpu_memory: self.gpu_memory.or(variable("UMMUNOTIFY_GPU_MEMORY", SWITCH, switch)?),
        })
    }
}

/// Fails if one of the cache's environment variables has a value that makes no sense.
pub fn check_environment() -> Result<()> {
    variable(STATS, SWITCH, switch)?;
    match Settings::default().or_environment()?.max_bytes {
        Some((bytes, source)) if (1..memory::page_size()).contains(&bytes) => {
            Err(under_one_page(source, bytes))
        }
        _ => Ok(()),
    }
}

pub(super) fn under_one_page(name: &'static str, bytes: usize) -> Error {
    let expected = "at least one page: it counts bytes, so add a unit, as in 512M";
    Error::BadSetting { name, value: bytes.to_string(), expected }
}

/// Prints a line with one write, so that the lines of a job's ranks do not mix.
pub(crate) fn say(line: &str) {
    let _ = std::io::stderr().write_all(format!("ummunotify: {line}\n").as_bytes());
}

fn policy_variable() -> Result<Sourced<Policy>> {
    variable("UMMUNOTIFY_CACHE", "auto, required or off", policy)
}

/// Whether the variable `name` is on, read as our own switches are.
#[doc(hidden)]
pub fn switch_from_environment(name: &'static str) -> Result<bool> {
    Ok(variable(name, SWITCH, switch)?.is_some_and(|(on, _)| on))
}

/// Whether a switch with this value is on. It does not allocate.
#[doc(hidden)]
pub fn is_on(value: &[u8]) -> bool {
    parse_word(value, switch) == Some(true)
}

/// Reads a size or a count as our own variables are read.
#[doc(hidden)]
pub fn parse_size(value: &str) -> Option<usize> {
    size(&bare(value).to_lowercase())
}

fn parse_word<T>(value: &[u8], parse: fn(&str) -> Option<T>) -> Option<T> {
    let (word, mut room) = (bare(std::str::from_utf8(value).ok()?), [0; 16]);
    let room = room.get_mut(..word.len())?;
    room.copy_from_slice(word.as_bytes());
    room.make_ascii_lowercase();
    parse(std::str::from_utf8(room).ok()?)
}

/// A value without the spaces and quotes that people leave around it.
fn bare(value: &str) -> &str {
    value.trim().trim_matches(['"', '\''])
}

/// Asking for counts in the wrong words must not stop a job.
fn stats_variable() -> Sourced<bool> {
    variable(STATS, SWITCH, switch).unwrap_or_else(|error| {
        say(&format!("{error}; it is taken as 1"));
        Some((true, STATS))
    })
}

fn variable<T>(
    name: &'static str,
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
) -> Result<Sourced<T>> {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    match bare(&value).to_lowercase().as_str() {
        "" => Ok(None),
        text => match parse(text) {
            Some(parsed) => Ok(Some((parsed, name))),
            None => Err(Error::BadSetting { name, value, expected }),
        },
    }
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "y" | "yes" | "true" | "enable" | "enabled" => Some(true),
        "0" | "off" | "n" | "no" | "false" | "disable" | "disabled" | "none" | "never" => {
            Some(false)
        }
        _ => None,
    }
}

fn policy(text: &str) -> Option<Policy> {
    match text {
        "auto" | "default" | "-1" => Some(Policy::Auto),
        "required" | "require" => Some(Policy::Required),
        _ => switch(text).map(|on| if on { Policy::Auto } else { Policy::Off }),
    }
}

fn count(text: &str) -> Option<usize> {
    let has_byte_unit = text.ends_with('b') || text.contains("byte");
    size(text).filter(|_| !has_byte_unit)
}

/// Every unit is a power of 1024, as in Slurm and UCX. A limit that is "off" caches nothing.
fn size(text: &str) -> Option<usize> {
    if matches!(text, "unlimited" | "inf" | "infinity" | "max") {
        return Some(usize::MAX);
    } else if text != "none" && switch(text) == Some(false) {
        return Some(0);
    }
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix =
        ["bytes", "byte", "ib", "b", "i"].iter().find_map(|suffix| unit.strip_suffix(suffix));
    let power =
        ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix.unwrap_or(unit))?;
    let scale = 1u128 << (10 * power);

    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    // A separator must group thousands: "1,5G" is not fifteen.
    let mut groups = whole.split([',', '_']).skip(1);
    let digits = whole.replace([',', '_'], "") + fraction;
    if groups.any(|group| group.len() != 3) || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let divisor = 10u128.checked_pow(fraction.len() as u32).filter(|&d| d == 1 || power > 0)?;
    usize::try_from(digits.parse::<u128>().ok()?.checked_mul(scale)? / divisor).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let good = [
            ("0", 0),
            ("off", 0),
            ("4096", 4096),
            ("1,000,000", 1_000_000),
            ("100 bytes", 100),
            ("64k", 64 << 10),
            ("512 mib", 512 << 20),
            ("512mi", 512 << 20),
            ("1g", 1 << 30),
            ("1.5 gb", 3 << 29),
            ("unlimited", usize::MAX),
        ];
        for (text, bytes) in good {
            assert_eq!(size(text), Some(bytes), "{text}");
        }
        for text in ["g", "-1", "1,5g", "1.5", "1.2.3g", "1 x", "1e9", "none", "99999999999t", "１"]
        {
            assert_eq!(size(text), None, "{text}");
        }
        assert_eq!((count("4k"), count("4kb")), (Some(4096), None));
    }
}

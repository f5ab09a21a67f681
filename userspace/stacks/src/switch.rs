//! An environment variable that turns a stack's cache off.

use crate::{Stack, STACKS};
use std::ffi::CStr;

/// In front of a switch's name, it holds the value that the user had given.
pub const WAS: &str = "UMMUNOTIFY_WAS_";

/// A variable that the launcher sets.
pub struct Switch {
    /// The variable.
    pub name: &'static str,
    /// Our value. It is spelled as nobody would, as "nO" or "00", so that it can be told from a user's own.
    pub off: &'static CStr,
    /// The launcher sets it only on a node that has this device. Its value has only one spelling, so it
    /// is ours only if [`WAS`] is set too, which is empty if the user had given none.
    pub device: Option<&'static str>,
    /// Whether the library's default must be overridden too, and not only a user's value.
    pub is_always_set: bool,
    /// Whether the library also reads it with a client's name in front, as in `MPI_UCX_`.
    pub(crate) takes_a_prefix: bool,
    /// Whether the library takes a value to mean what ours does.
    pub(crate) is_off: fn(&str) -> bool,
    /// Files of lines such as `NAME = value`, which count as the user's value. A leading `~` is the
    /// home folder. Only a switch that is not always set needs them.
    pub files: &'static [&'static str],
}

impl Switch {
    pub(crate) const fn always(
        name: &'static str,
        off: &'static CStr,
        is_off: fn(&str) -> bool,
    ) -> Self {
        Self { is_always_set: true, ..Self::if_set(name, off, is_off) }
    }

    pub(crate) const fn if_set(
        name: &'static str,
        off: &'static CStr,
        is_off: fn(&str) -> bool,
    ) -> Self {
        Self {
            name,
            off,
            device: None,
            is_always_set: false,
            takes_a_prefix: false,
            is_off,
            files: &[],
        }
    }

    /// Every switch, with its stack.
    pub fn all() -> impl Iterator<Item = (&'static Stack, &'static Self)> {
        STACKS.iter().flat_map(|&stack| stack.switches.iter().map(move |switch| (stack, switch)))
    }

    /// The switch that the variable `name` is, if it is one.
    pub fn named(name: &[u8]) -> Option<(&'static Stack, &'static Self)> {
        Self::all().find(|(_, switch)| match name.strip_suffix(switch.name.as_bytes()) {
            Some([]) => true,
            Some([.., b'_']) => switch.takes_a_prefix && !name.starts_with(WAS.as_bytes()),
            _ => false,
        })
    }

    /// Whether the launcher has put `value` there. `has_was` tells whether [`WAS`] is set for it.
    pub fn is_ours(&self, value: Option<&[u8]>, has_was: impl FnOnce() -> bool) -> bool {
        value == Some(self.off.to_bytes()) && (self.device.is_none() || has_was())
    }

    /// Whether our value must take the place of the user's, in the variable `name`.
    pub fn overrides(&self, name: &[u8], users: Option<&[u8]>) -> bool {
        match users {
            None => self.is_always_set && name == self.name.as_bytes(),
            Some(value) => !std::str::from_utf8(value).is_ok_and(self.is_off),
        }
    }

    /// Its value in the text of one of its [`Self::files`].
    pub fn value_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let key = self.name.strip_prefix("OMPI_MCA_").unwrap_or(self.name);
        let settings = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
        let ours = settings.filter(|(name, _)| name.trim_start_matches('\u{feff}').trim() == key);
        ours.map(|(_, value)| value.trim()).next_back()
    }
}

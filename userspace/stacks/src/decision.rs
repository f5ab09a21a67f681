//! What becomes of a stack's cache. The preload decides by this, and the doctor foresees by it.

use serde::{Deserialize, Serialize};
use std::fmt;

/// How a cache ended up, from the best to the worst.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It is on, and is told of each change.
    #[default]
    Watched,
    /// It is off, and ours is under `ibv_reg_mr`.
    Replaced,
    /// It is code with no cache that we know, whose posts we check.
    Checked,
    /// It keeps no ordinary memory, so each transfer of that pays for a registration.
    Uncached,
    /// It may be on, and we cannot keep it fresh.
    Unknown,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// `declined_by` names the setting that asks for no cache, if one does. `no_device` says why the device
/// cannot be used, and is called only if that matters. `obstacle` says why we could not watch this cache
/// even with the device. Returns the state, and the reason for any but the best.
pub fn decide(
    declined_by: Option<&str>,
    no_device: impl FnOnce() -> Option<String>,
    obstacle: Option<&str>,
    keeps_caches: bool,
) -> (State, Option<String>) {
    if let Some(setting) = declined_by {
        let reason = format!("{setting} asks for no cache: unset it to have one");
        return (State::Uncached, Some(reason));
    }
    let (state, reason) = match (no_device(), obstacle) {
        (None, None) => return (State::Watched, None),
        (None, Some(reason)) => (State::Replaced, reason.into()),
        (Some(reason), _) => (State::Uncached, reason),
    };
    if keeps_caches {
        return (State::Unknown, Some(format!("--keep-caches leaves it on, and {reason}")));
    }
    (state, Some(reason))
}

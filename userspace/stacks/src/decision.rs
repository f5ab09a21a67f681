//! What becomes of a stack's cache. The preload decides by this, and the doctor foresees by it.

use crate::{environment::KEEP, report::State};

/// `declined_by` names the setting that asks for no cache, if one does. `no_device` says why the device
/// cannot be used, and is called only if that matters. `obstacle` says why we could not watch this cache
/// even with the device. Returns the state, and the reason for any but the best.
pub fn decide(
    declined_by: Option<&str>,
    no_device: impl FnOnce() -> Option<String>,
    obstacle: Option<&str>,
) -> (State, Option<String>) {
    if let Some(setting) = declined_by {
        return (
            State::Uncached,
            Some(format!("{setting} asks for no cache: unset it to have one")),
        );
    }
    let (state, reason) = match (no_device(), obstacle) {
        (None, None) => return (State::Watched, None),
        (None, Some(reason)) => (State::Replaced, reason.into()),
        (Some(reason), _) => (State::Uncached, reason),
    };
    if keeps_caches() {
        return (State::Unknown, Some(format!("--keep-caches leaves it on, and {reason}")));
    }
    (state, Some(reason))
}

/// Whether the user has chosen to leave on the caches that we cannot watch.
pub fn keeps_caches() -> bool {
    ummunotify::switch_from_environment(KEEP).unwrap_or(false)
}

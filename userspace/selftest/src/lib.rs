//! Proves the device's guarantee on the running kernel, without privileges.
//!
//! Each trial pins a page for real, does something that may replace it, stores through the CPU,
//! and reads back through the pin. A difference with no event is a miss, and so is one that a
//! certain watch calls kept.

pub mod calls;
pub mod child;
pub mod memory;
pub mod pin;
pub mod races;
pub mod userfault;
#[cfg(feature = "verbs")]
pub mod verbs;
pub mod ways;

use pin::Oracle;
use serde::{Deserialize, Serialize};
use std::io;
use ummunotify::Monitor;

/// What one trial showed.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Observation {
    /// What held the pin.
    pub oracle: Oracle,
    /// Whether the pinned page stopped being the one at its address.
    pub went_stale: bool,
    /// Whether the device had said so in time.
    pub reported: bool,
}

impl Observation {
    /// Whether the guarantee was broken.
    pub fn is_miss(&self) -> bool {
        self.went_stale && !self.reported
    }
}

/// Drains, and returns whether any event was one after which a cache would drop its pin.
fn has_dropped(monitor: &Monitor) -> Result<bool, Obstacle> {
    let mut has_dropped = false;
    monitor.process(|event| has_dropped |= !event.kept)?;
    Ok(has_dropped)
}

/// Why a trial showed nothing.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Obstacle {
    /// This kernel, or this user's rights and limits, do not allow it.
    NotOffered(String),
    /// The device refused a call, or the trial crashed or hung.
    Failed(String),
}

/// The result of one trial.
pub type Trial = Result<Observation, Obstacle>;

impl From<io::Error> for Obstacle {
    fn from(error: io::Error) -> Self {
        Self::NotOffered(error.to_string())
    }
}

impl From<nix::Error> for Obstacle {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<ummunotify::Error> for Obstacle {
    fn from(error: ummunotify::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

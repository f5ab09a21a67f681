//! What a line holds. `man ummunotify` describes each field.
//!
//! Format 1 had no `format`, and none of the fields that are optional or have a default here. Format 2
//! had no `checked` state, no `device` or `outlived` counts, and no Python frames. Both had one record for
//! each process.
#![allow(missing_docs)]

use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, OnceLock},
};
use ummunotify_stacks::State;

pub const FORMAT: u32 = 3;

/// One process, at one moment. `format` stays first, since the reader finds a record by it.
#[derive(Default, Deserialize, Serialize)]
pub struct Record {
    pub format: Option<u32>,
    pub id: Option<String>,
    /// How many records the process has written before this one.
    #[serde(default)]
    pub serial: u32,
    /// Is the same for all processes under one launcher on this host.
    pub launch: Option<String>,
    pub verdict: Verdict,
    pub state: Option<State>,
    /// Whether it got to write its final counts. Format 1 was written only then.
    pub ended: Option<bool>,
    pub job: Option<String>,
    pub step: Option<String>,
    pub rank: Option<u64>,
    pub host: String,
    pub pid: u32,
    pub program: String,
    pub started: Option<String>,
    pub time: Option<String>,
    pub caches: Vec<Cache>,
    pub unprotected: Vec<Gap>,
    pub missed: Option<u64>,
    /// Until the process has ended, a record lists only those that are new or have changed.
    #[serde(default)]
    pub misses: Vec<Miss>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub build_ids: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Protected,
    NotProtected,
    NothingToProtect,
    /// It has met no cache so far, and has not proved at its exit that it pinned nothing. Or pages were
    /// replaced under a pin that it may be watching itself.
    #[default]
    Undecided,
}

#[derive(Deserialize, Serialize)]
pub struct Cache {
    pub name: String,
    #[serde(default)]
    pub state: State,
    pub reason: Option<String>,
    pub watched: u64,
    pub refused: u64,
    pub changed: u64,
    pub missed: Option<u64>,
    pub missed_unmaps: Option<u64>,
    pub reused: Option<u64>,
    #[serde(default)]
    pub device: u64,
    #[serde(default)]
    pub outlived: u64,
}

/// Something that may be stale.
#[derive(Deserialize, Serialize)]
pub struct Gap {
    pub name: String,
    pub state: Option<State>,
    pub reason: String,
}

/// The path of an object, and a return address as that object's file has it.
pub type Frame = (Arc<str>, u64);

/// A Python function, its file, and a line in that.
pub type PythonFrame = (String, String, u32);

/// Python's frames, innermost first. They are known only once the interpreter has run again.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(from = "Vec<PythonFrame>", into = "Vec<PythonFrame>")]
pub struct PythonStack(pub Arc<OnceLock<Vec<PythonFrame>>>);

impl From<Vec<PythonFrame>> for PythonStack {
    fn from(frames: Vec<PythonFrame>) -> Self {
        Self(Arc::new(frames.into()))
    }
}

impl From<PythonStack> for Vec<PythonFrame> {
    fn from(stack: PythonStack) -> Self {
        stack.0.get().cloned().unwrap_or_default()
    }
}

/// A change to registered memory that its transport knew nothing of.
#[derive(Clone, Deserialize, Serialize)]
pub struct Miss {
    /// Its position among those that its process has listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<usize>,
    pub holder: Holder,
    pub name: String,
    pub start: u64,
    pub end: u64,
    pub mapping: Option<String>,
    pub change: Change,
    /// It is `None` where we could not see a use.
    pub used_again: Option<bool>,
    pub times: u64,
    pub time: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub registered_at: Vec<Frame>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changed_at: Vec<Frame>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registered_in_python: Option<PythonStack>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed_in_python: Option<PythonStack>,
    /// The thread whose stack trace is on its way.
    #[serde(skip)]
    pub thread: Option<u32>,
}

/// What had the registration.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Holder {
    /// A cache, which we have refreshed.
    Cache,
    /// A live MPI window, in format 2.
    Window,
    /// Code that was holding it, so that we could not refresh it.
    Transport,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Unmapped,
    Discarded,
    MappedOver,
    MovedOver,
    Truncated,
    Copied,
    AnotherProcess,
    Kernel,
    Replaced,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unmapped => "unmapped",
            Self::Discarded => "discarded with madvise",
            Self::MappedOver => "covered by a new mapping",
            Self::MovedOver => "replaced with mremap",
            Self::Truncated => "truncated or punched out of its file",
            Self::Copied => "copied on write",
            Self::AnotherProcess => "changed by another process",
            Self::Kernel => "changed by the kernel",
            Self::Replaced => "replaced",
        })
    }
}

/// The buffer, and what happened to it.
impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start, end, change, .. } = self;
        write!(f, "a buffer of {} at {start:#x}", super::size(end.saturating_sub(*start)))?;
        self.mapping.iter().try_for_each(|mapping| write!(f, ", in {mapping},"))?;
        write!(f, " was {change}")
    }
}

impl Record {
    /// How many changes were missed, listed or not.
    pub fn missed(&self) -> u64 {
        let of_caches = self.caches.iter().filter_map(|cache| cache.missed);
        self.missed.unwrap_or_else(|| of_caches.fold(0, u64::saturating_add))
    }
}

//! What the `ummunotify` command and the preload both know.
//!
//! A job is made safe through its [`environment`], which switches off the cache of each [`Stack`].
//! The preload then gives caches back where it can keep them fresh, and the [`verdict`] says how
//! each one ended up.

mod decision;
pub mod edits;
pub mod environment;
mod known;
mod per_process;
pub mod program;
pub mod report;
pub mod slurm;
mod stack;
mod switch;
pub mod verdict;

pub use decision::{decide, keeps_caches};
pub use known::{libfabric_monitor_is_off, LIBFABRIC, OPEN_MPI, STACKS, UCX};
pub use per_process::PerProcess;
pub use stack::{libfabric_version, series_of, Series, Stack};
pub use switch::Switch;

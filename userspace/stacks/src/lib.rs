//! What the `ummunotify` command and the preload both know.
//!
//! A job is made safe through its [`environment`], which switches off the cache of each [`Stack`].
//! The preload then gives caches back where it can keep them fresh, and the [`verdict`] says how
//! each one ended up.

pub mod edits;
pub mod environment;
mod known;
pub mod program;
pub mod report;
pub mod slurm;
mod stack;
mod switch;
pub mod verdict;

pub use known::{LIBFABRIC, OPEN_MPI, STACKS, UCX};
pub use stack::{libfabric_version, series_of, Series, Stack};
pub use switch::Switch;

//! Describes each [`Stack`], which is a library that caches registrations, and [decides](decide) what
//! becomes of its cache. Nothing here looks at the system.

mod decision;
mod known;
mod stack;
mod switch;

pub use decision::{decide, State};
pub use known::{LIBFABRIC, OPEN_MPI, STACKS, UCX};
pub use stack::{libfabric_version, series_of, Series, Stack};
pub use switch::{Switch, WAS};

//! All that the cache's lock guards, and the checking mode's records.

pub(super) mod frames;
mod large;
mod records;
pub(super) mod table;

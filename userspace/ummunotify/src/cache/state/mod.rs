//! All that the cache's lock guards, and the checking mode's records.

pub(super) mod frames;
mod large;
pub(super) mod ledger;
mod records;

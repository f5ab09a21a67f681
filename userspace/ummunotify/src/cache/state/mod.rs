//! All that the cache's lock guards.

pub(super) mod ledger;
mod records;

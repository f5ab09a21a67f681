//! What a miss tries to register.

use crate::Access;
use std::ops::Range;

#[derive(Clone)]
pub(super) struct Want {
    pub(super) range: Range<usize>,
    pub(super) access: Access,
    /// The ledger's count of published entries, at a time when none overlapped the range.
    pub(super) alone_at: Option<u64>,
    pub(super) caching: Caching,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caching {
    /// The range is wider than the request, so it is of use only if it can be cached.
    OrFail,
    IfPossible,
    Never,
}

impl Want {
    /// The same request, grown by a merge.
    pub(super) fn grown(&self, range: Range<usize>, access: Access) -> Self {
        Self { range, access, alone_at: None, caching: Caching::OrFail }
    }
}

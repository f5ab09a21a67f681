// SPDX-License-Identifier: GPL-2.0

//! Decides which of the kernel's invalidations can replace a page.

use crate::{
    span::Span,
    sys::notifier::{Invalidation, Kind, PUD_SIZE},
    uapi,
};

/// Why a region fired. The values are bits, so that a region can collect both.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Reason {
    Unmapped = (uapi::EVENT_FLAG_UNMAPPED >> REASON_SHIFT) as u8,
    Replaced = (uapi::EVENT_FLAG_REPLACED >> REASON_SHIFT) as u8,
}

/// Turns [`Reason`] bits into event flags.
pub(crate) const REASON_SHIFT: u32 = 1;

/// The reason to report, or `None` if the invalidation leaves every page in place.
pub(crate) fn reason(invalidation: &Invalidation) -> Option<Reason> {
    match invalidation.kind {
        Kind::Unmap => Some(Reason::Unmapped),
        // This can drop shared hugetlb page tables. The pages then no longer look mapped here,
        // and another process's hole punch may pass us by.
        Kind::ProtectionVma if holds_whole_pud(invalidation.span) => Some(Reason::Replaced),
        Kind::ProtectionVma | Kind::ProtectionPage | Kind::SoftDirty => None,
        Kind::Other => Some(Reason::Replaced),
    }
}

fn holds_whole_pud(span: Span) -> bool {
    span.first.div_ceil(PUD_SIZE) < span.end() / PUD_SIZE
}

// SPDX-License-Identifier: GPL-2.0

//! Decides which of the kernel's invalidations can replace a page.

use crate::{
    span::Span,
    sys::{self, Invalidation, Kind},
    uapi,
};

/// Why a region has an event. The values are that event's flags, so that a region can collect both.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Reason {
    Unmapped = uapi::EVENT_FLAG_UNMAPPED,
    Replaced = uapi::EVENT_FLAG_REPLACED,
}

/// The reason to report, or `None` if the invalidation leaves every page in place.
#[inline]
pub(crate) fn reason(invalidation: &Invalidation) -> Option<Reason> {
    match invalidation.kind {
        Kind::Unmap => Some(Reason::Unmapped),
        Kind::Other => Some(Reason::Replaced),
        // The next store would copy the page, perhaps in the middle of a transfer. An event now
        // makes the cache pin it again first, which takes the write protection off.
        _ if sys::copies_protected_pins() => Some(Reason::Replaced),
        // This can drop shared hugetlb page tables. The pages then no longer look mapped here,
        // and another process's hole punch may pass us by.
        Kind::ProtectionVma if holds_whole_pud(invalidation.span) => Some(Reason::Replaced),
        Kind::ProtectionVma | Kind::ProtectionPage | Kind::SoftDirty => None,
    }
}

/// How an invalidation that removes no mapping may harm a pin.
#[derive(Clone, Copy)]
pub(crate) enum Threat {
    /// By putting other frames there.
    ToFrames,
    /// Only if the memory is hugetlb.
    ToHugetlb,
    /// In a way that no comparison would show.
    Unprovable,
}

/// That of a kind which [`reason`] reports as [`Reason::Replaced`].
pub(crate) fn threat(kind: Kind) -> Threat {
    if matches!(kind, Kind::Other) {
        Threat::ToFrames
    } else if sys::copies_protected_pins() {
        Threat::Unprovable
    } else {
        Threat::ToHugetlb
    }
}

/// Whether the kernel is sure to tell us of its end. `mm/mprotect.c` takes a start of 0 for "not
/// started", and then sends none. Such a change moves no page, so nobody needs to wait for it.
#[inline]
pub(crate) fn will_end(invalidation: &Invalidation) -> bool {
    invalidation.span.first != 0 || !matches!(invalidation.kind, Kind::ProtectionVma)
}

fn holds_whole_pud(span: Span) -> bool {
    let mask = sys::pud_size().wrapping_sub(1);
    let start = span.first.saturating_add(mask) & !mask;
    start.saturating_add(mask) <= span.last
}

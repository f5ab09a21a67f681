// SPDX-License-Identifier: GPL-2.0

//! What the kernel's MMU notifier tells us.

use crate::span::Span;

/// The kinds of `enum mmu_notifier_event` that we tell apart.
#[derive(Clone, Copy)]
#[repr(C)]
#[cfg_attr(portable, allow(dead_code))] // There only C makes them.
pub(crate) enum Kind {
    Unmap,
    ProtectionVma,
    ProtectionPage,
    SoftDirty,
    Other,
}

/// An invalidation, which looks the same at its start and its end.
pub(crate) struct Invalidation {
    /// An address, which is unique among the invalidations under way.
    pub(crate) key: usize,
    pub(crate) span: Span,
    pub(crate) kind: Kind,
}

impl Invalidation {
    /// Returns `None` for an empty range.
    #[inline]
    pub(crate) fn new(key: usize, start: usize, end: usize, kind: Kind) -> Option<Self> {
        Span::new(start, end).map(|span| Self { key, span, kind })
    }
}

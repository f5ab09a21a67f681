// SPDX-License-Identifier: GPL-2.0

//! Checks what a caller asks to have watched.

use crate::{
    span::Span,
    sys::{Caller, Error, Result},
    uapi,
};

const FLAGS: u32 = uapi::REGISTER_FLAG_ONE_SHOT
    | uapi::REGISTER_FLAG_ORDINARY
    | uapi::REGISTER_FLAG_CERTAIN
    | uapi::REGISTER_FLAG_CAUSE
    | uapi::REGISTER_FLAG_SIGNAL;

/// A request, with all that has to be found out before the spinlock is taken.
pub(crate) struct Request {
    pub(crate) cookie: u64,
    /// The region to drop first.
    pub(crate) old_cookie: Option<u64>,
    /// `None` if the range is bad.
    span: Option<Span>,
    /// The flags, with `reserved` above them.
    flags: u64,
    is_unordinary: bool,
}

impl Request {
    #[inline(always)]
    pub(crate) fn new(
        caller: &Caller<'_>,
        raw: &uapi::RegisterIoctl,
        old_cookie: Option<u64>,
    ) -> Self {
        let span = span_of(caller, raw);
        let must_be_ordinary = raw.flags & uapi::REGISTER_FLAG_ORDINARY != 0;
        Self {
            cookie: raw.user_cookie,
            old_cookie,
            span,
            flags: (u64::from(raw.reserved) << 32) | u64::from(raw.flags),
            is_unordinary: must_be_ordinary
                && span.is_some_and(|span| !caller.is_ordinary(span.first)),
        }
    }

    /// Whether nothing is wrong with its range.
    #[inline]
    pub(crate) fn is_promising(&self) -> bool {
        self.span.is_some() && !self.is_unordinary
    }

    /// Returns the span to watch, and its flags.
    #[inline(always)]
    pub(crate) fn check(&self, features: u32) -> Result<(Span, u8)> {
        if self.old_cookie.is_some() && features & uapi::FEATURE_REPLACE == 0 {
            return Err(Error::ENOTTY);
        }
        // Old Open MPI leaves `flags` uninitialised, and asks for no features.
        let flags = if features == 0 { 0 } else { self.flags };
        if let (0, Some(span)) = (flags, self.span) {
            return Ok((span, 0));
        }
        // Each flag has the bit of the feature that allows it.
        let allowed = features & FLAGS;
        let span = self
            .span
            .filter(|_| flags & !u64::from(allowed) == 0)
            .ok_or(Error::EINVAL)?;
        if self.is_unordinary {
            return Err(Error::ENXIO);
        }
        Ok((span, flags as u8))
    }
}

#[inline(always)]
fn span_of(caller: &Caller<'_>, raw: &uapi::RegisterIoctl) -> Option<Span> {
    // One old client passes an inclusive end.
    let len = usize::try_from(raw.end.checked_sub(raw.start)?)
        .ok()?
        .max(1);
    let start = caller.untagged(usize::try_from(raw.start).ok()?);
    Span::new(start, start.saturating_add(len)).filter(|_| start < caller.address_space_end())
}

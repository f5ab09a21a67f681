//! The miss: [`plan`] chooses what to try, and each [`attempt`] reserves, watches, pins and fills.

mod attempt;
pub(super) mod huge_pages;
mod plan;
mod pressure;

use super::{
    core::{Core, Pinned},
    lookup::entry::Reference,
};
use crate::{memory, Access, Backend, Error, Result};
use attempt::attempt;
use plan::{Caching, Plan, Request, Want, ADDRESS_LIMIT};
use std::{io::ErrorKind, ops::Range, sync::Arc};

/// What a get has come to, once it has looked again under the lock.
pub(super) enum Got<B: Backend> {
    Found(Reference<Pinned<B>>),
    Made(Reference<Pinned<B>>),
}

/// Registers `range`, which is not empty, unless the table has an entry for it after all.
///
/// # Safety
///
/// As for [`Backend::register`].
#[inline]
pub(super) unsafe fn miss<B: Backend>(
    core: &Arc<Core<B>>,
    range: Range<usize>,
    access: Access,
    may_cache: bool,
) -> Result<Got<B>> {
    let request = Request::new(core, range, access, may_cache)?;
    let Plan { wider, exact } = match plan::make(core, &request) {
        Ok(plan) => plan,
        Err(entry) => return Ok(Got::Found(entry)),
    };
    // SAFETY: Our caller makes the same promise.
    let attempt = |want: &Want| unsafe { attempt(core, want) };
    if let Some(entry) = wider.iter().find_map(|want| attempt(want).ok()) {
        return Ok(Got::Made(entry));
    }
    attempt(&exact)
        .or_else(|error| last_resort(core, &request, &exact, error, &attempt))
        .map(Got::Made)
}

/// Tries other ranges, if the backend may have refused the exact pages for their shape.
#[cold]
fn last_resort<B: Backend, R>(
    core: &Core<B>,
    request: &Request,
    exact: &Want,
    error: Error,
    attempt: &dyn Fn(&Want) -> Result<R>,
) -> Result<R> {
    let Error::Backend(source) = &error else { return Err(error) };
    let Request { bytes, pages, aligned, .. } = request;
    let other =
        |range: &Range<usize>, caching| attempt(&Want { range: range.clone(), caching, ..*exact });
    let second = match source.kind() {
        ErrorKind::OutOfMemory => None,
        // The alignment may be one that the backend needs.
        kind if aligned != pages => {
            Some((other(aligned, exact.caching), kind == ErrorKind::InvalidInput))
        }
        // The bytes may be within a limit that their pages are not.
        _ if bytes != pages && core.backend().takes_any_bytes() => {
            Some((other(bytes, Caching::Never), false))
        }
        _ => None,
    };
    let error = match second {
        Some((Ok(entry), _)) => return Ok(entry),
        Some((Err(second), true)) => second,
        _ => error,
    };
    Err(match error {
        Error::Backend(_) if core.config.is_own_memory && !memory::is_mapped(pages) => {
            if bytes.end > ADDRESS_LIMIT {
                Error::BadRange(bytes.clone())
            } else {
                Error::Unmapped(bytes.clone())
            }
        }
        other => other,
    })
}

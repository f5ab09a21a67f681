//! What a miss should try to register, in order: a merged range, the aligned one, the exact pages.
//!
//! Merging pays when the same pages come back in shifted requests, as with a sliding window, or with
//! other local access, as when one buffer both sends and receives. It is a bet, so each miss earns
//! credit for its own length, and merging spends only that: a cache registers at most twice the
//! bytes that its misses asked for.

use crate::{
    cache::{
        core::{Core, Pinned},
        lookup::entry::{Id, Reference},
        state::table::Table,
    },
    memory, Access, Backend, Error, Result,
};
use std::ops::Range;

/// No machine has addresses above this, unless their top bits are a tag.
pub(super) const ADDRESS_LIMIT: usize = usize::MAX / 4;

/// A merged registration is at most this many times the request, or [`FLOOR`] bytes.
const FACTOR: usize = 8;
const FLOOR: usize = 2 << 20;

/// And it is at most this part of the cache, since any handle to it keeps all of it pinned.
const PARTS: usize = 8;

pub(super) struct Request {
    pub(super) bytes: Range<usize>,
    pub(super) pages: Range<usize>,
    /// The pages, widened to the alignment as far as the limits allow.
    pub(super) aligned: Range<usize>,
    access: Access,
    may_cache: bool,
}

impl Request {
    #[inline]
    pub(super) fn new<B: Backend>(
        core: &Core<B>,
        bytes: Range<usize>,
        access: Access,
        may_cache: bool,
    ) -> Result<Self> {
        let config = &core.config;
        let pages = memory::align_out(&bytes, core.page_size)
            .filter(|pages| pages.len() <= ADDRESS_LIMIT && pages.end <= config.max_end)
            .ok_or_else(|| Error::BadRange(bytes.clone()))?;
        if pages.len() > config.max_len {
            return Err(Error::TooLong { len: pages.len(), max_len: config.max_len });
        }
        // A peer's key must open no more than was asked for, and for no longer.
        let is_a_key = !access.remote().is_empty() && !config.caches_remote_keys;
        let may_widen = config.alignment > core.page_size && !is_a_key;
        let aligned = may_widen.then(|| memory::align_out(&pages, config.alignment)).flatten();
        let aligned = aligned
            .map(|aligned| aligned.start..aligned.end.min(config.max_end))
            .filter(|aligned| aligned.len() <= config.max_len)
            .unwrap_or(pages.clone());
        Ok(Self {
            bytes,
            pages,
            aligned,
            access,
            may_cache: may_cache && !is_a_key && core.may_cache(),
        })
    }
}

/// One candidate.
pub(super) struct Want {
    pub(super) range: Range<usize>,
    pub(super) access: Access,
    /// The table's count of published entries, at a time when none overlapped the range.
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

pub(super) struct Plan {
    pub(super) wider: Vec<Want>,
    pub(super) exact: Want,
}

/// Returns an entry instead, if one serves the request. Under the lock, that answer is final.
#[inline]
pub(super) fn make<B: Backend>(
    core: &Core<B>,
    request: &Request,
) -> std::result::Result<Plan, Reference<Pinned<B>>> {
    let &Request { ref pages, ref aligned, access, may_cache, .. } = request;
    core.evictors().note_a_miss(&core.config);
    let mut table = core.table();
    let others = if may_cache { table.overlapping(aligned) } else { Vec::new() };
    if let Some(entry) = others.iter().find_map(|&id| table.serve(id, pages, access)) {
        return Err(entry);
    }
    table.stats.misses += 1;
    table.credit = table.credit.saturating_add(pages.len());
    let alone_at = others.is_empty().then_some(table.published());
    let caching = if may_cache { Caching::IfPossible } else { Caching::Never };

    let mut wider = Vec::new();
    // A peer's key is never for more pages than its request and the alignment call for.
    if !others.is_empty() && core.config.may_merge && access.remote().is_empty() {
        wider.extend(merge(core, &mut table, request, &others));
    }
    if may_cache && aligned != pages {
        wider.push(Want { range: aligned.clone(), access, alone_at, caching: Caching::OrFail });
    }
    Ok(Plan { wider, exact: Want { range: pages.clone(), access, alone_at, caching } })
}

/// Widens the request over what it should of the `others` that overlap it, and pays for that.
#[inline(never)]
fn merge<B: Backend>(
    core: &Core<B>,
    table: &mut Table<Pinned<B>>,
    request: &Request,
    others: &[Id],
) -> Option<Want> {
    let (config, wanted, len) = (&core.config, &request.aligned, request.aligned.len());
    let most =
        if config.limits.allows_partial_hits { len.saturating_mul(FACTOR).max(FLOOR) } else { len };
    let longest = most
        .min(len.saturating_add(table.credit))
        .min((config.limits.bytes() / PARTS).max(len))
        .min(config.max_len);
    let (mut range, mut access) = (wanted.clone(), request.access);
    for other in others.iter().map(|&id| table.entry(id)) {
        let theirs = other.range();
        let shared = theirs.end.min(wanted.end) - theirs.start.max(wanted.start);
        // Neighbours that share an edge page have no bytes in common.
        let comes_back =
            theirs == *wanted || shared > core.page_size && 2 * shared >= len.min(theirs.len());
        let hull = theirs.start.min(range.start)..theirs.end.max(range.end);
        if comes_back
            && hull.len() <= longest
            && other.is_idle()
            && other.access().remote().is_empty()
        {
            (range, access) = (hull, access | other.access());
        }
    }
    table.credit -= range.len() - len;
    let has_grown = range != *wanted || access != request.access;
    has_grown.then_some(Want { range, access, alone_at: None, caching: Caching::OrFail })
}

//! Decides whether a miss should register one range for itself and the entries that it overlaps.
//!
//! That pays when the same pages come back in shifted requests, as with a sliding window, or with
//! other local access, as when one buffer both sends and receives. It is a bet, so each miss earns
//! credit for its own length, and merging spends only that: a cache registers at most twice the
//! bytes that its misses asked for.

use super::{
    lookup::entry::{Id, Payload},
    shared::Config,
    state::ledger::Ledger,
    want::Want,
};

/// A merged registration is at most this many times the request, or [`FLOOR`] bytes.
const FACTOR: usize = 8;
const FLOOR: usize = 2 << 20;

/// And it is at most this part of the cache, since any handle to it keeps all of it pinned.
const PARTS: usize = 8;

/// Widens `want` over what it should of the `others` that overlap it, and pays for that.
pub(super) fn plan<P: Payload>(
    config: &Config,
    page_size: usize,
    ledger: &mut Ledger<P>,
    want: &Want,
    others: &[Id],
) -> Option<Want> {
    // A peer's key must open only the pages that were asked for.
    if !config.may_merge || !want.access.remote().is_empty() {
        return None;
    }
    let len = want.range.len();
    let longest = (len.saturating_mul(FACTOR).max(FLOOR))
        .min(len.saturating_add(ledger.credit))
        .min((config.limits.bytes / PARTS).max(len))
        .min(config.max_len);
    let (mut range, mut access) = (want.range.clone(), want.access);
    for other in others.iter().map(|&id| ledger.entry(id)) {
        let theirs = other.range();
        let shared = theirs.end.min(want.range.end) - theirs.start.max(want.range.start);
        // Neighbours that share an edge page have no bytes in common.
        let comes_back =
            theirs == want.range || shared > page_size && 2 * shared >= len.min(theirs.len());
        let hull = theirs.start.min(range.start)..theirs.end.max(range.end);
        if comes_back
            && hull.len() <= longest
            && other.is_idle()
            && other.access().remote().is_empty()
        {
            (range, access) = (hull, access | other.access());
        }
    }
    ledger.credit -= range.len() - len;
    (range != want.range || access != want.access).then(|| want.grown(range, access))
}

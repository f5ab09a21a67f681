//! The miss: choose what to register, watch it, pin it, and index it if nothing has changed.

use super::{
    entry::{Entry, Handle},
    ledger::{take_last_watch, Ledger},
    shared::Shared,
    slab::Id,
    table,
};
use crate::{memory, Access, Backend, Error, Result, WatchOptions};
use std::{io, ops::Range, sync::Arc};

/// Pinning can itself fire the watch, by breaking copy-on-write. The next try finds that done.
const TRIES: usize = 3;

/// A merged registration is at most this many times the request, or [`MERGE_FLOOR`] bytes. So a
/// sliding window leaves few entries, yet no miss re-pins all that came before it.
const MERGE_FACTOR: usize = 8;
const MERGE_FLOOR: usize = 2 << 20;

/// Something to register.
#[derive(Clone, PartialEq)]
struct Want {
    range: Range<usize>,
    access: Access,
    /// See [`Ledger::publish`].
    alone_at: Option<u64>,
}

/// How a try ended, other than with an error.
enum Outcome<B: Backend> {
    Done(Handle<B>),
    /// The memory changed meanwhile. The handle is uncached.
    Raced(Handle<B>),
}

/// An entry on its way to being filled. Dropping it undoes the watch and the bookkeeping.
struct Claim<'a, B: Backend> {
    shared: &'a Shared<B>,
    id: Id,
    /// Its cookie, while we must remove the watch.
    watch: Option<u64>,
    filled: bool,
}

impl<B: Backend> Drop for Claim<'_, B> {
    fn drop(&mut self) {
        if let Some(cookie) = self.watch {
            self.shared.unwatch(cookie);
        }
        if !self.filled {
            let mut ledger = self.shared.ledger();
            ledger.end(&self.shared.index, self.id);
            ledger.records.vacate(self.id);
        }
    }
}

impl<B: Backend> Shared<B> {
    /// Registers `range`, which is not empty, after a lookup has found nothing.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    #[cold]
    pub(super) unsafe fn miss(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
    ) -> Result<Handle<B>> {
        let pages = memory::align_out(&range, self.page_size)
            .filter(table::can_hold)
            .ok_or_else(|| Error::BadRange(range.clone()))?;
        // Without caching, a wider range would be all cost.
        let aligned = memory::align_out(&pages, self.alignment)
            .filter(|aligned| self.monitor.is_ok() && table::can_hold(aligned));
        let aligned = aligned.unwrap_or(pages.clone());

        let mut ledger = self.ledger();
        let others = ledger.overlapping(&self.index, &aligned);
        // Under the lock the table holds still, so this answer is final.
        if let Some(handle) = others.first().and_then(|_| self.index.find(&range, access)) {
            return Ok(handle);
        }
        ledger.stats.misses += 1;
        let alone_at = others.is_empty().then_some(ledger.published);
        let [aligned, exact] = [aligned, pages].map(|range| Want { range, access, alone_at });
        let (merged, absorbed) = self.merged(&ledger, &aligned, others);
        drop(ledger);

        let wider = [(merged != aligned).then_some(merged), (aligned != exact).then_some(aligned)];
        // SAFETY: Our caller makes the same promise.
        let mut attempts = wider.iter().flatten().map(|want| unsafe { self.register(want, true) });
        let handle = match attempts.find_map(Result::ok) {
            Some(handle) => handle,
            // SAFETY: As above.
            None => unsafe { self.register(&exact, false) }.map_err(|error| match error {
                Error::Backend(_) if !memory::is_mapped(&exact.range) => Error::Unmapped(range),
                other => other,
            })?,
        };
        self.drop_unmergeable(absorbed, &handle);
        Ok(handle)
    }

    /// Widens `want` over what it can of the `others` that it overlaps. Also returns their cookies.
    fn merged(&self, ledger: &Ledger, want: &Want, others: Vec<Id>) -> (Want, Vec<u64>) {
        let cap =
            want.range.len().saturating_mul(MERGE_FACTOR).max(MERGE_FLOOR).min(self.limits.bytes);
        let (mut merged, mut absorbed) = (want.clone(), Vec::new());
        for id in others {
            let (range, access) = (self.entry(id).range(), self.entry(id).access());
            let hull = range.start.min(merged.range.start)..range.end.max(merged.range.end);
            // Merging must not open pages to peers in ways that nobody asked for.
            if hull.len() <= cap && access.remote() == want.access.remote() {
                merged = Want { range: hull, access: merged.access | access, alone_at: None };
                absorbed.push(ledger.records.cookie(id));
            }
        }
        (merged, absorbed)
    }

    /// Entries that outlived a merge must have made it fail. Left alone they would fail every
    /// later one, and overlapping entries would pile up beside them.
    fn drop_unmergeable(&self, cookies: Vec<u64>, successor: &Handle<B>) {
        if cookies.is_empty() || !successor.is_cached() {
            return;
        }
        self.edit(|ledger, retired| {
            for cookie in cookies {
                if let Some(id) = ledger.records.by_cookie(cookie) {
                    ledger.supersede(&self.index, id, retired);
                }
            }
        });
    }

    /// An `optional` range, which is wider than the request, fails if it cannot be cached.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    unsafe fn register(self: &Arc<Self>, want: &Want, optional: bool) -> Result<Handle<B>> {
        if !self.backend().rejects_unmapped() && !memory::is_mapped(&want.range) {
            return Err(Error::Backend(io::Error::from_raw_os_error(libc::EFAULT)));
        }
        let mut tries = 1;
        loop {
            // SAFETY: Our caller makes the same promise.
            match unsafe { self.try_once(want, optional) }? {
                Outcome::Raced(_) if tries < TRIES => tries += 1,
                Outcome::Done(handle) | Outcome::Raced(handle) => return Ok(handle),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Backend::register`].
    unsafe fn try_once(self: &Arc<Self>, want: &Want, optional: bool) -> Result<Outcome<B>> {
        let Want { range, access, alone_at } = want;
        let mut evicted = None;
        let (mut claim, cookie) = self.edit(|ledger, retired| {
            let full = || Error::Backend(io::ErrorKind::OutOfMemory.into());
            let id = ledger.claim(&self.index, range, *access).ok_or_else(full)?;
            let fits = self.monitor.is_ok()
                && ledger.make_room(&self.index, self.limits, range.len(), retired);
            if fits {
                ledger.begin(&self.index, id);
                evicted = take_last_watch(retired);
            }
            let claim = Claim { shared: &**self, id, watch: None, filled: false };
            Ok::<_, Error>((claim, fits.then(|| ledger.records.cookie(id))))
        })?;
        let mut refusal = None;
        if let (Ok(monitor), Some(cookie)) = (&self.monitor, cookie) {
            let options = WatchOptions::new().once().only_ordinary_memory();
            let options = evicted.map_or(options, |evicted| options.replacing(evicted));
            match monitor.register_with(range.clone(), cookie, options) {
                Ok(()) => claim.watch = Some(cookie),
                Err(error @ Error::BadRange(_)) => return Err(error),
                Err(error) => refusal = Some(error),
            }
        }
        let watched = claim.watch.is_some();
        if optional && !watched {
            return Err(Error::LimitReached);
        }

        // SAFETY: Our caller makes the same promise.
        let region = unsafe { self.pin(want, optional) }.map_err(Error::Backend)?;
        self.catch_up()?;

        // A drain dooms the entry under this same lock: either before now, or once it is live.
        Ok(self.edit(|ledger, retired| {
            let live = ledger.end(&self.index, claim.id) && watched;
            let handle = Entry::fill(self, claim.id, region, live);
            claim.filled = true;
            ledger.stats.registrations += 1;
            ledger.stats.pinned_bytes += range.len();
            if refusal.is_some() {
                ledger.stats.refused_watches += 1;
                ledger.last_refusal = refusal;
            }
            if live {
                claim.watch = None;
                ledger.publish(&self.index, claim.id, *alone_at, retired);
            }
            if watched && !live {
                Outcome::Raced(handle)
            } else {
                Outcome::Done(handle)
            }
        }))
    }

    /// Calls the backend, and evicts when it is out of memory: only once for an `optional` range.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    unsafe fn pin(&self, want: &Want, optional: bool) -> io::Result<B::Region> {
        let mut may_evict = true;
        loop {
            // SAFETY: Our caller makes the same promise.
            match unsafe { self.backend().register(want.range.clone(), want.access) } {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && may_evict => {
                    // With nothing to evict, another thread may just have: try one last time.
                    let has_evicted = self.evict_bytes(want.range.len());
                    may_evict = !optional && (has_evicted || self.backend().await_releases());
                }
                result => return result,
            }
        }
    }

    /// Evicts up to `wanted` bytes. Returns whether there was anything to evict.
    fn evict_bytes(&self, wanted: usize) -> bool {
        self.edit(|ledger, retired| {
            let mut freed = 0;
            while freed < wanted {
                let Some(len) = ledger.evict(&self.index, retired) else { break };
                freed += len;
            }
            freed > 0
        })
    }
}

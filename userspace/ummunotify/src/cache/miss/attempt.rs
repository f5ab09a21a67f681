//! One candidate's way into the cache: claim an entry, watch, pin, and fill it if nothing has changed.

use super::{
    plan::{Caching, Want},
    pressure,
};
use crate::{
    cache::{
        core::{Core, Pinned},
        lookup::entry::{Id, Reference},
        process,
        state::ledger::Retired,
    },
    Backend, Error, Result, WatchOptions,
};
use std::{io, sync::Arc};

/// Pinning can itself fire the watch, by breaking copy-on-write. The next try finds that done.
const TRIES: usize = 3;

/// An entry on its way to being filled. Dropping it undoes the watch and the bookkeeping.
struct Claim<'a, B: Backend> {
    core: &'a Core<B>,
    id: Id,
    /// Its cookie, while we must remove the watch.
    watch: Option<u64>,
    /// Whether it has room in the cache, and a watch if it needs one.
    is_trusted: bool,
    refusal: Option<Error>,
    is_filled: bool,
}

impl<B: Backend> Drop for Claim<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(cookie) = self.watch {
            self.core.unwatch(cookie);
        }
        if !self.is_filled {
            self.core.ledger().vacate(self.id, false);
        }
    }
}

/// # Safety
///
/// As for [`Backend::register`].
#[inline(never)]
pub(super) unsafe fn attempt<B: Backend>(
    core: &Arc<Core<B>>,
    want: &Want,
) -> Result<Reference<Pinned<B>>> {
    let mut retries = 1..TRIES;
    loop {
        let mut claim = Claim::new(core, want)?;
        match claim.refusal {
            Some(Error::DescriptorLost) if retries.next().is_some() => {
                drop(claim);
                core.recover()?;
                continue;
            }
            Some(Error::BadRange(ref range)) => return Err(Error::BadRange(range.clone())),
            _ if want.caching == Caching::OrFail && !claim.is_trusted => {
                return Err(Error::LimitReached)
            }
            _ => {}
        }
        // SAFETY: Our caller makes the same promise.
        let registration = unsafe { pressure::pin(core, want) }.map_err(Error::Backend)?;
        if let Some(frames) = core.config.frames.as_ref().filter(|_| claim.is_trusted) {
            frames.record(claim.id, &want.range)?;
        }
        let huge_pages = core.config.huge_pages.as_ref().filter(|_| claim.is_trusted);
        if let Some(Err(unwanted)) = huge_pages.map(|it| it.admit(&want.range)) {
            claim.is_trusted = false;
            core.edit(|ledger, retired| ledger.invalidate(&unwanted, retired));
        }
        core.catch_up()?;
        let (entry, is_live) = claim.fill(want, Pinned { registration, core: core.clone() });
        if is_live {
            process::expect_visits(core);
        }
        if is_live || !claim.is_trusted || retries.next().is_none() {
            return Ok(entry);
        }
    }
}

impl<'a, B: Backend> Claim<'a, B> {
    /// Takes an entry, makes room for it, and watches its range.
    #[inline]
    fn new(core: &'a Core<B>, want: &Want) -> Result<Self> {
        let (range, may_cache) = (&want.range, want.caching != Caching::Never);
        if may_cache {
            pressure::take_from_siblings(core, range.len());
        }
        let (mut retired, mut ledger) = (Retired::new(), core.ledger());
        let full = || Error::Backend(io::ErrorKind::OutOfMemory.into());
        let id = ledger.claim(range, want.access).ok_or_else(full)?;
        let is_trusted =
            may_cache && core.may_cache() && ledger.admit(id, range.len(), &mut retired);
        let cookie = ledger.cookie(id);
        drop(ledger);
        let mut claim = Self { core, id, watch: None, is_trusted, refusal: None, is_filled: false };

        if let Some(monitor) = core.monitor().filter(|_| is_trusted) {
            // One call ends an evicted entry's watch and starts ours.
            let options = WatchOptions::new().once().certain().only_ordinary_memory();
            let evicted = retired.last_mut().and_then(|(watch, _)| watch.take());
            let options = evicted.map_or(options, |evicted| options.replacing(evicted));
            match monitor.register_with(range.clone(), cookie, options) {
                Ok(()) => claim.watch = Some(cookie),
                Err(error) => (claim.refusal, claim.is_trusted) = (Some(error), false),
            }
        }
        core.dispose(&retired);
        Ok(claim)
    }

    /// Also returns whether the entry has gone live. A drain dooms it under the same lock: either
    /// before now, or once it is live.
    #[inline]
    fn fill(&mut self, want: &Want, payload: Pinned<B>) -> (Reference<Pinned<B>>, bool) {
        self.core.edit(|ledger, retired| {
            // SAFETY: The claim is ours, and the payload keeps the core, which owns the ledger.
            let entry =
                unsafe { ledger.fill(self.id, payload, self.is_trusted, want.alone_at, retired) };
            let is_live = entry.is_live();
            self.is_filled = true;
            self.watch.take_if(|_| is_live);
            if self.refusal.is_some() {
                ledger.stats.refused_watches += 1;
                ledger.last_refusal = self.refusal.take();
            }
            (entry, is_live)
        })
    }
}

//! One attempt to cache a range: reserve an entry, watch, pin, and fill the entry if nothing has changed.

use super::{
    plan::{Caching, Want},
    pressure,
};
use crate::{
    cache::{
        core::{Core, Pinned},
        lookup::entry::{Id, Reference},
        process,
        state::table::Retired,
    },
    Backend, Error, Result, WatchOptions,
};
use std::{io, sync::Arc};

/// Pinning can itself fire the watch, by breaking copy-on-write. The next try finds that done.
const TRIES: usize = 3;

/// An entry on its way to being filled. Dropping it undoes the watch and the bookkeeping.
struct Reservation<'a, B: Backend> {
    core: &'a Core<B>,
    id: Id,
    /// Its cookie, while we must remove the watch.
    watch: Option<u64>,
    /// Whether it has room in the cache, and a watch if it needs one.
    is_trusted: bool,
    refusal: Option<Error>,
    is_filled: bool,
}

impl<B: Backend> Drop for Reservation<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(cookie) = self.watch {
            self.core.unwatch(cookie);
        }
        if !self.is_filled {
            self.core.table().vacate(self.id, false);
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
        let mut reservation = Reservation::new(core, want)?;
        match reservation.refusal {
            Some(Error::DescriptorLost) if retries.next().is_some() => {
                drop(reservation);
                core.recover()?;
                continue;
            }
            Some(Error::BadRange(ref range)) => return Err(Error::BadRange(range.clone())),
            _ if want.caching == Caching::OrFail && !reservation.is_trusted => {
                return Err(Error::LimitReached)
            }
            _ => {}
        }
        // SAFETY: Our caller makes the same promise.
        let registration = unsafe { pressure::pin(core, want) }.map_err(Error::Backend)?;
        if let Some(frames) = core.config.frames.as_ref().filter(|_| reservation.is_trusted) {
            frames.record(reservation.id, &want.range)?;
        }
        let huge_pages = core.config.huge_pages.as_ref().filter(|_| reservation.is_trusted);
        if let Some(Err(unwanted)) = huge_pages.map(|it| it.admit(&want.range)) {
            reservation.is_trusted = false;
            core.edit(|table, retired| table.invalidate(&unwanted, retired));
        }
        core.catch_up()?;
        let (entry, is_live) = reservation.fill(want, Pinned { registration, core: core.clone() });
        if is_live {
            process::expect_evictors(core);
        }
        if is_live || !reservation.is_trusted || retries.next().is_none() {
            return Ok(entry);
        }
    }
}

impl<'a, B: Backend> Reservation<'a, B> {
    /// Takes an entry, makes room for it, and watches its range.
    #[inline]
    fn new(core: &'a Core<B>, want: &Want) -> Result<Self> {
        let (range, may_cache) = (&want.range, want.caching != Caching::Never);
        if may_cache {
            pressure::take_from_siblings(core, range.len());
        }
        let (mut retired, mut table) = (Retired::new(), core.table());
        let full = || Error::Backend(io::ErrorKind::OutOfMemory.into());
        let id = table.reserve(range, want.access).ok_or_else(full)?;
        let is_trusted =
            may_cache && core.may_cache() && table.admit(id, range.len(), &mut retired);
        let cookie = table.cookie(id);
        drop(table);
        let mut reservation =
            Self { core, id, watch: None, is_trusted, refusal: None, is_filled: false };

        if let Some(monitor) = core.monitor().filter(|_| is_trusted) {
            // One call ends an evicted entry's watch and starts ours.
            let options = WatchOptions::new().once().certain().only_ordinary_memory();
            let evicted = retired.last_mut().and_then(|(watch, _)| watch.take());
            let options = evicted.map_or(options, |evicted| options.replacing(evicted));
            match monitor.register_with(range.clone(), cookie, options) {
                Ok(()) => reservation.watch = Some(cookie),
                Err(error) => (reservation.refusal, reservation.is_trusted) = (Some(error), false),
            }
        }
        core.dispose(&retired);
        Ok(reservation)
    }

    /// Also returns whether the entry has gone live. A drain invalidates it under the same lock: either
    /// before now, or once it is live.
    #[inline]
    fn fill(&mut self, want: &Want, payload: Pinned<B>) -> (Reference<Pinned<B>>, bool) {
        self.core.edit(|table, retired| {
            // SAFETY: The reservation is ours, and the payload keeps the core, which owns the table.
            let entry =
                unsafe { table.fill(self.id, payload, self.is_trusted, want.alone_at, retired) };
            let is_live = entry.is_live();
            self.is_filled = true;
            self.watch.take_if(|_| is_live);
            if self.refusal.is_some() {
                table.stats.refused_watches += 1;
                table.last_refusal = self.refusal.take();
            }
            (entry, is_live)
        })
    }
}

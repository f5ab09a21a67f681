//! The miss: choose what to register, watch it, pin it, and index it if nothing has changed.

use super::{
    lookup::entry::{Id, Reference},
    merge,
    shared::{Basis, Pinned, Shared},
    state::ledger::{Ledger, Retired},
    want::{Caching, Want},
};
use crate::{
    memory,
    sync::{thread_token, MutexGuard},
    Access, Backend, Error, Result, WatchOptions,
};
use std::{
    io,
    ops::Range,
    sync::{atomic::Ordering::Relaxed, Arc},
};

/// Pinning can itself fire the watch, by breaking copy-on-write. The next try finds that done.
const TRIES: usize = 3;

/// No machine has addresses above this, unless their top bits are a tag.
const ADDRESS_LIMIT: usize = usize::MAX / 4;

type Guard<'a, B> = MutexGuard<'a, Ledger<Pinned<B>>>;

/// An entry on its way to being filled. Dropping it undoes the watch and the bookkeeping.
struct Claim<'a, B: Backend> {
    shared: &'a Shared<B>,
    id: Id,
    /// Its cookie, while we must remove the watch.
    watch: Option<u64>,
    is_filled: bool,
}

impl<B: Backend> Drop for Claim<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(cookie) = self.watch {
            self.shared.unwatch(cookie);
        }
        if !self.is_filled {
            self.shared.ledger().vacate(self.id, false);
        }
    }
}

impl<B: Backend> Shared<B> {
    /// The pages of `range`, and those widened to the alignment as far as the limits allow.
    #[inline]
    fn widen(&self, range: &Range<usize>) -> Result<[Range<usize>; 2]> {
        let config = &self.config;
        let pages = memory::align_out(range, self.page_size)
            .filter(|pages| pages.len() <= ADDRESS_LIMIT && pages.end <= config.max_end)
            .ok_or_else(|| Error::BadRange(range.clone()))?;
        if pages.len() > config.max_len {
            return Err(Error::TooLong { len: pages.len(), max_len: config.max_len });
        }
        let aligned = memory::align_out(&pages, config.alignment)
            .map(|aligned| aligned.start..aligned.end.min(config.max_end))
            .filter(|aligned| aligned.len() <= config.max_len);
        Ok([aligned.unwrap_or(pages.clone()), pages])
    }

    /// Registers `range`, which is not empty, after a lookup has found nothing.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    #[inline]
    pub(super) unsafe fn miss(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        may_cache: bool,
    ) -> Result<Reference<Pinned<B>>> {
        let [aligned, pages] = self.widen(&range)?;
        let may_cache = may_cache && !matches!(self.basis, Basis::Uncached(_));
        if !self.config.releases_anywhere {
            self.home().store(thread_token(), Relaxed);
        }

        let mut ledger = self.ledger();
        let others = if may_cache { ledger.overlapping(&aligned) } else { Vec::new() };
        if !others.is_empty() {
            // Under the lock the map holds still, so this answer is final.
            if let Some(entry) = self.reader.find(&range, access.bits().into()) {
                return Ok(entry);
            }
        }
        ledger.stats.misses += 1;
        ledger.credit = ledger.credit.saturating_add(pages.len());
        let alone_at = others.is_empty().then_some(ledger.published());
        let caching = if may_cache { Caching::IfPossible } else { Caching::Never };
        let exact = Want { range: pages, access, alone_at, caching };

        // SAFETY: Our caller makes the same promise.
        let result = unsafe {
            if others.is_empty() && aligned == exact.range {
                self.register(&exact, Some(ledger))
            } else {
                self.register_widest(&exact, aligned, &others, ledger)
            }
        };
        result.map_err(|error| self.explain(error, range, &exact.range))
    }

    /// Tries a merged range, then the aligned one, and then the exact pages.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    #[inline(never)]
    unsafe fn register_widest(
        self: &Arc<Self>,
        exact: &Want,
        aligned: Range<usize>,
        others: &[Id],
        mut ledger: Guard<'_, B>,
    ) -> Result<Reference<Pinned<B>>> {
        let aligned = Want { range: aligned, caching: Caching::OrFail, ..exact.clone() };
        let merged = merge::plan(&self.config, self.page_size, &mut ledger, &aligned, others);
        drop(ledger);
        // SAFETY: Our caller makes the same promise.
        let register = |want: &Want| unsafe { self.register(want, None) };

        let is_wider = aligned.range != exact.range;
        let may_widen = is_wider && exact.caching != Caching::Never;
        for want in merged.iter().chain(may_widen.then_some(&aligned)) {
            if let Ok(entry) = register(want) {
                return Ok(entry);
            }
        }
        register(exact).or_else(|error| match &error {
            // The alignment may be one that the backend needs.
            Error::Backend(source) if is_wider && source.kind() != io::ErrorKind::OutOfMemory => {
                let is_unfit = source.kind() == io::ErrorKind::InvalidInput;
                register(&Want { caching: exact.caching, ..aligned.clone() }).map_err(|second| {
                    if is_unfit {
                        second
                    } else {
                        error
                    }
                })
            }
            _ => Err(error),
        })
    }

    /// Blames a backend's failure on the range, if that is at fault.
    #[cold]
    fn explain(&self, error: Error, range: Range<usize>, pages: &Range<usize>) -> Error {
        match error {
            Error::Backend(_) if self.config.is_own_memory && !memory::is_mapped(pages) => {
                if range.end > ADDRESS_LIMIT {
                    Error::BadRange(range)
                } else {
                    Error::Unmapped(range)
                }
            }
            other => other,
        }
    }

    /// `ledger` is the lock, if the caller has it already.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    #[inline(never)]
    unsafe fn register(
        self: &Arc<Self>,
        want: &Want,
        mut ledger: Option<Guard<'_, B>>,
    ) -> Result<Reference<Pinned<B>>> {
        let mut retries = 1..TRIES;
        loop {
            let ledger = ledger.take().unwrap_or_else(|| self.ledger());
            // SAFETY: Our caller makes the same promise.
            let (entry, has_changed) = unsafe { self.try_once(want, ledger) }?;
            if !has_changed || retries.next().is_none() {
                return Ok(entry);
            }
        }
    }

    /// Also returns whether the memory changed meanwhile, which leaves the entry uncached.
    ///
    /// # Safety
    ///
    /// As for [`Backend::register`].
    unsafe fn try_once<'a>(
        self: &'a Arc<Self>,
        want: &Want,
        mut ledger: Guard<'a, B>,
    ) -> Result<(Reference<Pinned<B>>, bool)> {
        let (range, mut retired) = (&want.range, Retired::new());
        if want.caching != Caching::Never && ledger.siblings_bytes() != 0 {
            ledger = self.take_from_siblings(ledger, range.len());
        }
        let full = || Error::Backend(io::ErrorKind::OutOfMemory.into());
        let id = ledger.claim(range, want.access).ok_or_else(full)?;
        let is_admitted =
            want.caching != Caching::Never && ledger.admit(id, range.len(), &mut retired);
        let cookie = ledger.cookie(id);
        drop(ledger);
        let mut claim = Claim { shared: &**self, id, watch: None, is_filled: false };

        let mut refusal = None;
        if let Some(monitor) = self.monitor().filter(|_| is_admitted) {
            // One call ends an evicted entry's watch and starts ours.
            let options = WatchOptions::new().once().certain().only_ordinary_memory();
            let evicted = retired.last_mut().and_then(|(watch, _)| watch.take());
            let options = evicted.map_or(options, |evicted| options.replacing(evicted));
            match monitor.register_with(range.clone(), cookie, options) {
                Ok(()) => claim.watch = Some(cookie),
                Err(error) => refusal = Some(error),
            }
        }
        self.dispose(&retired);
        retired.clear();
        let is_trusted = is_admitted && refusal.is_none();
        match refusal {
            Some(error @ (Error::BadRange(_) | Error::DescriptorLost)) => return Err(error),
            _ if want.caching == Caching::OrFail && !is_trusted => return Err(Error::LimitReached),
            _ => {}
        }

        // SAFETY: Our caller makes the same promise.
        let region = unsafe { self.pin(want) }.map_err(Error::Backend)?;
        if let Some(frames) = self.config.frames.as_ref().filter(|_| is_trusted) {
            frames.record(id, range)?;
        }
        self.catch_up()?;

        // A drain dooms the entry under this same lock: either before now, or once it is live.
        let mut ledger = self.ledger();
        let payload = Pinned { region, shared: self.clone() };
        // SAFETY: The claim is ours, and `shared` owns the ledger.
        let entry = unsafe { ledger.fill(id, payload, is_trusted, want.alone_at, &mut retired) };
        let is_live = entry.is_live();
        claim.is_filled = true;
        claim.watch.take_if(|_| is_live);
        if refusal.is_some() {
            ledger.stats.refused_watches += 1;
            ledger.last_refusal = refusal;
        }
        drop(ledger);
        self.dispose(&retired);
        Ok((entry, is_trusted && !is_live))
    }
}

//! Sets a cache up.

use super::{
    frames::Frames,
    limits::{self, Limits, Rivals},
    settings::{self, Policy, Settings, Sourced},
    shared::{Basis, Config, Shared},
    siblings::{self, Process},
    Cache, LocalCache, Sharing,
};
use crate::{memory, Backend, Error, Monitor, Reaper, Result};
use std::{marker::PhantomData, os::fd::AsFd, sync::Arc};

type StartReaper<B> = fn(&Arc<Shared<B>>, &Monitor) -> Result<Reaper>;

/// The options of a [`Cache`]. What is set here overrides the environment.
#[must_use]
pub struct Builder<B: Backend> {
    backend: B,
    settings: Settings,
    alignment: Option<usize>,
    may_merge: bool,
    peer_end: Option<usize>,
    monitor: Option<Monitor>,
    reaper: Option<StartReaper<B>>,
}

impl<B: Backend> Builder<B> {
    pub(super) fn new(backend: B) -> Self {
        Self {
            backend,
            settings: Settings::default(),
            alignment: None,
            may_merge: true,
            peer_end: None,
            monitor: None,
            reaper: None,
        }
    }

    /// Whether to cache. The default is `UMMUNOTIFY_CACHE`, or else [`Policy::Auto`].
    pub fn policy(mut self, policy: Policy) -> Self {
        self.settings.policy = Some((policy, "the cache's policy"));
        self
    }

    /// The most entries to cache. The default is `UMMUNOTIFY_MAX_ENTRIES`, or else 65,536.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.settings.max_entries = Some((entries, "max_entries"));
        self
    }

    /// The most bytes to cache. The default is `UMMUNOTIFY_MAX_BYTES`. Without that, the process's
    /// caches share a budget that allows for the memlock limit, the cgroup and the other ranks.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = Some((bytes, "max_bytes"));
        self
    }

    /// Widens registrations to multiples of `bytes`: a power of two from 4 KiB to 32 MiB.
    ///
    /// Where the wider range cannot be registered, the exact pages are. A get that is not cached
    /// tries the exact pages first, and the wider range if the backend refuses those.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.alignment = Some(bytes);
        self
    }

    /// Whether a miss may register one range for itself and idle entries that it largely overlaps.
    /// It may by default, unless a peer has access to either.
    pub fn merging(mut self, on: bool) -> Self {
        self.may_merge = on;
        self
    }

    /// Makes it a cache of attachments: windows onto another process's memory, as XPMEM maps them.
    ///
    /// The ranges are that peer's addresses, up to `peer_end`. Such a window follows the peer's
    /// changes by itself, and pins nothing. So nothing is watched, the device is not needed, and no
    /// limit on bytes applies unless you set one here. The alignment is 8 MiB by default.
    pub fn attachments(mut self, peer_end: usize) -> Self {
        self.peer_end = Some(peer_end);
        self
    }

    /// Whether each hit is checked against the page frames that were there at its pin, and fails
    /// with [`Error::Stale`] if they differ. The default is `UMMUNOTIFY_CHECK`.
    ///
    /// It is for tests, since it makes hits slow and needs `CAP_SYS_ADMIN`.
    pub fn check_hits(mut self, on: bool) -> Self {
        self.settings.check_hits = Some((on, "check_hits"));
        self
    }

    /// Whether the cache prints its mode and counts when it is dropped, or else at exit. The
    /// default is `UMMUNOTIFY_STATS`.
    pub fn print_stats(mut self, print: bool) -> Self {
        self.settings.print_stats = Some((print, "print_stats"));
        self
    }

    /// Uses `monitor`, which must have no ranges registered, rather than opening the device.
    pub fn monitor(mut self, monitor: Monitor) -> Self {
        self.monitor = Some(monitor);
        self
    }

    /// Whether a thread releases the pins of freed memory while nobody calls the cache.
    pub fn reaper(mut self, on: bool) -> Self
    where
        B: 'static,
    {
        self.reaper = on.then_some(|shared, monitor| {
            let shared = shared.clone();
            Reaper::spawn(monitor.as_fd(), move || shared.drain())
        });
        self
    }

    /// Builds a cache that any thread may use.
    ///
    /// # Errors
    ///
    /// [`Error::BadSetting`]; and under [`Policy::Required`], whatever prevents caching.
    pub fn build(self) -> Result<Cache<B>> {
        self.finish()
    }

    /// Builds a cache for this thread alone, whose hits are faster. It cannot have a reaper.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    pub fn build_local(self) -> Result<LocalCache<B>> {
        if self.reaper.is_some() {
            return Err(bad("reaper", "on", "off in a cache for one thread"));
        }
        self.finish()
    }

    fn finish<S: Sharing>(self) -> Result<Cache<B, S>> {
        let Self { backend, settings, alignment, may_merge, peer_end, monitor, reaper } = self;
        let (page_size, is_own_memory) = (memory::page_size(), peer_end.is_none());
        let alignment = alignment.unwrap_or(if is_own_memory { 4 << 10 } else { 8 << 20 });
        if !alignment.is_power_of_two() || !(4 << 10..=32 << 20).contains(&alignment) {
            return Err(bad("alignment", alignment, "a power of two from 4 KiB to 32 MiB"));
        }
        if peer_end == Some(0) {
            return Err(bad("peer_end", 0, "the first address beyond the peer's memory"));
        }
        let unpinned = (!is_own_memory).then_some((usize::MAX, ""));
        let settings =
            Settings { max_bytes: settings.max_bytes.or(unpinned), ..settings }.or_environment()?;
        let is_on =
            |setting: Sourced<bool>| setting.filter(|&(on, _)| on).map(|(_, source)| source);

        let releases_anywhere = backend.releases_on_any_thread() && !S::IS_LOCAL;
        let rivals = match (backend.is_limited_per_user(), releases_anywhere) {
            (true, _) => Rivals::Processes,
            (false, false) => Rivals::Threads,
            (false, true) => Rivals::Queues,
        };
        let bytes =
            settings.max_bytes.unwrap_or_else(|| (limits::default_bytes(rivals), "RLIMIT_MEMLOCK"));
        let entries = settings.max_entries.unwrap_or((limits::DEFAULT_ENTRIES, ""));
        let pool = settings.max_bytes.is_none().then(|| &Process::current().pool);

        let basis = match objection(&settings, entries, bytes) {
            Some(reason) => Basis::Uncached(reason),
            None if !is_own_memory => Basis::Attached,
            None => {
                monitor.map_or_else(Monitor::open, Ok).map_or_else(Basis::Uncached, Basis::Watched)
            }
        };
        let basis = match (basis, settings.policy) {
            (Basis::Uncached(reason), Some((Policy::Required, _))) => return Err(reason),
            (basis, _) => basis,
        };
        let config = Config {
            limits: Limits { entries: entries.0, bytes: bytes.0, pool },
            alignment: alignment.max(page_size),
            max_len: backend.max_len(),
            max_end: peer_end
                .and_then(|end| end.checked_next_multiple_of(page_size))
                .unwrap_or(usize::MAX),
            is_own_memory,
            may_merge,
            // Tests over simulators run side by side, and must not evict each other's entries.
            releases_anywhere: releases_anywhere
                && !matches!(&basis, Basis::Watched(monitor) if monitor.is_simulated()),
            print_stats: is_on(settings.print_stats).is_some(),
            frames: is_on(settings.check_hits)
                .filter(|_| is_own_memory)
                .map(Frames::open)
                .transpose()?,
        };
        if config.print_stats {
            siblings::report_at_exit();
        }

        let shared = Arc::new(Shared::new(backend, basis, config)?);
        let reaper = reaper
            .zip(shared.monitor())
            .map(|(start, monitor)| start(&shared, monitor))
            .transpose()?;
        // SAFETY: The cache's drop ends the membership, and only a get makes entries. Its caller
        // promises not to leak the cache beyond the backend's borrows.
        let membership = unsafe { shared.process.join(shared.clone()) };
        Ok(Cache {
            reader: shared.reader.clone(),
            shared,
            reaper,
            membership,
            sharing: PhantomData,
        })
    }
}

fn bad(name: &'static str, value: impl ToString, expected: &'static str) -> Error {
    Error::BadSetting { name, value: value.to_string(), expected }
}

/// Why these settings leave nothing to cache, if they do. Each limit comes with its source.
fn objection(
    settings: &Settings,
    entries: (usize, &'static str),
    bytes: (usize, &'static str),
) -> Option<Error> {
    match (settings.policy, entries, bytes) {
        (Some((Policy::Off, source)), _, _) | (_, (0, source), _) | (_, _, (0, source)) => {
            Some(Error::Disabled(source))
        }
        (_, _, (bytes, _)) if bytes >= memory::page_size() => None,
        (_, _, (_, source)) if settings.max_bytes.is_none() => Some(Error::Disabled(source)),
        (_, _, (bytes, source)) => {
            let error = settings::under_one_page(source, bytes);
            settings::say(&format!("{error}; nothing is cached"));
            Some(error)
        }
    }
}

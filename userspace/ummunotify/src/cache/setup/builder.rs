//! Sets a cache up.

use super::{
    limits::{self, Limits, Rivals},
    settings::{self, Policy, Settings, Sourced},
    Config,
};
use crate::{
    cache::{
        core::{Basis, Core},
        miss::huge_pages::HugePages,
        process::{self, Process},
        state::frames::Frames,
    },
    memory, Backend, Cache, Error, LocalCache, Monitor, Result, Sharing,
};
use std::{marker::PhantomData, sync::Arc};

/// The options of a [`Cache`]. What is set here overrides the environment.
#[must_use]
pub struct Builder<B: Backend> {
    backend: B,
    settings: Settings,
    alignment: Option<usize>,
    may_merge: bool,
    peer_end: Option<usize>,
    monitor: Option<Monitor>,
    reaper: Option<bool>,
    partial_hits: Option<bool>,
}

impl<B: Backend> Builder<B> {
    pub(crate) fn new(backend: B) -> Self {
        Self {
            backend,
            settings: Settings::default(),
            alignment: None,
            may_merge: true,
            peer_end: None,
            monitor: None,
            reaper: None,
            partial_hits: None,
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

    /// Whether registrations with remote access are cached too. The default is
    /// `UMMUNOTIFY_REMOTE_KEYS`, or else off.
    ///
    /// A key then stays valid after its last handle, even if the memory is freed and reused, and can
    /// open more pages and rights than its get asked for. Turn it on only if you trust your peers.
    pub fn remote_keys(mut self, are_cached: bool) -> Self {
        self.settings.remote_keys = Some((are_cached, "remote_keys"));
        self
    }

    /// Whether memory from `cudaMalloc` or `hipMalloc` is cached too. The default is
    /// `UMMUNOTIFY_GPU_MEMORY`, or else off.
    ///
    /// Each hit on it asks the driver for the allocation's buffer id. An idle entry can keep freed GPU
    /// memory alive until the [reaper](Self::reaper) notices, which takes up to a second.
    pub fn gpu_memory(mut self, is_cached: bool) -> Self {
        self.settings.gpu_memory = Some((is_cached, "gpu_memory"));
        self
    }

    /// Whether a get may hit an entry that has more pages than it asked for, which its handle then
    /// keeps pinned. By default it may, unless that could make a later get fail: when the memlock limit
    /// binds, and you have set neither `max_bytes` nor an alignment.
    pub fn partial_hits(mut self, on: bool) -> Self {
        self.partial_hits = Some(on);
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

    /// Whether a thread releases the pins of freed memory while nobody calls the cache. It does by
    /// default, if the backend [allows that](Backend::releases_on_any_thread).
    pub fn reaper(mut self, on: bool) -> Self {
        self.reaper = Some(on);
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

    /// Builds a cache for this thread alone, whose hits are faster.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    pub fn build_local(self) -> Result<LocalCache<B>> {
        self.finish()
    }

    fn finish<S: Sharing>(self) -> Result<Cache<B, S>> {
        let Self {
            backend,
            settings,
            alignment,
            may_merge,
            peer_end,
            monitor,
            reaper,
            partial_hits,
        } = self;
        let is_widened = alignment.is_some_and(|bytes| bytes > memory::page_size());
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

        let has_evictors = !S::IS_LOCAL || process::has_barriers();
        let releases_anywhere = backend.releases_on_any_thread() && has_evictors;
        let rivals =
            Rivals { threads: !releases_anywhere, processes: backend.is_limited_per_user() };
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
        // Tests over simulators run side by side, and must not touch each other's entries.
        let is_a_test = matches!(&basis, Basis::Watched(monitor) if monitor.is_simulated());
        let releases_anywhere = releases_anywhere && (!is_a_test || reaper == Some(true));
        let allows_partial_hits = is_widened
            || partial_hits.unwrap_or_else(|| pool.is_none() || !limits::memlock_binds());
        let config = Config {
            limits: Limits { entries: entries.0, most_bytes: bytes.0, pool, allows_partial_hits },
            alignment: alignment.max(page_size),
            max_len: backend.max_len(),
            max_end: peer_end
                .and_then(|end| end.checked_next_multiple_of(page_size))
                .unwrap_or(usize::MAX),
            is_own_memory,
            may_merge,
            caches_remote_keys: !is_own_memory || is_on(settings.remote_keys).is_some(),
            caches_gpu_memory: is_own_memory && is_on(settings.gpu_memory).is_some(),
            huge_pages: pool.filter(|_| !is_a_test).and_then(|_| HugePages::new()),
            is_local: S::IS_LOCAL,
            releases_anywhere,
            has_a_reaper: reaper.unwrap_or(releases_anywhere) && has_evictors,
            print_stats: is_on(settings.print_stats).is_some(),
            frames: is_on(settings.check_hits)
                .filter(|_| is_own_memory)
                .map(Frames::open)
                .transpose()?,
        };
        if config.print_stats {
            process::report_at_exit();
        }

        let core = Arc::new(Core::new(backend, basis, config)?);
        // SAFETY: The cache's drop ends the membership, and only a get makes entries. Its caller
        // promises not to leak the cache beyond the backend's borrows.
        let membership = unsafe { core.process.join(core.clone()) };
        Ok(Cache { reader: core.reader.clone(), core, membership, sharing: PhantomData })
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

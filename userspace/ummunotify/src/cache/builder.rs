//! Sets a cache up.

use super::{
    ledger::Limits,
    settings::{self, Policy, Settings},
    shared::Shared,
    Cache,
};
use crate::{Backend, Error, Monitor, Reaper, Result};
use std::{os::fd::AsFd, sync::Arc};

type StartReaper<B> = fn(&Arc<Shared<B>>, &Monitor) -> Result<Reaper>;

/// The options of a [`Cache`]. What is set here overrides the environment.
#[must_use]
pub struct Builder<B: Backend> {
    backend: B,
    settings: Settings,
    alignment: usize,
    monitor: Option<Monitor>,
    reaper: Option<StartReaper<B>>,
}

impl<B: Backend> Builder<B> {
    pub(super) fn new(backend: B) -> Self {
        Self {
            backend,
            settings: Settings::default(),
            alignment: 4096,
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

    /// The most bytes to cache. The default is `UMMUNOTIFY_MAX_BYTES`, or else three quarters of
    /// `RLIMIT_MEMLOCK`, up to a quarter of the machine's memory.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = Some((bytes, "max_bytes"));
        self
    }

    /// Widens registrations to multiples of `bytes`: a power of two from 4 KiB to 32 MiB.
    ///
    /// Where the wider range cannot be registered, the exact pages are.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.alignment = bytes;
        self
    }

    /// Whether dropping the cache prints its mode and counts. The default is `UMMUNOTIFY_STATS`.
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

    /// Builds the cache.
    ///
    /// # Errors
    ///
    /// [`Error::BadSetting`]; and under [`Policy::Required`], whatever prevents caching.
    pub fn build(self) -> Result<Cache<B>> {
        let Self { backend, settings, alignment, monitor, reaper } = self;
        if !alignment.is_power_of_two() || !(4 << 10..=32 << 20).contains(&alignment) {
            let expected = "a power of two from 4 KiB to 32 MiB";
            return Err(Error::BadSetting {
                name: "alignment",
                value: alignment.to_string(),
                expected,
            });
        }
        let settings = settings.or_environment()?;
        let (policy, policy_source) = settings.policy.unwrap_or_default();
        let (entries, entries_source) =
            settings.max_entries.unwrap_or((settings::DEFAULT_MAX_ENTRIES, ""));
        let (bytes, bytes_source) =
            settings.max_bytes.unwrap_or_else(|| (settings::default_max_bytes(), "RLIMIT_MEMLOCK"));

        let monitor = if policy == Policy::Off {
            Err(Error::Disabled(policy_source))
        } else if entries == 0 {
            Err(Error::Disabled(entries_source))
        } else if bytes == 0 {
            Err(Error::Disabled(bytes_source))
        } else {
            monitor.map_or_else(Monitor::open, Ok)
        };
        let monitor = if policy == Policy::Required { Ok(monitor?) } else { monitor };

        let shared = Arc::new(Shared::new(backend, monitor, Limits { entries, bytes }, alignment)?);
        let reaper = match (reaper, &shared.monitor) {
            (Some(start), Ok(monitor)) => Some(start(&shared, monitor)?),
            _ => None,
        };
        Ok(Cache { shared, reaper, print_stats: settings.print_stats.is_some_and(|(on, _)| on) })
    }
}

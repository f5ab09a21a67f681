//! Our own cache, under a stack whose cache we have switched off.
//!
//! Like the cache that it replaces, it keeps keys alive after their release, and may give a
//! registration more rights than were asked for.

mod proxy;

use crate::{
    host::Caller,
    instances::Instance,
    pins::{Kind, Owner, OwnerKind, Tracker, Watcher},
    switches,
    verbs::{ffi::*, Pinner, Pinning, Request},
};
use proxy::ProxyBackend;
pub(crate) use proxy::ProxyMr;
use std::{
    ffi::{c_uint, c_void},
    ops::Range,
    os::fd::{AsRawFd, RawFd},
    process, ptr,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering},
};
use ummunotify::{parse_size, Access, Builder, Cache, Error, Mode};
use ummunotify_launch::options::variable;
use ummunotify_report::{
    verdict::{self, Counts},
    PerProcess,
};
use ummunotify_stacks::{Stack, State};

/// The cache for one pinner, protection domain and set of optional flags.
pub(crate) struct Domain {
    /// It is null once the cache has gone.
    pd: AtomicPtr<Pd>,
    pinner: Range<usize>,
    optional: c_uint,
    /// It is null if none could be made.
    cache: AtomicPtr<Cache<ProxyBackend>>,
    /// The cache's own, or -1.
    descriptor: RawFd,
    context: usize,
    /// Every right that has been asked for. With all of them, a buffer that sends and then receives
    /// needs one registration.
    rights: AtomicU32,
    observer: &'static Tracker,
    process: u32,
    next: AtomicPtr<Domain>,
}

/// The open domains. One that is closed leaves the list, but is never freed, since a reader may be
/// passing through it.
static FIRST: AtomicPtr<Domain> = AtomicPtr::new(ptr::null_mut());

/// Held to change the list, or to use the cache of a domain that is not the caller's own.
static CHANGING: PerProcess<()> = PerProcess::new(|| ());

#[inline(always)]
fn all() -> impl Iterator<Item = &'static Domain> {
    // SAFETY: Each link is null, or comes from a box that is never freed.
    let follow = |link: &AtomicPtr<Domain>| unsafe { link.load(Ordering::Acquire).as_ref() };
    let mut link = &FIRST;
    std::iter::from_fn(move || follow(link).inspect(|domain| link = &domain.next))
}

/// Runs `work` with the lock, and with the domains that this process has made.
fn with_ours<R>(work: impl FnOnce(&mut dyn Iterator<Item = &'static Domain>) -> R) -> R {
    let (_alone, me) = (CHANGING.lock(), process::id());
    work(&mut all().filter(|domain| domain.process == me))
}

#[inline(always)]
fn access(flags: c_uint) -> Access {
    let bit = |flag: c_uint, access: Access| if flags & flag == 0 { 0 } else { access.bits() };
    Access::from_bits_retain(
        bit(LOCAL_WRITE, Access::WRITE)
            | bit(REMOTE_READ, Access::REMOTE_READ)
            | bit(REMOTE_WRITE, Access::REMOTE_WRITE)
            | bit(REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    )
}

/// The tracker that watches each entry a second time, to count and report its changes. The domains of one
/// stack share it.
fn observer(name: &str) -> ummunotify::Result<&'static Tracker> {
    static OBSERVERS: PerProcess<Vec<&Tracker>> = PerProcess::new(Vec::new);
    let (watcher, mut all) = (Watcher::open()?, OBSERVERS.lock());
    if let Some(known) = all.iter().find(|it| it.name == name) {
        return Ok(known);
    }
    let is_in_use = Box::new(|record, _| ProxyMr::is_entry_lent(record));
    let kind = Kind { hooks: None, is_in_use: Some(is_in_use), watches_device_memory: true };
    Tracker::on(watcher, name, Counts::of_our_cache().leak(), kind).inspect(|new| all.push(new))
}

/// Gives it the limits that the user has set for the cache that it replaces, unless ours are lower.
fn limited(mut builder: Builder<ProxyBackend>, stack: &Stack) -> Builder<ProxyBackend> {
    let ours = [
        ("UMMUNOTIFY_MAX_BYTES", Builder::max_bytes as fn(_, _) -> _),
        ("UMMUNOTIFY_MAX_ENTRIES", Builder::max_entries),
    ];
    for (theirs, (ours, set)) in stack.limits.into_iter().zip(ours) {
        let ours = variable(ours).and_then(|it| parse_size(&it)).unwrap_or(usize::MAX);
        if let Some(limit) = theirs
            .and_then(switches::users_text)
            .and_then(|it| parse_size(&it))
            .filter(|it| *it < ours)
        {
            builder = set(builder, limit);
        }
    }
    builder
}

impl Domain {
    #[inline(always)]
    pub(crate) fn of(caller: Caller, request: &Request) -> Option<&'static Self> {
        let is_it = |domain: &&Self| {
            domain.pd.load(Ordering::Acquire) == request.pd
                && domain.pinner.contains(&caller)
                && domain.optional == request.access & !RIGHTS
        };
        all().find(is_it).filter(|_| request.can_be_cached())
    }

    /// `reason` says why it replaces the cache of `instance`.
    ///
    /// # Safety
    ///
    /// The request's protection domain must be open.
    pub(crate) unsafe fn new(
        pinner: &Pinner,
        request: &Request,
        instance: &'static Instance,
        reason: &str,
    ) -> Option<&'static Self> {
        let (name, object, optional) =
            (&*instance.name, pinner.object.as_ref()?, request.access & !RIGHTS);
        let observer =
            observer(name).inspect_err(|error| verdict::uncached(name, &error.to_string())).ok()?;
        let purpose = match object.is_the_program() {
            true => Pinning::ToCheck(Owner { name, kind: OwnerKind::OurCache }),
            false => Pinning::ForACache,
        };
        let builder = Cache::builder(ProxyBackend::new(
            request.pd,
            optional,
            &pinner.verbs,
            observer,
            purpose,
        )?);
        let built = limited(builder, instance.stack)
            .remote_keys(true)
            .partial_hits(true)
            .gpu_memory(true)
            .build();
        let cache = built.map_err(|error| error.to_string()).and_then(|cache| match cache.mode() {
            Mode::Cached => Ok(Box::new(cache)),
            Mode::Uncached(reason) => Err(reason.to_string()),
        });
        match &cache {
            Ok(_) => {
                verdict::protected(name, State::Replaced, Some(reason), || observer.counts);
                observer.watcher.start_helper();
            }
            Err(reason) => verdict::uncached(name, reason),
        }
        let _alone = CHANGING.lock();
        let domain = Box::leak(Box::new(Self {
            pd: request.pd.into(),
            pinner: object.span.clone(),
            optional,
            descriptor: cache.as_ref().ok().and_then(|it| it.fd()).map_or(-1, |it| it.as_raw_fd()),
            cache: cache.map_or(ptr::null_mut(), Box::into_raw).into(),
            // SAFETY: Our caller promises that it is open.
            context: unsafe { (*request.pd).context.addr() },
            rights: 0.into(),
            observer,
            process: process::id(),
            next: FIRST.load(Ordering::Relaxed).into(),
        }));
        FIRST.store(domain, Ordering::Release);
        Some(domain)
    }

    /// # Safety
    ///
    /// The caller must be using the protection domain, or hold the lock.
    #[inline(always)]
    unsafe fn cache(&self) -> Option<&Cache<ProxyBackend>> {
        // SAFETY: It is freed only under the lock, once nobody uses its protection domain.
        unsafe { self.cache.load(Ordering::Acquire).as_ref() }
    }

    /// Most hits, and nothing else.
    ///
    /// # Safety
    ///
    /// The caller must be using the protection domain.
    #[inline(always)]
    pub(crate) unsafe fn lend_quickly(&self, request: &Request) -> Option<*mut Mr> {
        let range = request.start..request.start.wrapping_add(request.len);
        // SAFETY: Our caller promises that. The pinner answers for what the device does, as it would with its own cache.
        let handle =
            unsafe { self.cache()?.quick_hit(range, access(request.access).bits().into()) };
        ProxyMr::lend(handle?, request).ok()
    }

    /// Returns `None` if the request had better go straight to libibverbs.
    ///
    /// # Safety
    ///
    /// As for [`Self::lend_quickly`].
    pub(crate) unsafe fn lend(&self, request: &Request) -> Option<*mut Mr> {
        // SAFETY: As above.
        let (cache, asked) = (unsafe { self.cache() }?, request.access & RIGHTS);
        let all = self.rights.fetch_or(asked, Ordering::Relaxed) | asked;
        // SAFETY: As above.
        let get = |rights| unsafe { cache.get(request.range(), access(rights)) }.ok();
        // SAFETY: As above.
        let hit = unsafe { cache.try_get(request.range(), access(asked)) }.ok().flatten();
        // Read-only memory takes only the rights that were asked for.
        let miss = || get(all).or_else(|| (all != asked).then(|| get(asked))?);
        let handle = hit.or_else(|| ProxyMr::is_worth_trying().then(miss)?)?;
        cache.backend().fit_duplicates(|| cache.spare_bytes());
        if !handle.is_cached() && matches!(cache.last_refusal(), Some(Error::LimitReached)) {
            let stats = cache.stats();
            if stats.registrations == stats.refused_watches {
                verdict::uncached(&self.observer.name, &Error::LimitReached.to_string());
            }
        }
        ProxyMr::lend(handle, request)
            .or_else(|handle| {
                cache.backend().lend_a_duplicate(handle, request, cache.spare_bytes())
            })
            .ok()
    }
}

/// Those of the device that our caches have open. A forked child has its parent's too.
pub(crate) fn descriptors() -> Vec<RawFd> {
    all().map(|domain| domain.descriptor).collect()
}

/// Releases every pin that nobody is using. Returns whether we have a cache at all.
pub(crate) fn shed() -> bool {
    with_ours(|ours| {
        let shed = |cache: &Cache<ProxyBackend>| {
            cache.backend().fit_duplicates(|| 0);
            let _ = cache.flush();
        };
        // SAFETY: We hold the lock.
        ours.filter_map(|domain| unsafe { domain.cache() }).map(shed).count() > 0
    })
}

/// Ends the caches for whose protection domain and device context `is_closing` holds.
///
/// # Safety
///
/// Nobody may be registering memory in those.
pub(crate) unsafe fn close(is_closing: impl Fn(*mut Pd, *mut c_void) -> bool) {
    with_ours(|ours| {
        for domain in ours.filter(|it| is_closing(it.pd.load(Ordering::Relaxed), it.context as _)) {
            domain.pd.store(ptr::null_mut(), Ordering::Release);
            let links = [&FIRST].into_iter().chain(all().map(|other| &other.next));
            for link in links.filter(|link| ptr::eq(link.load(Ordering::Relaxed), domain)) {
                link.store(domain.next.load(Ordering::Relaxed), Ordering::Release);
            }
            let cache = domain.cache.swap(ptr::null_mut(), Ordering::AcqRel);
            if !cache.is_null() {
                // SAFETY: It comes from a box, and our caller promises that nobody is using it.
                domain.observer.counts.note_hits(unsafe { Box::from_raw(cache) }.stats().hits);
            }
        }
    });
}

/// Gives the verdict the counts of the caches that are still open, as the process ends.
pub(crate) fn add_up() {
    with_ours(|ours| {
        for domain in ours {
            // SAFETY: We hold the lock.
            unsafe { domain.cache() }
                .inspect(|cache| domain.observer.counts.note_hits(cache.stats().hits));
        }
    });
}

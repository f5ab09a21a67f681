//! Our own cache, under a stack whose cache we have switched off.
//!
//! Like the cache that it replaces, it keeps keys alive after their release, and may give a
//! registration more rights than were asked for.

use super::{
    ffi::*,
    loans::{Lender, Loan},
    pinners::Pinner,
    Pinning, Request,
};
use crate::{
    host::Caller,
    watch::{Guard, Owner, OwnerKind},
};
use std::{
    ffi::{c_uint, c_void},
    ops::Range,
    os::fd::{AsRawFd, RawFd},
    process, ptr,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering},
};
use ummunotify::{Access, Cache, Error, Mode};
use ummunotify_stacks::{
    report::Holder,
    verdict::{self, Counts},
    PerProcess,
};

/// The cache for one pinner, protection domain and set of optional flags.
pub(super) struct Domain {
    /// It is null once the cache has gone.
    pd: AtomicPtr<Pd>,
    pinner: Range<usize>,
    optional: c_uint,
    /// It is null if none could be made.
    cache: AtomicPtr<Cache<Lender>>,
    /// The cache's own, or -1.
    descriptor: RawFd,
    context: usize,
    /// Every right that has been asked for. With all of them, a buffer that sends and then receives
    /// needs one registration.
    rights: AtomicU32,
    name: &'static str,
    counts: &'static Counts,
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

impl Domain {
    #[inline(always)]
    pub(super) fn of(caller: Caller, request: &Request) -> Option<&'static Self> {
        let is_it = |domain: &&Self| {
            domain.pd.load(Ordering::Acquire) == request.pd
                && domain.pinner.contains(&caller)
                && domain.optional == request.access & !RIGHTS
        };
        all().find(is_it).filter(|_| request.can_be_cached())
    }

    /// `name` is that of the cache that it replaces, and `reason` says why it does.
    pub(super) fn new(
        pinner: &Pinner,
        request: &Request,
        name: &'static str,
        reason: &str,
    ) -> Option<&'static Self> {
        let (span, optional) = (pinner.object.as_ref()?.span.clone(), request.access & !RIGHTS);
        let onlooker = verdict::is_recording().then(|| Guard::onlooker(name, Holder::Cache));
        let purpose = match pinner.object.as_ref()?.is_the_program() {
            true => Pinning::ToCheck(Owner { name, kind: OwnerKind::OurCache }),
            false => Pinning::ForACache,
        };
        let lender = Lender::new(request.pd, optional, &pinner.verbs, onlooker.flatten(), purpose)?;
        let built = Cache::builder(lender)
            .remote_keys(true)
            .partial_hits(true)
            .build()
            .map_err(|error| error.to_string());
        let cache = built.and_then(|cache| match cache.mode() {
            Mode::Cached => Ok(Box::new(cache)),
            Mode::Uncached(reason) => Err(reason.to_string()),
        });
        let counts = match &cache {
            Ok(_) => verdict::replaced(name, reason),
            Err(reason) => {
                verdict::uncached(name, reason);
                Box::leak(Box::default())
            }
        };
        let _alone = CHANGING.lock();
        let domain = Box::leak(Box::new(Self {
            pd: request.pd.into(),
            pinner: span,
            optional,
            descriptor: cache.as_ref().ok().and_then(|it| it.fd()).map_or(-1, |it| it.as_raw_fd()),
            cache: cache.map_or(ptr::null_mut(), Box::into_raw).into(),
            // SAFETY: The pinner is using the protection domain.
            context: unsafe { (*request.pd).context.addr() },
            rights: 0.into(),
            name,
            counts,
            process: process::id(),
            next: FIRST.load(Ordering::Relaxed).into(),
        }));
        FIRST.store(domain, Ordering::Release);
        Some(domain)
    }

    /// The caller must be using the protection domain, or hold the lock.
    #[inline(always)]
    fn cache(&self) -> Option<&Cache<Lender>> {
        // SAFETY: It is freed only under the lock, once nobody uses its protection domain.
        unsafe { self.cache.load(Ordering::Acquire).as_ref() }
    }

    /// Most hits, and nothing else.
    #[inline(always)]
    pub(super) fn lend_quickly(&self, request: &Request) -> Option<*mut Mr> {
        let range = request.start..request.start.wrapping_add(request.len);
        // SAFETY: The pinner answers for what the device does, as it would with its own cache.
        let handle =
            unsafe { self.cache()?.quick_hit(range, access(request.access).bits().into()) };
        Loan::lend(handle?, request).ok()
    }

    /// Returns `None` if the request had better go straight to libibverbs.
    pub(super) fn lend(&self, request: &Request) -> Option<*mut Mr> {
        let (cache, asked) = (self.cache()?, request.access & RIGHTS);
        let all = self.rights.fetch_or(asked, Ordering::Relaxed) | asked;
        // SAFETY: As above.
        let get = |rights| unsafe { cache.get(request.range(), access(rights)) }.ok();
        // SAFETY: As above.
        let hit = cache.drain().ok().and_then(|()| unsafe {
            cache.quick_hit(request.range(), access(asked).bits().into())
        });
        // Read-only memory takes only the rights that were asked for.
        let miss = || get(all).or_else(|| (all != asked).then(|| get(asked))?);
        let handle = hit.or_else(|| Loan::is_worth_trying().then(miss)?)?;
        cache.backend().fit_twins(|| cache.spare_bytes());
        if !handle.is_cached() && matches!(cache.last_refusal(), Some(Error::LimitReached)) {
            let stats = cache.stats();
            if stats.registrations == stats.refused_watches {
                verdict::uncached(self.name, &Error::LimitReached.to_string());
            }
        }
        Loan::lend(handle, request)
            .or_else(|handle| cache.backend().lend_a_twin(handle, request, cache.spare_bytes()))
            .ok()
    }
}

/// Those of the device that our caches have open. A forked child has its parent's too.
pub(crate) fn cache_descriptors() -> Vec<RawFd> {
    all().map(|domain| domain.descriptor).collect()
}

/// Releases every pin that nobody is using. Returns whether we have a cache at all.
pub(super) fn shed() -> bool {
    with_ours(|ours| {
        let shed = |cache: &Cache<Lender>| {
            cache.backend().fit_twins(|| 0);
            let _ = cache.flush();
        };
        ours.filter_map(Domain::cache).map(shed).count() > 0
    })
}

/// Ends the caches for whose protection domain and device context `is_closing` holds.
///
/// # Safety
///
/// Nobody may be registering memory in those.
pub(super) unsafe fn close(is_closing: impl Fn(*mut Pd, *mut c_void) -> bool) {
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
                domain.counts.add(&unsafe { Box::from_raw(cache) }.stats());
            }
        }
    });
}

/// Gives the verdict the counts of the caches that are still open, as the process ends.
pub(crate) fn add_up() {
    with_ours(|ours| {
        ours.for_each(|domain| domain.cache().iter().for_each(|it| domain.counts.add(&it.stats())));
    });
}

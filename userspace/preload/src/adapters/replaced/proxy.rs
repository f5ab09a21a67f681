//! What a replaced stack gets in place of a registration: a copy of a cached one's `ibv_mr`, with
//! the address and the length that it asked for.
//!
//! No key is lent twice at once, since rxm and efa index their live registrations by key. A request
//! for an entry that is lent gets a *duplicate*: one more registration of the same pages, which
//! goes when that entry does. Duplicates take only the part of the cache's budget that its entries leave.

use crate::{
    host::{lock, preserving_thread_state},
    pins::Tracker,
    verbs::{self, ffi::*, pinning, Pinning, Request},
};
use rustc_hash::FxHashMap;
use std::{
    cell::UnsafeCell,
    ffi::c_uint,
    io,
    mem::MaybeUninit,
    ops::Range,
    ptr::{self, NonNull},
    sync::{
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering},
        Arc, Mutex,
    },
};
use ummunotify::{Access, Backend, Handle};
use ummunotify_report::PerProcess;

/// The most registrations in all of our caches. Beyond it they evict.
const MOST_PROXIES: usize = 1 << 15;

/// When every proxy is out, a miss that fails is followed by this many that do not try.
const PAUSE: usize = 4096;

/// The most duplicates of one entry. A bandwidth test has 64 sends from one buffer under way.
const MOST_DUPLICATES: usize = 256;

#[repr(C)]
pub(crate) struct ProxyMr {
    /// What the borrower sees.
    mr: UnsafeCell<Mr>,
    /// The borrower's reference to the entry.
    handle: UnsafeCell<Option<NonNull<()>>>,
    /// Whoever sets it has the other fields to themselves.
    is_lent: AtomicBool,
    lent_duplicates: AtomicUsize,
}

/// Every proxy is in one array, so that its address tells it from a real registration.
static ARRAY: AtomicPtr<ProxyMr> = AtomicPtr::new(ptr::null_mut());

/// How many of its elements have ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

/// Those that are free again.
static FREE: PerProcess<Vec<usize>> = PerProcess::new(Vec::new);

/// What is left of a [`PAUSE`].
static PAUSED_FOR: AtomicUsize = AtomicUsize::new(0);

impl ProxyMr {
    #[inline(always)]
    pub(crate) fn is_one(mr: *mut Mr) -> bool {
        let array = ARRAY.load(Ordering::Relaxed);
        mr.addr().wrapping_sub(array.addr()) < MOST_PROXIES * size_of::<Self>() && !array.is_null()
    }

    /// Whether the entry whose proxy is at `address` is lent, or one of its duplicates.
    pub(super) fn is_entry_lent(address: usize) -> bool {
        // SAFETY: The observer's records are the addresses of proxies, which are never freed.
        let proxy = unsafe { &*(address as *const Self) };
        proxy.is_lent.load(Ordering::Relaxed) || proxy.lent_duplicates.load(Ordering::Relaxed) != 0
    }

    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    fn free(&self) {
        FREE.lock()
            .push((self.address() - ARRAY.load(Ordering::Relaxed).addr()) / size_of::<Self>());
    }

    /// Whether a miss may get a proxy. If it cannot, the cache searches all of its entries for an idle one.
    pub(super) fn is_worth_trying() -> bool {
        let shorten = |left: usize| left.checked_sub(1);
        PAUSED_FOR.fetch_update(Ordering::Relaxed, Ordering::Relaxed, shorten).is_err()
    }

    /// It stands for no registration yet.
    fn new() -> Option<&'static Self> {
        let mut free = FREE.lock();
        if ARRAY.load(Ordering::Relaxed).is_null() {
            let array: &mut [MaybeUninit<Self>] = Box::leak(Box::new_uninit_slice(MOST_PROXIES));
            ARRAY.store(array.as_mut_ptr().cast(), Ordering::Relaxed);
        }
        let next = |used| (used < MOST_PROXIES).then_some(used + 1);
        let index = free
            .pop()
            .or_else(|| USED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok());
        PAUSED_FOR.store(if index.is_some() { 0 } else { PAUSE }, Ordering::Relaxed);
        let index = index?;
        // SAFETY: The index is within the array, nobody else has that element, and zeros are a valid proxy.
        unsafe {
            let proxy = ARRAY.load(Ordering::Relaxed).add(index);
            proxy.write_bytes(0, 1);
            Some(&*proxy)
        }
    }

    /// Lends the entry's own registration, or gives the handle back if that is lent already.
    #[inline(always)]
    pub(super) fn lend(
        handle: Handle<ProxyBackend>,
        request: &Request,
    ) -> Result<*mut Mr, Handle<ProxyBackend>> {
        let proxy = handle.pin.proxy;
        proxy.take(handle, request)
    }

    #[inline(always)]
    fn take(
        &self,
        handle: Handle<ProxyBackend>,
        request: &Request,
    ) -> Result<*mut Mr, Handle<ProxyBackend>> {
        if self.is_lent.swap(true, Ordering::Acquire) {
            return Err(handle);
        }
        // SAFETY: We have just set `is_lent`.
        unsafe {
            ((*self.mr.get()).start, (*self.mr.get()).len) = (request.start, request.len);
            *self.handle.get() = Some(Handle::into_raw(handle));
        }
        Ok(self.mr.get())
    }

    /// # Safety
    ///
    /// It must [be one](Self::is_one). The caller must be its borrower, and must not use it again.
    #[inline(always)]
    pub(crate) unsafe fn give_back(mr: *mut Mr) {
        // SAFETY: It is still lent, and `take` made the pointer from such a handle.
        let (proxy, handle) = unsafe {
            let proxy = &*mr.cast::<Self>();
            (proxy, (*proxy.handle.get()).take().map(|it| Handle::<ProxyBackend>::from_raw(it)))
        };
        if let Some(original) =
            handle.as_ref().map(|it| it.pin.proxy).filter(|it| !ptr::eq(*it, proxy))
        {
            original.lent_duplicates.fetch_sub(1, Ordering::Relaxed);
        }
        proxy.is_lent.store(false, Ordering::Release);
        drop(handle);
    }

    fn take_as_a_duplicate(
        &self,
        handle: Handle<ProxyBackend>,
        request: &Request,
    ) -> Result<*mut Mr, Handle<ProxyBackend>> {
        let original = handle.pin.proxy;
        self.take(handle, request)
            .inspect(|_| _ = original.lent_duplicates.fetch_add(1, Ordering::Relaxed))
    }
}

/// A real registration, and its proxy.
struct Pin {
    proxy: &'static ProxyMr,
    real: NonNull<Mr>,
    range: Range<usize>,
    deregister: DeregMr,
}

// SAFETY: libibverbs lets any thread use a memory region, and `is_lent` guards the proxy.
unsafe impl Send for Pin {}
// SAFETY: As above.
unsafe impl Sync for Pin {}

impl Pin {
    fn is_idle(&self) -> bool {
        !self.proxy.is_lent.load(Ordering::Acquire)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: It is ours, and is not used again.
        preserving_thread_state(|| unsafe { (self.deregister)(self.real.as_ptr()) });
        self.proxy.free();
    }
}

#[derive(Default)]
struct Duplicates {
    /// Those of each entry, by the address of its own proxy, and which of them to try first.
    of: FxHashMap<usize, (Vec<Pin>, usize)>,
    bytes: usize,
}

impl Duplicates {
    /// Returns `pins`, which the caller drops without the lock.
    fn without(&mut self, pins: Vec<Pin>) -> Vec<Pin> {
        self.bytes -= pins.iter().map(|pin| pin.range.len()).sum::<usize>();
        pins
    }
}

/// A cache's entry.
pub(super) struct Region {
    pin: Pin,
    duplicates: Arc<Mutex<Duplicates>>,
    observer: &'static Tracker,
}

impl Drop for Region {
    /// Each duplicate that is lent holds the entry, so none is.
    fn drop(&mut self) {
        let mut all = lock(&self.duplicates);
        let its = all.of.remove(&self.pin.proxy.address()).map(|(its, _)| all.without(its));
        drop((all, its));
        preserving_thread_state(|| {
            // Our cache may have heard of a change before the observer has.
            drop(self.observer.watcher.drained());
            self.observer.unpinned(self.pin.proxy.address());
        });
    }
}

/// Registers memory in a protection domain of a replaced stack's.
pub(super) struct ProxyBackend {
    pd: usize,
    optional: c_uint,
    register: RegMr,
    deregister: DeregMr,
    duplicates: Arc<Mutex<Duplicates>>,
    observer: &'static Tracker,
    purpose: Pinning,
}

impl ProxyBackend {
    pub(super) fn new(
        pd: *mut Pd,
        optional: c_uint,
        verbs: &Verbs,
        observer: &'static Tracker,
        purpose: Pinning,
    ) -> Option<Self> {
        let (register, deregister) = (verbs.reg_mr?, verbs.dereg_mr?);
        Some(Self {
            pd: pd as usize,
            optional,
            register,
            deregister,
            duplicates: Arc::default(),
            observer,
            purpose,
        })
    }

    /// `observer` is for an entry, and not for a duplicate.
    fn pin(
        &self,
        range: Range<usize>,
        access: Access,
        observer: Option<&'static Tracker>,
    ) -> io::Result<Pin> {
        let flags = ummunotify::backend::raw_verbs::flags(access) | self.optional;
        let proxy = ProxyMr::new().ok_or(io::ErrorKind::OutOfMemory)?;
        let pin = || {
            verbs::is_for_a_tracker(flags);
            // SAFETY: The cache ends before the protection domain does.
            let (real, _) = pinning(self.purpose, || unsafe {
                (self.register)(self.pd as _, range.start, range.len(), flags)
            });
            NonNull::new(real).ok_or_else(io::Error::last_os_error)
        };
        let real = match observer {
            Some(tracker) => tracker.around_pin(proxy.address(), range.clone(), pin, Result::is_ok),
            None => pin(),
        };
        let real = real.inspect_err(|_| proxy.free())?;
        // SAFETY: Both are new, and ours alone.
        unsafe { *proxy.mr.get() = real.read() };
        Ok(Pin { proxy, real, range, deregister: self.deregister })
    }

    /// A duplicate is pinned while the entry's watch is in place, so it is at least as fresh. All duplicates
    /// together may have `most_bytes`.
    pub(super) fn lend_a_duplicate(
        &self,
        handle: Handle<Self>,
        request: &Request,
        most_bytes: usize,
    ) -> Result<*mut Mr, Handle<Self>> {
        let (key, wanted, mut all) =
            (handle.pin.proxy.address(), request.range(), lock(&self.duplicates));
        let is_over_budget = all.bytes + wanted.len() > most_bytes;
        let (duplicates, next) = all.of.entry(key).or_default();
        for at in (*next..duplicates.len()).chain(0..duplicates.len().min(*next)) {
            let Pin { proxy, range, .. } = &duplicates[at];
            if range.start <= wanted.start && wanted.end <= range.end && duplicates[at].is_idle() {
                *next = at + 1;
                return proxy.take_as_a_duplicate(handle, request);
            }
        }
        let is_full = duplicates.len() >= MOST_DUPLICATES;
        let idle = duplicates.iter().position(Pin::is_idle).filter(|_| is_full || is_over_budget);
        let evicted = Vec::from_iter(idle.map(|at| duplicates.remove(at)));
        let evicted = all.without(evicted);
        let has_room = (!is_full || idle.is_some()) && all.bytes + wanted.len() <= most_bytes;
        drop((all, evicted));
        let pin = has_room.then(|| self.pin(wanted, handle.registered_access(), None));
        let Some(Ok(pin)) = pin else { return Err(handle) };
        let (lent, mut all) =
            (pin.proxy.take_as_a_duplicate(handle, request), lock(&self.duplicates));
        all.bytes += pin.range.len();
        all.of.entry(key).or_default().0.push(pin);
        lent
    }

    /// Releases the idle duplicates, if all duplicates have more than `most_bytes`.
    pub(super) fn fit_duplicates(&self, most_bytes: impl FnOnce() -> usize) {
        let bytes = lock(&self.duplicates).bytes;
        if bytes == 0 || bytes <= most_bytes() {
            return;
        }
        let (mut all, mut idle) = (lock(&self.duplicates), Vec::new());
        for (duplicates, _) in all.of.values_mut() {
            let (gone, lent): (Vec<_>, _) =
                std::mem::take(duplicates).into_iter().partition(Pin::is_idle);
            idle.extend(gone);
            *duplicates = lent;
        }
        let idle = all.without(idle);
        drop((all, idle));
    }
}

impl Backend for ProxyBackend {
    type Region = Region;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        let pin = self.pin(range, access, Some(self.observer))?;
        Ok(Region { pin, duplicates: self.duplicates.clone(), observer: self.observer })
    }

    fn hides_pages_from_children(&self) -> bool {
        verbs::at_fork().contains(&verbs::AtFork::Hidden)
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

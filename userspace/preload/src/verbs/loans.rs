//! What a replaced stack gets in place of a registration: a copy of a cached one's `ibv_mr`, with
//! the address and the length that it asked for.
//!
//! No key is lent twice at once, since rxm and efa index their live registrations by key. A request
//! for an entry that is out on loan gets a *twin*: one more registration of the same pages, which
//! goes when that entry does. Twins take only the part of the cache's budget that its entries leave.

use super::{ffi::*, pinning, Pinning, Request};
use crate::{
    host::{lock, politely},
    watch::{self, Guard},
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
use ummunotify_stacks::PerProcess;

/// The most registrations in all of our caches. Beyond it they evict.
const LOANS: usize = 1 << 15;

/// When every loan is out, a miss that fails is followed by this many that do not try.
const PAUSE: usize = 4096;

/// The most twins of one entry. A bandwidth test has 64 sends from one buffer under way.
const MOST_TWINS: usize = 256;

#[repr(C)]
pub(super) struct Loan {
    /// What the borrower sees.
    mr: UnsafeCell<Mr>,
    /// The borrower's reference to the entry.
    handle: UnsafeCell<Option<NonNull<()>>>,
    /// Whoever sets it has the other fields to themselves.
    is_lent: AtomicBool,
}

/// Every loan is in one array, so that its address tells it from a real registration.
static ARRAY: AtomicPtr<Loan> = AtomicPtr::new(ptr::null_mut());

/// How many of its elements have ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

/// Those that are free again.
static FREE: PerProcess<Vec<usize>> = PerProcess::new(Vec::new);

/// What is left of a [`PAUSE`].
static PAUSED_FOR: AtomicUsize = AtomicUsize::new(0);

impl Loan {
    #[inline(always)]
    pub(super) fn of(mr: *mut Mr) -> Option<&'static Self> {
        let array = ARRAY.load(Ordering::Relaxed);
        let is_ours = mr.addr().wrapping_sub(array.addr()) < LOANS * size_of::<Self>();
        // SAFETY: We hand out only pointers to loans, which are never freed.
        (is_ours && !array.is_null()).then(|| unsafe { &*mr.cast() })
    }

    /// Whether a miss may get a loan. If it cannot, the cache searches all of its entries for an idle one.
    pub(super) fn is_worth_trying() -> bool {
        let shorten = |left: usize| left.checked_sub(1);
        PAUSED_FOR.fetch_update(Ordering::Relaxed, Ordering::Relaxed, shorten).is_err()
    }

    fn new(mr: Mr) -> Option<&'static Self> {
        let mut free = FREE.lock();
        if ARRAY.load(Ordering::Relaxed).is_null() {
            let array: &mut [MaybeUninit<Self>] = Box::leak(Box::new_uninit_slice(LOANS));
            ARRAY.store(array.as_mut_ptr().cast(), Ordering::Relaxed);
        }
        let next = |used| (used < LOANS).then_some(used + 1);
        let index = free
            .pop()
            .or_else(|| USED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok());
        PAUSED_FOR.store(if index.is_some() { 0 } else { PAUSE }, Ordering::Relaxed);
        let index = index?;
        // SAFETY: The index is within the array, and nobody else has that element.
        unsafe {
            let loan = ARRAY.load(Ordering::Relaxed).add(index);
            loan.write(Self { mr: mr.into(), handle: None.into(), is_lent: false.into() });
            Some(&*loan)
        }
    }

    /// Lends the entry's own registration, or gives the handle back if that is out on loan.
    #[inline(always)]
    pub(super) fn lend(
        handle: Handle<Lender>,
        request: &Request,
    ) -> Result<*mut Mr, Handle<Lender>> {
        let loan = handle.pin.loan;
        loan.take(handle, request)
    }

    #[inline(always)]
    fn take(&self, handle: Handle<Lender>, request: &Request) -> Result<*mut Mr, Handle<Lender>> {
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
    /// The caller must be its borrower, and must not use it again.
    #[inline(always)]
    pub(super) unsafe fn give_back(&self) {
        // SAFETY: It is still lent, and `take` made the pointer from such a handle.
        let handle =
            unsafe { (*self.handle.get()).take().map(|it| Handle::<Lender>::from_raw(it)) };
        self.is_lent.store(false, Ordering::Release);
        drop(handle);
    }
}

/// A real registration, and its loan.
struct Pin {
    loan: &'static Loan,
    real: NonNull<Mr>,
    range: Range<usize>,
    deregister: DeregMr,
}

// SAFETY: libibverbs lets any thread use a memory region, and `is_lent` guards the loan.
unsafe impl Send for Pin {}
// SAFETY: As above.
unsafe impl Sync for Pin {}

impl Pin {
    fn is_idle(&self) -> bool {
        !self.loan.is_lent.load(Ordering::Acquire)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: It is ours, and is not used again.
        politely(|| unsafe { (self.deregister)(self.real.as_ptr()) });
        let offset = ptr::from_ref(self.loan).addr() - ARRAY.load(Ordering::Relaxed).addr();
        FREE.lock().push(offset / size_of::<Loan>());
    }
}

#[derive(Default)]
struct Twins {
    /// Those of each entry, by the address of its own loan, and which of them to try first.
    of: FxHashMap<usize, (Vec<Pin>, usize)>,
    bytes: usize,
}

impl Twins {
    /// Returns `pins`, which the caller drops without the lock.
    fn without(&mut self, pins: Vec<Pin>) -> Vec<Pin> {
        self.bytes -= pins.iter().map(|pin| pin.range.len()).sum::<usize>();
        pins
    }
}

/// A cache's entry.
pub(super) struct Region {
    pin: Pin,
    twins: Arc<Mutex<Twins>>,
    /// The lender's onlooker, and what that calls this entry.
    onlooker: Option<(&'static Guard, usize)>,
}

impl Region {
    fn key(&self) -> usize {
        ptr::from_ref(self.pin.loan).addr()
    }
}

impl Drop for Region {
    /// Each twin that is lent holds the entry, so none is.
    fn drop(&mut self) {
        let mut all = lock(&self.twins);
        let its = all.of.remove(&self.key()).map(|(its, _)| all.without(its));
        drop((all, its));
        self.onlooker.inspect(|(guard, record)| politely(|| guard.let_go((*record, 0))));
    }
}

/// Registers memory in a protection domain of a replaced stack's.
pub(super) struct Lender {
    pd: usize,
    optional: c_uint,
    register: RegMr,
    deregister: DeregMr,
    twins: Arc<Mutex<Twins>>,
    /// Watches each entry a second time, for the report's list of misses.
    onlooker: Option<&'static Guard>,
    purpose: Pinning,
}

impl Lender {
    pub(super) fn new(
        pd: *mut Pd,
        optional: c_uint,
        verbs: &Verbs,
        onlooker: Option<&'static Guard>,
        purpose: Pinning,
    ) -> Option<Self> {
        let (register, deregister) = (verbs.reg_mr?, verbs.dereg_mr?);
        Some(Self {
            pd: pd as usize,
            optional,
            register,
            deregister,
            twins: Arc::default(),
            onlooker,
            purpose,
        })
    }

    fn pin(&self, range: Range<usize>, access: Access) -> io::Result<Pin> {
        let flags = ummunotify::backend::raw_verbs::flags(access) | self.optional;
        // SAFETY: The cache ends before the protection domain does.
        let pin = || unsafe { (self.register)(self.pd as _, range.start, range.len(), flags) };
        let (real, _) = pinning(self.purpose, pin);
        let real = NonNull::new(real).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: It has just been made, and is ours.
        let Some(loan) = Loan::new(unsafe { real.read() }) else {
            // SAFETY: As above.
            unsafe { (self.deregister)(real.as_ptr()) };
            return Err(io::ErrorKind::OutOfMemory.into());
        };
        Ok(Pin { loan, real, range, deregister: self.deregister })
    }

    /// A twin is pinned while the entry's watch is in place, so it is at least as fresh. All twins
    /// together may have `most_bytes`.
    pub(super) fn lend_a_twin(
        &self,
        handle: Handle<Self>,
        request: &Request,
        most_bytes: usize,
    ) -> Result<*mut Mr, Handle<Self>> {
        let (key, wanted, mut all) = (handle.key(), request.range(), lock(&self.twins));
        let is_over_budget = all.bytes + wanted.len() > most_bytes;
        let (twins, next) = all.of.entry(key).or_default();
        for at in (*next..twins.len()).chain(0..twins.len().min(*next)) {
            let Pin { loan, range, .. } = &twins[at];
            if range.start <= wanted.start && wanted.end <= range.end && twins[at].is_idle() {
                *next = at + 1;
                return loan.take(handle, request);
            }
        }
        let is_full = twins.len() >= MOST_TWINS;
        let idle = twins.iter().position(Pin::is_idle).filter(|_| is_full || is_over_budget);
        let evicted = Vec::from_iter(idle.map(|at| twins.remove(at)));
        let evicted = all.without(evicted);
        let has_room = (!is_full || idle.is_some()) && all.bytes + wanted.len() <= most_bytes;
        drop((all, evicted));
        let pin = has_room.then(|| self.pin(wanted, handle.registered_access()));
        let Some(Ok(pin)) = pin else { return Err(handle) };
        let (lent, mut all) = (pin.loan.take(handle, request), lock(&self.twins));
        all.bytes += pin.range.len();
        all.of.entry(key).or_default().0.push(pin);
        lent
    }

    /// Releases the idle twins, if all twins have more than `most_bytes`.
    pub(super) fn fit_twins(&self, most_bytes: impl FnOnce() -> usize) {
        let bytes = lock(&self.twins).bytes;
        if bytes == 0 || bytes <= most_bytes() {
            return;
        }
        let (mut all, mut idle) = (lock(&self.twins), Vec::new());
        for (twins, _) in all.of.values_mut() {
            let (gone, lent): (Vec<_>, _) =
                std::mem::take(twins).into_iter().partition(Pin::is_idle);
            idle.extend(gone);
            *twins = lent;
        }
        let idle = all.without(idle);
        drop((all, idle));
    }
}

impl Backend for Lender {
    type Region = Region;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        static RECORDS: AtomicUsize = AtomicUsize::new(0);
        let onlooker = self.onlooker.map(|guard| (guard, RECORDS.fetch_add(1, Ordering::Relaxed)));
        let pin = match onlooker {
            None => self.pin(range, access),
            Some((guard, record)) => {
                let pin = || (watch::is_for_a_guard(false), self.pin(range.clone(), access)).1;
                guard.around_pin(record, range.clone(), pin, Result::is_ok)
            }
        };
        Ok(Region { pin: pin?, twins: self.twins.clone(), onlooker })
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

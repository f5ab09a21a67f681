//! What a replaced stack gets in place of a registration: a copy of a cached one's `ibv_mr`, with
//! the address and the length that it asked for.
//!
//! No key is lent twice at once, since rxm and efa index their live registrations by key. A request
//! for an entry that is out on loan gets a *twin*: one more registration of the same pages, which
//! goes when that entry does.

use super::{ffi::*, pinning, Request};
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

/// The most registrations in all of our caches. Beyond it they evict.
const LOANS: usize = 1 << 15;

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

/// How many of its elements have ever been used, and those that are free again.
static UNUSED: Mutex<(usize, Vec<usize>)> = Mutex::new((0, Vec::new()));

impl Loan {
    #[inline(always)]
    pub(super) fn of(mr: *mut Mr) -> Option<&'static Self> {
        let array = ARRAY.load(Ordering::Relaxed);
        let is_ours = mr.addr().wrapping_sub(array.addr()) < LOANS * size_of::<Self>();
        // SAFETY: We hand out only pointers to loans, which are never freed.
        (is_ours && !array.is_null()).then(|| unsafe { &*mr.cast() })
    }

    fn new(mr: Mr) -> Option<&'static Self> {
        let (used, free) = &mut *lock(&UNUSED);
        if *used == 0 {
            let array: &mut [MaybeUninit<Self>] = Box::leak(Box::new_uninit_slice(LOANS));
            ARRAY.store(array.as_mut_ptr().cast(), Ordering::Relaxed);
        }
        let index =
            free.pop().or_else(|| (*used < LOANS).then(|| std::mem::replace(used, *used + 1)))?;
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
        lock(&UNUSED).1.push(offset / size_of::<Loan>());
    }
}

/// The twins of each entry, by the address of its own loan, and which of them to try first.
type Twins = Mutex<FxHashMap<usize, (Vec<Pin>, usize)>>;

/// A cache's entry.
pub(super) struct Region {
    pin: Pin,
    twins: Arc<Twins>,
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
        let twins = lock(&self.twins).remove(&self.key());
        drop(twins);
        self.onlooker.inspect(|(guard, record)| politely(|| guard.let_go((*record, 0))));
    }
}

/// Registers memory in a protection domain of a replaced stack's.
pub(super) struct Lender {
    pd: usize,
    optional: c_uint,
    register: RegMr,
    deregister: DeregMr,
    twins: Arc<Twins>,
    /// Watches each entry a second time, for the report's list of misses.
    onlooker: Option<&'static Guard>,
}

impl Lender {
    pub(super) fn new(
        pd: *mut Pd,
        optional: c_uint,
        verbs: &Verbs,
        onlooker: Option<&'static Guard>,
    ) -> Option<Self> {
        let (register, deregister) = (verbs.reg_mr?, verbs.dereg_mr?);
        Some(Self {
            pd: pd as usize,
            optional,
            register,
            deregister,
            twins: Arc::default(),
            onlooker,
        })
    }

    fn pin(&self, range: Range<usize>, access: Access) -> io::Result<Pin> {
        let flags = ummunotify::backend::raw_verbs::flags(access) | self.optional;
        let real =
            // SAFETY: The cache ends before the protection domain does.
            pinning(|| unsafe { (self.register)(self.pd as _, range.start, range.len(), flags) });
        let real = NonNull::new(real).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: It has just been made, and is ours.
        let Some(loan) = Loan::new(unsafe { real.read() }) else {
            // SAFETY: As above.
            unsafe { (self.deregister)(real.as_ptr()) };
            return Err(io::ErrorKind::OutOfMemory.into());
        };
        Ok(Pin { loan, real, range, deregister: self.deregister })
    }

    /// A twin is pinned while the entry's watch is in place, so it is at least as fresh.
    pub(super) fn lend_a_twin(
        &self,
        handle: Handle<Self>,
        request: &Request,
    ) -> Result<*mut Mr, Handle<Self>> {
        let (key, wanted) = (handle.key(), request.range());
        if let Some((twins, next)) = lock(&self.twins).get_mut(&key) {
            for at in (*next..twins.len()).chain(0..twins.len().min(*next)) {
                let Pin { loan, range, .. } = &twins[at];
                if range.start <= wanted.start && wanted.end <= range.end && twins[at].is_idle() {
                    *next = at + 1;
                    return loan.take(handle, request);
                }
            }
        }
        let Ok(pin) = self.pin(wanted, handle.registered_access()) else { return Err(handle) };
        let mut all = lock(&self.twins);
        let twins = &mut all.entry(key).or_default().0;
        let idle = twins.iter().position(Pin::is_idle).filter(|_| twins.len() >= MOST_TWINS);
        let evicted = idle.map(|at| twins.remove(at));
        let lent = pin.loan.take(handle, request);
        twins.push(pin);
        drop((all, evicted));
        lent
    }

    pub(super) fn shed_twins(&self) {
        lock(&self.twins).values_mut().for_each(|(twins, _)| twins.retain(|it| !it.is_idle()));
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

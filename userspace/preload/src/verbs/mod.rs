//! Stands in front of libibverbs, where every stack's pins meet.
//!
//! For a stack whose own cache we have switched off, [`under`] serves the pins from ours. Any other
//! pin goes straight through, once [`pinners`] has worked out whose it is. If we know nobody who
//! will refresh it, [`posts`] watches it.

mod ffi;
mod loans;
mod pinners;
mod posts;
mod under;

use crate::{
    host::{is_active, keeping_errno, politely, uncancelled, Caller, PerCaller},
    watch,
};
use ffi::*;
use loans::Loan;
use nix::errno::Errno;
pub(crate) use pinners::report_unseen_pins;
use pinners::{Met, Pinner};
use std::{
    cell::Cell,
    ffi::{c_int, c_uint, c_void},
    ops::Range,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
pub(crate) use under::add_up;
use under::Domain;

thread_local! {
    /// Whether this thread is inside a pin that we have seen. libibverbs calls its own functions.
    static IS_PINNING: Cell<bool> = const { Cell::new(false) };
}

static HAS_SEEN_A_PIN: AtomicBool = AtomicBool::new(false);

pub(crate) fn has_seen_a_pin() -> bool {
    HAS_SEEN_A_PIN.load(Relaxed)
}

#[derive(Clone, Copy)]
struct Request {
    pd: *mut Pd,
    start: usize,
    len: usize,
    access: c_uint,
    /// The address by which the device is to know its start.
    iova: usize,
    /// Whether the memory keeps its own addresses, and nothing else is special about it.
    is_plain: bool,
}

impl Request {
    #[inline(always)]
    fn new(pd: *mut Pd, start: usize, len: usize, iova: u64, access: c_uint) -> Self {
        Self { pd, start, len, access, iova: iova as usize, is_plain: iova == start as u64 }
    }

    fn range(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }

    #[inline(always)]
    fn can_be_cached(&self) -> bool {
        self.is_plain && self.len != 0 && self.access & !(RIGHTS | RELAXED_ORDERING) == 0
    }
}

/// Runs a real call of libibverbs that pins.
fn pinning<R>(pin: impl FnOnce() -> R) -> R {
    let outer = IS_PINNING.replace(true);
    let result = pin();
    IS_PINNING.set(outer);
    result
}

/// `real` makes the call that the caller meant to, or returns `None` if there is no such function.
#[inline(always)]
fn register(request: Request, caller: Caller, real: impl Fn(&Verbs) -> Option<*mut Mr>) -> *mut Mr {
    let domain = Domain::of(caller, &request);
    let hit = domain.and_then(|domain| domain.lend_quickly(&request));
    hit.unwrap_or_else(|| register_slowly(request, caller, domain, &real))
}

#[inline(never)]
fn register_slowly(
    request: Request,
    caller: Caller,
    domain: Option<&'static Domain>,
    real: &dyn Fn(&Verbs) -> Option<*mut Mr>,
) -> *mut Mr {
    let verbs = &Pinner::of(caller).verbs;
    let pin = || {
        real(verbs).unwrap_or_else(|| {
            Errno::ENOSYS.set();
            ptr::null_mut()
        })
    };
    if IS_PINNING.get() {
        return pin();
    }
    // What we keep must never be the reason that a pin fails.
    let pin = || match pinning(pin) {
        mr if mr.is_null() && Errno::last() == Errno::ENOMEM && politely(under::shed) => {
            pinning(pin)
        }
        mr => mr,
    };
    let is_on_demand = request.access & ON_DEMAND != 0;
    // The guard has put any cancellation off.
    if watch::is_for_a_guard(is_on_demand) && domain.is_none() {
        return pin();
    }
    uncancelled(|| {
        if !is_active() {
            return pin();
        }
        let met =
            domain.map(Met::Ours).or_else(|| keeping_errno(|| pinners::meet(&request, caller)));
        if let Some(Met::Ours(domain)) = met {
            if let Some(loan) = keeping_errno(|| domain.lend(&request)) {
                return loan;
            }
        }
        if !is_on_demand {
            keeping_errno(|| watch::before_stray_pin(request.start));
        }
        let mr = pin();
        keeping_errno(|| {
            watch::after_stray_pin(request.range());
            // SAFETY: It is null, or has just been made.
            if let (Some(Met::Stranger(name)), Some(mr)) = (met, unsafe { mr.as_ref() }) {
                posts::hold(name, &request, mr);
            }
        });
        mr
    })
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_reg_mr(
    pd: *mut Pd,
    start: usize,
    len: usize,
    access: c_uint,
    caller: Caller,
) -> *mut Mr {
    // SAFETY: We pass on what our caller gave us.
    let real = move |verbs: &Verbs| Some(unsafe { verbs.reg_mr?(pd, start, len, access) });
    register(Request::new(pd, start, len, start as u64, access), caller, real)
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_reg_mr_iova(
    pd: *mut Pd,
    start: usize,
    len: usize,
    iova: u64,
    access: c_uint,
    caller: Caller,
) -> *mut Mr {
    // SAFETY: We pass on what our caller gave us.
    let real = move |it: &Verbs| Some(unsafe { it.reg_mr_iova?(pd, start, len, iova, access) });
    register(Request::new(pd, start, len, iova, access), caller, real)
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_reg_mr_iova2(
    pd: *mut Pd,
    start: usize,
    len: usize,
    iova: u64,
    access: c_uint,
    caller: Caller,
) -> *mut Mr {
    // SAFETY: We pass on what our caller gave us.
    let real = move |it: &Verbs| Some(unsafe { it.reg_mr_iova2?(pd, start, len, iova, access) });
    register(Request::new(pd, start, len, iova, access), caller, real)
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_reg_mr_ex(
    pd: *mut Pd,
    attr: *const MrAttr,
    caller: Caller,
) -> *mut Mr {
    static CALLERS: PerCaller<Option<RegMrEx>> = PerCaller::new();
    // SAFETY: That is its type, and we pass on what our caller gave us.
    let real = |_: &Verbs| unsafe {
        let real = CALLERS.get(caller, |scope| Some(scope.real(c"ibv_reg_mr_ex", None)?.cast()));
        Some((*real)?(pd, attr))
    };
    // SAFETY: libibverbs, too, reads these fields.
    let MrAttr { len, access, mask, iova, start } = unsafe { attr.read() };
    let is_plain = mask == MASK_ADDR || mask == MASK_ADDR | MASK_IOVA && iova == start as u64;
    // Without an address it is a device's memory, of which no pages are pinned here.
    let len = if mask & MASK_ADDR == 0 { 0 } else { len };
    let iova = if mask & MASK_IOVA == 0 { start } else { iova as usize };
    register(Request { pd, start, len, access, iova, is_plain }, caller, real)
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_rereg_mr(
    mr: *mut Mr,
    flags: c_int,
    pd: *mut Pd,
    start: usize,
    len: usize,
    access: c_uint,
    caller: Caller,
) -> c_int {
    // A loan stands for a registration that is not its holder's to change.
    let Some(real) = Pinner::of(caller).verbs.rereg_mr.filter(|_| Loan::of(mr).is_none()) else {
        Errno::EOPNOTSUPP.set();
        return REREG_ERR_INPUT;
    };
    let access_now = if flags & REREG_CHANGE_ACCESS == 0 { 0 } else { access };
    let request =
        Request { is_plain: false, ..Request::new(pd, start, len, start as u64, access_now) };
    let is_stray = flags & REREG_CHANGE_TRANSLATION != 0
        && !IS_PINNING.get()
        && !watch::is_for_a_guard(access_now & ON_DEMAND != 0);
    let met = politely(|| (is_stray && is_active()).then(|| pinners::meet(&request, caller))?);
    // SAFETY: It is our caller's registration, and we pass on what our caller gave us.
    uncancelled(|| unsafe {
        if is_stray {
            keeping_errno(|| posts::let_go(&*mr));
        }
        let status = pinning(|| real(mr, flags, pd, start, len, access));
        if let (Some(Met::Stranger(name)), 0) = (met, status) {
            keeping_errno(|| posts::hold(name, &request, &*mr));
        }
        status
    })
}

/// Nobody can reach `ibv_wr_set_sge` without this.
///
/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_qp_to_qp_ex(
    queue: *mut c_void,
    caller: Caller,
) -> *mut QueueEx {
    let pinner = Pinner::of(caller);
    // SAFETY: We pass on what our caller gave us.
    let extended = pinner.verbs.qp_to_qp_ex.map_or(ptr::null_mut(), |real| unsafe { real(queue) });
    // SAFETY: It is null, or our caller's queue.
    if let Some(extended) = unsafe { extended.as_ref() }.filter(|_| pinner.may_be_a_stranger()) {
        posts::look_into(extended);
    }
    extended
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_dereg_mr(mr: *mut Mr, caller: Caller) -> c_int {
    #[inline(never)]
    unsafe extern "C" fn pass_on(mr: *mut Mr, caller: Caller) -> c_int {
        pinners::note_a_release();
        if posts::are_any_held() {
            // SAFETY: It is our caller's registration.
            politely(|| posts::let_go(unsafe { &*mr }));
        }
        // SAFETY: We pass on what our caller gave us.
        Pinner::of(caller).verbs.dereg_mr.map_or(libc::ENOSYS, |real| unsafe { real(mr) })
    }
    // SAFETY: Our caller has finished with it.
    unsafe {
        match Loan::of(mr) {
            Some(loan) => loan.give_back(),
            None => return pass_on(mr, caller),
        }
    }
    0
}

/// An idle entry would make this fail with `EBUSY`.
///
/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_dealloc_pd(pd: *mut Pd, caller: Caller) -> c_int {
    // SAFETY: Our caller has finished with it.
    politely(|| unsafe { under::close(|its_pd, _| its_pd == pd) });
    // SAFETY: We pass on what our caller gave us.
    Pinner::of(caller).verbs.dealloc_pd.map_or(libc::ENOSYS, |real| unsafe { real(pd) })
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_close_device(context: *mut c_void, caller: Caller) -> c_int {
    // SAFETY: Our caller has finished with it.
    politely(|| unsafe { under::close(|_, its_context| its_context == context) });
    politely(|| posts::let_all_go(context.addr()));
    // SAFETY: We pass on what our caller gave us.
    Pinner::of(caller).verbs.close_device.map_or(-1, |real| unsafe { real(context) })
}

/// Each driver pins through one of libibverbs's private functions, which `entry.c` stands in front
/// of. So we see even a pin whose public call passed us by.
#[no_mangle]
extern "C" fn ummunotify_rs_driver_pins(caller: Caller) {
    if !IS_PINNING.get() && !watch::is_for_a_guard(false) {
        politely(|| is_active().then(|| pinners::meet_behind_a_driver(caller)));
    }
}

//! Stands in front of libibverbs, where every stack's pins meet.
//!
//! For a stack whose own cache we have switched off, [`under`] serves the pins from ours. Any other
//! pin goes straight through, once [`pinners`] has worked out whose it is. If we know nobody who
//! will refresh it, [`drivers`] puts it in the table of checked pins, and [`posts`] looks at its uses.

mod drivers;
mod ffi;
mod loans;
mod pinners;
mod posts;
mod under;

use crate::{
    host::{is_active, keeping_errno, politely, uncancelled, Caller, PerCaller},
    watch::{self, Owner, Watcher},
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
use under::Domain;
pub(crate) use under::{add_up, cache_descriptors};

/// What is known of the pin that a thread is making. libibverbs calls its own functions, and drivers.
#[derive(Clone, Copy)]
enum Pinning {
    /// If there is one, its public call has passed us by.
    Unseen,
    ForACache,
    ToCheck(Owner),
    /// The driver's call has come, and the pin is in the table.
    Checked,
}

thread_local! {
    static PINNING: Cell<Pinning> = const { Cell::new(Pinning::Unseen) };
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
    /// Whether the memory keeps its own addresses, and nothing else is special about it.
    is_plain: bool,
}

impl Request {
    #[inline(always)]
    fn new(pd: *mut Pd, start: usize, len: usize, iova: u64, access: c_uint) -> Self {
        Self { pd, start, len, access, is_plain: iova == start as u64 }
    }

    fn range(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }

    #[inline(always)]
    fn can_be_cached(&self) -> bool {
        self.is_plain && self.len != 0 && self.access & !(RIGHTS | RELAXED_ORDERING) == 0
    }
}

/// Runs a real call of libibverbs that pins. Also returns what has become of `purpose`.
fn pinning<R>(purpose: Pinning, pin: impl FnOnce() -> R) -> (R, Pinning) {
    let outer = PINNING.replace(purpose);
    (pin(), PINNING.replace(outer))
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
    if !matches!(PINNING.get(), Pinning::Unseen) {
        return pin();
    }
    // What we keep must never be the reason that a pin fails.
    let pin = |purpose| match pinning(purpose, pin) {
        (mr, _) if mr.is_null() && Errno::last() == Errno::ENOMEM && politely(under::shed) => {
            pinning(purpose, pin)
        }
        outcome => outcome,
    };
    let is_on_demand = request.access & ON_DEMAND != 0;
    // The guard has put any cancellation off.
    if watch::is_for_a_guard(is_on_demand) && domain.is_none() {
        return pin(Pinning::ForACache).0;
    }
    uncancelled(|| {
        if !is_active() {
            return pin(Pinning::ForACache).0;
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
        let (mr, outcome) = pin(match met {
            Some(Met::ToCheck(owner)) => Pinning::ToCheck(owner),
            _ => Pinning::ForACache,
        });
        keeping_errno(|| {
            watch::after_stray_pin(request.range());
            if let (Pinning::ToCheck(owner), false) = (outcome, mr.is_null()) {
                drivers::report_unchecked(owner);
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
    register(Request { pd, start, len, access, is_plain }, caller, real)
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
        && matches!(PINNING.get(), Pinning::Unseen)
        && !watch::is_for_a_guard(access_now & ON_DEMAND != 0);
    let met = politely(|| (is_stray && is_active()).then(|| pinners::meet(&request, caller))?);
    let purpose = match met {
        Some(Met::ToCheck(owner)) => Pinning::ToCheck(owner),
        _ => Pinning::ForACache,
    };
    // SAFETY: We pass on what our caller gave us.
    uncancelled(|| pinning(purpose, || unsafe { real(mr, flags, pd, start, len, access) }).0)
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
    if let Some(extended) = unsafe { extended.as_ref() }.filter(|_| pinner.may_be_checked()) {
        posts::look_into_queue(extended);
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
    politely(|| {
        Watcher::checking().inspect(|it| it.release_all(|pin| pin.key.0 == context.addr()))
    });
    // SAFETY: We pass on what our caller gave us.
    Pinner::of(caller).verbs.close_device.map_or(-1, |real| unsafe { real(context) })
}

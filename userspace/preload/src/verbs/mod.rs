//! Stands in front of libibverbs, where every stack's pins meet.
//!
//! [`pinners`] works out whose a pin is. Our own cache serves it if that stack is
//! [replaced](crate::adapters::replaced), and otherwise it goes straight through. [`drivers`] then puts it in
//! the table of pins, and [`posts`] looks at the uses of those that nobody will refresh.

mod drivers;
pub(crate) mod ffi;
mod pinners;
mod posts;

use crate::{
    adapters::replaced::{self, Domain, ProxyMr},
    host::{holding_off_forks, is_active, preserving_thread_state, uncancelled, Caller, Object},
    pins::{self, Owner, Subscriptions, Watcher},
};
use ffi::*;
use nix::errno::Errno;
use pinners::Met;
pub(crate) use pinners::{report_unseen_pins, Pinner};
use std::{
    cell::Cell,
    ffi::{c_int, c_uint, c_void},
    ops::Range,
    ptr,
};
use ummunotify::backend::raw_verbs::release_of;

/// What is known of the pin that a thread is making. libibverbs calls its own functions, and drivers.
#[derive(Clone, Copy)]
pub(crate) enum Pinning {
    /// If there is one, its public call has passed us by.
    Unseen,
    ForACache,
    /// That cache may subscribe to it afterwards.
    ToSubscribe(Subscriptions),
    ToCheck(Owner),
    /// The driver's call has come, and the pin is in the table.
    Recorded,
}

thread_local! {
    static PINNING: Cell<Pinning> = const { Cell::new(Pinning::Unseen) };
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) pd: *mut Pd,
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) access: c_uint,
    /// Whether the memory keeps its own addresses, and nothing else is special about it.
    is_plain: bool,
}

impl Request {
    #[inline(always)]
    fn new(pd: *mut Pd, start: usize, len: usize, iova: u64, access: c_uint) -> Self {
        Self { pd, start, len, access, is_plain: iova == start as u64 }
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }

    #[inline(always)]
    pub(crate) fn can_be_cached(&self) -> bool {
        self.is_plain && self.len != 0 && self.access & !(RIGHTS | RELAXED_ORDERING) == 0
    }
}

/// Runs a real call of libibverbs that pins. Also returns what has become of `purpose`.
pub(crate) fn pinning<R>(purpose: Pinning, pin: impl FnOnce() -> R) -> (R, Pinning) {
    let outer = PINNING.replace(purpose);
    (pin(), PINNING.replace(outer))
}

/// Whether the pin that this thread is making, with these rights, is one that a tracker has wrapped.
pub(crate) fn is_for_a_tracker(access: c_uint) -> bool {
    pins::is_for_a_tracker(access & ON_DEMAND != 0, access & REMOTE_RIGHTS != 0)
}

/// What each loaded libibverbs does with pinned pages at a `fork`.
#[derive(PartialEq)]
pub(crate) enum AtFork {
    /// It leaves them alone, and the kernel may not copy them.
    Shared,
    /// The kernel copies them for the child. From release 51, libibverbs then never hides them.
    Copied,
    /// It may keep them out of the child.
    Hidden,
}

/// libibverbs asks the kernel each time, under a lock of libnl's that a child must not inherit.
pub(crate) fn at_fork() -> Vec<AtFork> {
    const DISABLED: c_int = 0;
    const UNNEEDED: c_int = 2;
    let ask = |verbs: Object| {
        let function = verbs.own_symbol(c"ibv_is_fork_initialized");
        // SAFETY: That is its type in `infiniband/verbs.h`.
        let function = function.map(|it| unsafe { it.cast::<extern "C" fn() -> c_int>() });
        match holding_off_forks(|| function.map(|status| status())) {
            Some(DISABLED) => AtFork::Shared,
            Some(UNNEEDED) if release_of(&verbs.path()) >= Some(51) => AtFork::Copied,
            _ => AtFork::Hidden,
        }
    };
    Object::all().into_iter().filter(|object| object.is_called("libibverbs")).map(ask).collect()
}

/// `real` makes the call that the caller meant to, or returns `None` if there is no such function.
///
/// # Safety
///
/// The request's protection domain must be open.
#[inline(always)]
unsafe fn register(
    request: Request,
    caller: Caller,
    real: impl Fn(&Verbs) -> Option<*mut Mr>,
) -> *mut Mr {
    // SAFETY: Our caller promises that.
    unsafe {
        let hit = Domain::of(caller, &request).and_then(|domain| domain.lend_quickly(&request));
        hit.unwrap_or_else(|| register_slowly(request, caller, &real))
    }
}

/// # Safety
///
/// As for [`register`].
#[inline(never)]
unsafe fn register_slowly(
    request: Request,
    caller: Caller,
    real: &dyn Fn(&Verbs) -> Option<*mut Mr>,
) -> *mut Mr {
    let (verbs, domain) = (&Pinner::of(caller).verbs, Domain::of(caller, &request));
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
        (mr, _)
            if mr.is_null()
                && Errno::last() == Errno::ENOMEM
                && preserving_thread_state(replaced::shed) =>
        {
            pinning(purpose, pin)
        }
        outcome => outcome,
    };
    // The tracker has put any cancellation off.
    if is_for_a_tracker(request.access) && domain.is_none() {
        return pin(Pinning::ForACache).0;
    } else if !is_active() {
        return uncancelled(|| pin(Pinning::ForACache).0);
    }
    // SAFETY: Our caller promises that.
    let meet = || unsafe { pinners::meet(&request, caller) };
    let serve = || match domain.map_or_else(meet, Met::Ours) {
        // SAFETY: As above.
        Met::Ours(domain) => unsafe { domain.lend(&request) }.ok_or(Pinning::ForACache),
        Met::Passed(purpose) => {
            (request.access & ON_DEMAND == 0).then(|| pins::before_stray_pin(request.start));
            Err(purpose)
        }
    };
    preserving_thread_state(serve).unwrap_or_else(|purpose| {
        let (mr, outcome) = uncancelled(|| pin(purpose));
        preserving_thread_state(|| {
            pins::after_stray_pin(request.range());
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
    unsafe {
        let real = move |verbs: &Verbs| Some(verbs.reg_mr?(pd, start, len, access));
        register(Request::new(pd, start, len, start as u64, access), caller, real)
    }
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
    unsafe {
        let real = move |it: &Verbs| Some(it.reg_mr_iova2?(pd, start, len, iova, access));
        register(Request::new(pd, start, len, iova, access), caller, real)
    }
}

/// The driver's call tells us all that we need of its success.
///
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
    // A proxy stands for a registration that is not its holder's to change.
    let Some(real) = Pinner::of(caller).verbs.rereg_mr.filter(|_| !ProxyMr::is_one(mr)) else {
        Errno::EOPNOTSUPP.set();
        return REREG_ERR_INPUT;
    };
    // SAFETY: We pass on what our caller gave us.
    uncancelled(|| unsafe { real(mr, flags, pd, start, len, access) })
}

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
        if !ProxyMr::is_one(mr) {
            return pass_on(mr, caller);
        }
        ProxyMr::give_back(mr);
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
    preserving_thread_state(|| unsafe { replaced::close(|its_pd, _| its_pd == pd) });
    // SAFETY: We pass on what our caller gave us.
    Pinner::of(caller).verbs.dealloc_pd.map_or(libc::ENOSYS, |real| unsafe { real(pd) })
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_close_device(context: *mut c_void, caller: Caller) -> c_int {
    preserving_thread_state(|| {
        // SAFETY: Our caller has finished with it.
        unsafe { replaced::close(|_, its_context| its_context == context) };
        let watcher = Watcher::get()?;
        watcher.drained().ok().map(|mut it| {
            it.release_checked(watcher, |pin| pin.registration.key.0 == context.addr())
        })
    });
    // SAFETY: We pass on what our caller gave us.
    Pinner::of(caller).verbs.close_device.map_or(-1, |real| unsafe { real(context) })
}

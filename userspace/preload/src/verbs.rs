//! Sees the pins that go through libibverbs.
//!
//! libfabric subscribes only after it has pinned, so this is where its watch begins. It is also
//! where code that we do not know shows itself, such as a transport that was linked statically.

use crate::{
    fabric,
    guest::{politely, uncancelled},
    loader::{Caller, Object, PerCaller, Scope},
    ompi, ucx, verdict,
};
use nix::errno::Errno;
use std::{
    ffi::{c_int, c_uint, c_void},
    ptr,
};

type RegMr = unsafe extern "C" fn(*mut c_void, usize, usize, c_int) -> *mut c_void;
type RegMrIova2 = unsafe extern "C" fn(*mut c_void, usize, usize, u64, c_uint) -> *mut c_void;

/// Libraries whose pins are either not cached, or cached where the adapters see them.
const KNOWN: [&str; 6] =
    ["libuct", "libfabric", "libibverbs", "librdmacm", "mca_btl_", "libummunotify"];

struct Pinner {
    reg_mr: Option<RegMr>,
    reg_mr_iova2: Option<RegMrIova2>,
    /// The start of its addresses.
    object: usize,
}

static PINNERS: PerCaller<Pinner> = PerCaller::new();

impl Pinner {
    fn new(scope: &Scope) -> Self {
        let is_known = |object: &&Object| KNOWN.iter().any(|prefix| object.is_called(prefix));
        if let Some(stranger) = scope.object.as_ref().filter(|object| !is_known(object)) {
            judge(stranger);
        }
        let real = |name, version| scope.real(name, Some(version));
        let (plain, iova2) =
            (real(c"ibv_reg_mr", c"IBVERBS_1.1"), real(c"ibv_reg_mr_iova2", c"IBVERBS_1.8"));
        let object = scope.object.as_ref().map_or(0, |object| object.span.start);
        // SAFETY: These are their types in `infiniband/verbs.h`.
        unsafe {
            Self {
                reg_mr: plain.map(|it| it.cast()),
                reg_mr_iova2: iova2.map(|it| it.cast()),
                object,
            }
        }
    }

    /// `pin` returns `None` if there is no real function.
    fn pin(
        &self,
        start: usize,
        len: usize,
        pin: impl FnOnce() -> Option<*mut c_void>,
    ) -> *mut c_void {
        let range = start..start.saturating_add(len);
        politely(|| fabric::before_pin(self.object, (start, len)));
        let region = uncancelled(pin).unwrap_or_else(|| {
            Errno::ENOSYS.set();
            ptr::null_mut()
        });
        for watches in [&ucx::WATCHES, &ompi::WATCHES].into_iter().filter_map(|all| all.get()) {
            politely(|| watches.after_pin(range.clone()));
        }
        region
    }
}

fn judge(stranger: &Object) {
    if verdict::is_enabled() && !has_a_monitor_of_its_own() {
        verdict::unprotected(
            &stranger.path().to_string_lossy(),
            "it pins memory through libibverbs itself, as a statically linked UCX or libfabric \
             does, and we cannot reach a cache inside it",
        );
    }
}

/// Whether the program has opened the device, as it has if it uses our cache.
fn has_a_monitor_of_its_own() -> bool {
    let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut targets = descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok());
    let is_ours_open = ucx::WATCHES.get().or(ompi::WATCHES.get()).is_some() || fabric::is_in_use();
    !is_ours_open && targets.any(|target| target.as_os_str() == ummunotify::DEVICE_PATH)
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_reg_mr(
    domain: *mut c_void,
    start: usize,
    len: usize,
    access: c_int,
    caller: Caller,
) -> *mut c_void {
    let pinner = PINNERS.get(caller, Pinner::new);
    // SAFETY: We pass on what our caller gave us.
    pinner.pin(start, len, || Some(unsafe { pinner.reg_mr?(domain, start, len, access) }))
}

/// # Safety
///
/// As for libibverbs's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ibv_reg_mr_iova2(
    domain: *mut c_void,
    start: usize,
    len: usize,
    iova: u64,
    access: c_uint,
    caller: Caller,
) -> *mut c_void {
    let pinner = PINNERS.get(caller, Pinner::new);
    // SAFETY: We pass on what our caller gave us.
    let pin = || Some(unsafe { pinner.reg_mr_iova2?(domain, start, len, iova, access) });
    pinner.pin(start, len, pin)
}

//! The part of libibverbs's stable ABI that we stand in: `infiniband/verbs.h`.

use crate::{host::Scope, watch::Key};
use std::{
    ffi::{c_int, c_uint, c_void},
    sync::atomic::AtomicUsize,
};

pub(super) const LOCAL_WRITE: c_uint = 1;
pub(super) const REMOTE_WRITE: c_uint = 1 << 1;
pub(super) const REMOTE_READ: c_uint = 1 << 2;
pub(super) const REMOTE_ATOMIC: c_uint = 1 << 3;
pub(super) const RIGHTS: c_uint = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC;
pub(super) const ZERO_BASED: c_uint = 1 << 5;
pub(super) const ON_DEMAND: c_uint = 1 << 6;
pub(super) const RELAXED_ORDERING: c_uint = 1 << 20;

pub(super) const REREG_CHANGE_TRANSLATION: c_int = 1;
pub(super) const REREG_CHANGE_ACCESS: c_int = 1 << 2;
pub(super) const REREG_ERR_INPUT: c_int = -1;

pub(super) const MASK_IOVA: u64 = 1;
pub(super) const MASK_ADDR: u64 = 1 << 1;

/// The start of `struct ibv_pd`.
#[repr(C)]
pub(super) struct Pd {
    pub(super) context: *mut c_void,
}

/// `struct ibv_mr`
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Mr {
    pub(super) context: *const Context,
    pd: *mut Pd,
    pub(super) start: usize,
    pub(super) len: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}

impl Mr {
    pub(super) fn key(&self) -> Key {
        (self.context.addr(), self.lkey)
    }
}

/// The start of `struct ibv_context`, with its `struct ibv_context_ops`.
#[repr(C)]
pub(super) struct Context {
    earlier: [usize; 21],
    pub(super) post_srq_recv: AtomicUsize,
    between: [usize; 4],
    pub(super) post_send: AtomicUsize,
    pub(super) post_recv: AtomicUsize,
}

/// The start of `struct ibv_qp_ex`.
#[repr(C)]
pub(super) struct QueueEx {
    /// The rest of this is `struct ibv_qp`.
    head: [usize; 8],
    mutex: libc::pthread_mutex_t,
    condition: libc::pthread_cond_t,
    events_completed: u32,
    earlier: [usize; 18],
    pub(super) set_sge: AtomicUsize,
    pub(super) set_sge_list: AtomicUsize,
}

/// `struct ibv_sge`
#[repr(C)]
pub(super) struct Sge {
    pub(super) address: usize,
    pub(super) len: u32,
    pub(super) lkey: u32,
}

/// `struct ibv_recv_wr`, with which `struct ibv_send_wr` starts too.
#[repr(C)]
pub(super) struct WorkRequest {
    id: u64,
    pub(super) next: *mut WorkRequest,
    pub(super) list: *const Sge,
    pub(super) count: c_int,
}

/// Where `send_flags` is in `struct ibv_send_wr`.
pub(super) const SEND_FLAGS: usize = 32;
pub(super) const SEND_INLINE: c_uint = 1 << 3;

/// The start of `struct ibv_mr_init_attr`.
#[repr(C)]
pub(super) struct MrAttr {
    pub(super) len: usize,
    pub(super) access: c_uint,
    pub(super) mask: u64,
    pub(super) iova: u64,
    pub(super) start: usize,
}

pub(super) type RegMr = unsafe extern "C" fn(*mut Pd, usize, usize, c_uint) -> *mut Mr;
type RegMrIova = unsafe extern "C" fn(*mut Pd, usize, usize, u64, c_uint) -> *mut Mr;
pub(super) type RegMrEx = unsafe extern "C" fn(*mut Pd, *const MrAttr) -> *mut Mr;
pub(super) type DeregMr = unsafe extern "C" fn(*mut Mr) -> c_int;

/// What one caller would have called without us. An older library lacks some.
pub(super) struct Verbs {
    pub(super) reg_mr: Option<RegMr>,
    pub(super) reg_mr_iova: Option<RegMrIova>,
    pub(super) reg_mr_iova2: Option<RegMrIova>,
    pub(super) rereg_mr:
        Option<unsafe extern "C" fn(*mut Mr, c_int, *mut Pd, usize, usize, c_uint) -> c_int>,
    pub(super) dereg_mr: Option<DeregMr>,
    pub(super) qp_to_qp_ex: Option<unsafe extern "C" fn(*mut c_void) -> *mut QueueEx>,
    pub(super) dealloc_pd: Option<unsafe extern "C" fn(*mut Pd) -> c_int>,
    pub(super) close_device: Option<unsafe extern "C" fn(*mut c_void) -> c_int>,
}

impl Verbs {
    pub(super) fn find(scope: &Scope) -> Self {
        let real = |name, version| scope.real(name, Some(version));
        // SAFETY: These are their types.
        unsafe {
            Self {
                reg_mr: real(c"ibv_reg_mr", c"IBVERBS_1.1").map(|it| it.cast()),
                reg_mr_iova: real(c"ibv_reg_mr_iova", c"IBVERBS_1.7").map(|it| it.cast()),
                reg_mr_iova2: real(c"ibv_reg_mr_iova2", c"IBVERBS_1.8").map(|it| it.cast()),
                rereg_mr: real(c"ibv_rereg_mr", c"IBVERBS_1.1").map(|it| it.cast()),
                dereg_mr: real(c"ibv_dereg_mr", c"IBVERBS_1.1").map(|it| it.cast()),
                qp_to_qp_ex: real(c"ibv_qp_to_qp_ex", c"IBVERBS_1.6").map(|it| it.cast()),
                dealloc_pd: real(c"ibv_dealloc_pd", c"IBVERBS_1.1").map(|it| it.cast()),
                close_device: real(c"ibv_close_device", c"IBVERBS_1.1").map(|it| it.cast()),
            }
        }
    }
}

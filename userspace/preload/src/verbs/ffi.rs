//! The part of libibverbs's stable ABI that we stand in: `infiniband/verbs.h`. A test compiles
//! each offset and flag against that header.

use crate::{host::Scope, pins::Key};
use std::{
    ffi::{c_int, c_uint, c_void},
    sync::atomic::AtomicUsize,
};

pub(crate) const LOCAL_WRITE: c_uint = 1;
pub(crate) const REMOTE_WRITE: c_uint = 1 << 1;
pub(crate) const REMOTE_READ: c_uint = 1 << 2;
pub(crate) const REMOTE_ATOMIC: c_uint = 1 << 3;
pub(crate) const REMOTE_RIGHTS: c_uint = REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC;
pub(crate) const RIGHTS: c_uint = LOCAL_WRITE | REMOTE_RIGHTS;
pub(crate) const ZERO_BASED: c_uint = 1 << 5;
pub(crate) const ON_DEMAND: c_uint = 1 << 6;
pub(crate) const RELAXED_ORDERING: c_uint = 1 << 20;

pub(crate) const REREG_CHANGE_TRANSLATION: c_int = 1;
pub(crate) const REREG_CHANGE_ACCESS: c_int = 1 << 2;
pub(crate) const REREG_ERR_INPUT: c_int = -1;

pub(crate) const MASK_IOVA: u64 = 1;
pub(crate) const MASK_ADDR: u64 = 1 << 1;

/// The start of `struct ibv_pd`.
#[repr(C)]
pub(crate) struct Pd {
    pub(crate) context: *mut c_void,
}

/// `struct ibv_mr`
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Mr {
    pub(crate) context: *const Context,
    pub(crate) pd: *mut Pd,
    pub(crate) start: usize,
    pub(crate) len: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}

impl Mr {
    pub(crate) fn key(&self) -> Key {
        (self.context.addr(), self.lkey)
    }
}

/// The start of `struct ibv_context`, with its `struct ibv_context_ops`.
#[repr(C)]
pub(crate) struct Context {
    earlier: [usize; 21],
    pub(crate) post_srq_recv: AtomicUsize,
    between: [usize; 4],
    pub(crate) post_send: AtomicUsize,
    pub(crate) post_recv: AtomicUsize,
}

/// The start of `struct ibv_qp_ex`.
#[repr(C)]
pub(crate) struct QueueEx {
    /// The rest of this is `struct ibv_qp`.
    head: [usize; 8],
    mutex: libc::pthread_mutex_t,
    condition: libc::pthread_cond_t,
    events_completed: u32,
    earlier: [usize; 18],
    pub(crate) set_sge: AtomicUsize,
    pub(crate) set_sge_list: AtomicUsize,
}

/// `struct ibv_sge`
#[repr(C)]
pub(crate) struct Sge {
    pub(crate) address: usize,
    pub(crate) len: u32,
    pub(crate) lkey: u32,
}

/// `struct ibv_recv_wr`, with which `struct ibv_send_wr` starts too.
#[repr(C)]
pub(crate) struct WorkRequest {
    id: u64,
    pub(crate) next: *mut WorkRequest,
    pub(crate) list: *const Sge,
    pub(crate) count: c_int,
}

/// Where `send_flags` is in `struct ibv_send_wr`.
pub(crate) const SEND_FLAGS: usize = 32;
pub(crate) const SEND_INLINE: c_uint = 1 << 3;

/// The start of `struct ibv_mr_init_attr`.
#[repr(C)]
pub(crate) struct MrAttr {
    pub(crate) len: usize,
    pub(crate) access: c_uint,
    pub(crate) mask: u64,
    pub(crate) iova: u64,
    pub(crate) start: usize,
}

pub(crate) type RegMr = unsafe extern "C" fn(*mut Pd, usize, usize, c_uint) -> *mut Mr;
type RegMrIova = unsafe extern "C" fn(*mut Pd, usize, usize, u64, c_uint) -> *mut Mr;
pub(crate) type DeregMr = unsafe extern "C" fn(*mut Mr) -> c_int;

/// What one caller would have called without us. An older library lacks some.
pub(crate) struct Verbs {
    pub(crate) reg_mr: Option<RegMr>,
    pub(crate) reg_mr_iova2: Option<RegMrIova>,
    pub(crate) rereg_mr:
        Option<unsafe extern "C" fn(*mut Mr, c_int, *mut Pd, usize, usize, c_uint) -> c_int>,
    pub(crate) dereg_mr: Option<DeregMr>,
    pub(crate) qp_to_qp_ex: Option<unsafe extern "C" fn(*mut c_void) -> *mut QueueEx>,
    pub(crate) dealloc_pd: Option<unsafe extern "C" fn(*mut Pd) -> c_int>,
    pub(crate) close_device: Option<unsafe extern "C" fn(*mut c_void) -> c_int>,
}

impl Verbs {
    pub(crate) fn find(scope: &Scope) -> Self {
        let real = |name, version| scope.real(name, Some(version));
        // SAFETY: These are their types.
        unsafe {
            Self {
                reg_mr: real(c"ibv_reg_mr", c"IBVERBS_1.1").map(|it| it.cast()),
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::Write,
        mem::offset_of,
        process::{Command, Stdio},
    };

    #[test]
    fn each_offset_and_flag_is_the_headers() {
        let facts = [
            ("offsetof(struct ibv_pd, context)", offset_of!(Pd, context)),
            ("offsetof(struct ibv_mr, context)", offset_of!(Mr, context)),
            ("offsetof(struct ibv_mr, pd)", offset_of!(Mr, pd)),
            ("offsetof(struct ibv_mr, addr)", offset_of!(Mr, start)),
            ("offsetof(struct ibv_mr, length)", offset_of!(Mr, len)),
            ("offsetof(struct ibv_mr, lkey)", offset_of!(Mr, lkey)),
            ("sizeof(struct ibv_mr)", size_of::<Mr>()),
            ("offsetof(struct ibv_context, ops.post_srq_recv)", offset_of!(Context, post_srq_recv)),
            ("offsetof(struct ibv_context, ops.post_send)", offset_of!(Context, post_send)),
            ("offsetof(struct ibv_context, ops.post_recv)", offset_of!(Context, post_recv)),
            ("offsetof(struct ibv_qp, context) + offsetof(struct ibv_srq, context)", 0),
            ("offsetof(struct ibv_qp_ex, wr_set_sge)", offset_of!(QueueEx, set_sge)),
            ("offsetof(struct ibv_qp_ex, wr_set_sge_list)", offset_of!(QueueEx, set_sge_list)),
            ("offsetof(struct ibv_sge, length)", offset_of!(Sge, len)),
            ("offsetof(struct ibv_sge, lkey)", offset_of!(Sge, lkey)),
            ("sizeof(struct ibv_sge)", size_of::<Sge>()),
            ("offsetof(struct ibv_recv_wr, next)", offset_of!(WorkRequest, next)),
            ("offsetof(struct ibv_recv_wr, sg_list)", offset_of!(WorkRequest, list)),
            ("offsetof(struct ibv_recv_wr, num_sge)", offset_of!(WorkRequest, count)),
            ("offsetof(struct ibv_send_wr, next)", offset_of!(WorkRequest, next)),
            ("offsetof(struct ibv_send_wr, sg_list)", offset_of!(WorkRequest, list)),
            ("offsetof(struct ibv_send_wr, num_sge)", offset_of!(WorkRequest, count)),
            ("offsetof(struct ibv_send_wr, send_flags)", SEND_FLAGS),
            ("IBV_SEND_INLINE", SEND_INLINE as _),
            ("IBV_ACCESS_LOCAL_WRITE", LOCAL_WRITE as _),
            ("IBV_ACCESS_REMOTE_WRITE", REMOTE_WRITE as _),
            ("IBV_ACCESS_REMOTE_READ", REMOTE_READ as _),
            ("IBV_ACCESS_REMOTE_ATOMIC", REMOTE_ATOMIC as _),
            ("IBV_ACCESS_ZERO_BASED", ZERO_BASED as _),
            ("IBV_ACCESS_ON_DEMAND", ON_DEMAND as _),
            ("IBV_ACCESS_RELAXED_ORDERING", RELAXED_ORDERING as _),
            ("IBV_REREG_MR_CHANGE_TRANSLATION", REREG_CHANGE_TRANSLATION as _),
            ("IBV_REREG_MR_CHANGE_ACCESS", REREG_CHANGE_ACCESS as _),
            ("-IBV_REREG_MR_ERR_INPUT", -REREG_ERR_INPUT as _),
        ];
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-include", "infiniband/verbs.h", "-xc", "-"]);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        for (fact, ours) in facts {
            writeln!(
                compiler.stdin.as_ref().unwrap(),
                "_Static_assert({fact} == {ours}, \"{fact}\");"
            )
            .unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}

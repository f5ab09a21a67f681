//! The part of libfabric's stable ABI that an import needs: `rdma/fabric.h` and `rdma/fi_ext.h`.

use std::ffi::{c_char, c_int, c_void, CStr};

pub(super) const MR_CACHE: &CStr = c"mr_cache";
/// 1.13, which introduced imports.
pub(super) const VERSION: u32 = (1 << 16) | 13;
pub(super) const CLASS_MEM_MONITOR: usize = 23;

pub(super) type FabricFn =
    unsafe extern "C" fn(*const FabricAttr, *mut *mut c_void, *mut c_void) -> c_int;
pub(super) type ParamGetFn = unsafe extern "C" fn(*mut c_void, *const c_char, *mut c_void) -> c_int;
pub(super) type OpenFn = unsafe extern "C" fn(
    u32,
    *const c_char,
    *mut c_void,
    usize,
    u64,
    *mut *mut Fid,
    *mut c_void,
) -> c_int;

/// The start of `struct fi_fabric_attr`.
#[repr(C)]
pub(super) struct FabricAttr {
    fabric: *mut c_void,
    name: *const c_char,
    /// The core provider, and then any layered over it, with semicolons between them.
    pub(super) providers: *const c_char,
}

/// `struct fid`
#[repr(C)]
pub(super) struct Fid {
    pub(super) class: usize,
    pub(super) context: *mut c_void,
    pub(super) ops: *const Ops,
}

/// The start of `struct fi_ops`.
#[repr(C)]
pub(super) struct Ops {
    pub(super) size: usize,
    pub(super) close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub(super) bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
}

/// `struct fid_mem_monitor`
#[repr(C)]
pub(super) struct MemMonitor {
    pub(super) fid: Fid,
    pub(super) export_ops: &'static MonitorOps,
    pub(super) import_ops: *const NotifyOps,
}

/// `struct fi_ops_mem_monitor`
#[repr(C)]
pub(super) struct MonitorOps {
    pub(super) size: usize,
    pub(super) start: unsafe extern "C" fn(*mut MemMonitor) -> c_int,
    pub(super) stop: unsafe extern "C" fn(*mut MemMonitor),
    pub(super) subscribe: unsafe extern "C" fn(*mut MemMonitor, usize, usize) -> c_int,
    pub(super) unsubscribe: unsafe extern "C" fn(*mut MemMonitor, usize, usize),
    pub(super) valid: unsafe extern "C" fn(*mut MemMonitor, usize, usize) -> bool,
}

/// `struct fi_ops_mem_notify`
#[repr(C)]
pub(super) struct NotifyOps {
    pub(super) size: usize,
    pub(super) notify: unsafe extern "C" fn(*mut MemMonitor, *const c_void, usize),
}

//! The part of libfabric's stable ABI that an import needs: `rdma/fabric.h` and `rdma/fi_ext.h`.

use std::ffi::{c_char, c_int, c_void, CStr};

pub const MR_CACHE: &CStr = c"mr_cache";
/// 1.13, which introduced imports.
pub const VERSION: u32 = (1 << 16) | 13;
pub const CLASS_MEM_MONITOR: usize = 23;

pub type FabricFn = unsafe extern "C" fn(*mut c_void, *mut *mut c_void, *mut c_void) -> c_int;
pub type OpenFn = unsafe extern "C" fn(
    u32,
    *const c_char,
    *mut c_void,
    usize,
    u64,
    *mut *mut Fid,
    *mut c_void,
) -> c_int;

/// `struct fid`
#[repr(C)]
pub struct Fid {
    pub class: usize,
    pub context: *mut c_void,
    pub ops: *const Ops,
}

/// The start of `struct fi_ops`.
#[repr(C)]
pub struct Ops {
    pub size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
}

/// `struct fid_mem_monitor`
#[repr(C)]
pub struct MemMonitor {
    pub fid: Fid,
    pub export_ops: &'static MonitorOps,
    pub import_ops: *const NotifyOps,
}

/// `struct fi_ops_mem_monitor`
#[repr(C)]
pub struct MonitorOps {
    pub size: usize,
    pub start: extern "C" fn(*mut MemMonitor) -> c_int,
    pub stop: extern "C" fn(*mut MemMonitor),
    pub subscribe: extern "C" fn(*mut MemMonitor, *const c_void, usize) -> c_int,
    pub unsubscribe: extern "C" fn(*mut MemMonitor, *const c_void, usize),
    pub valid: extern "C" fn(*mut MemMonitor, *const c_void, usize) -> bool,
}

/// `struct fi_ops_mem_notify`
#[repr(C)]
pub struct NotifyOps {
    pub size: usize,
    pub notify: unsafe extern "C" fn(*mut MemMonitor, *const c_void, usize),
}

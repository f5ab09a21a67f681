//! The layouts of `opal/mca/rcache/rcache.h`, which are the same from Open MPI 4.0 to 6.0.

use std::ffi::{c_char, c_int, c_void};

pub(super) const SUCCESS: c_int = 0;
pub(super) const ERROR: c_int = -1;
pub(super) const FLAG_CACHE_BYPASS: u32 = 1;
pub(super) const FLAG_ACCELERATOR_MEMORY: u32 = 8;

pub(super) type Registration = *mut c_void;
pub(super) type RegisterMem =
    unsafe extern "C" fn(*mut c_void, usize, usize, Registration) -> c_int;
pub(super) type Get =
    unsafe extern "C" fn(*mut Module, usize, usize, u32, i32, *mut Registration) -> c_int;
pub(super) type Init = unsafe extern "C" fn(*mut Resources) -> *mut Module;
pub(super) type Create =
    unsafe extern "C" fn(*const c_char, *mut c_void, *mut Resources) -> *mut Module;

/// `mca_rcache_base_resources_t`
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Resources {
    pub(super) name: *const c_char,
    pub(super) data: *mut c_void,
    pub(super) registration_size: usize,
    pub(super) register_mem: RegisterMem,
    pub(super) deregister_mem: unsafe extern "C" fn(*mut c_void, Registration) -> c_int,
}

/// The start of `mca_rcache_base_module_t`.
#[repr(C)]
pub(super) struct Module {
    component: *mut Component,
    pub(super) methods: Methods,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Methods {
    pub(super) get: Get,
    pub(super) put: unsafe extern "C" fn(*mut Module, Registration) -> c_int,
    /// Nothing calls it.
    pub(super) find: usize,
    pub(super) invalidate: unsafe extern "C" fn(*mut Module, usize, usize) -> c_int,
    pub(super) finalize: unsafe extern "C" fn(*mut Module),
}

/// The start of `mca_rcache_base_component_t`.
#[repr(C)]
pub(super) struct Component {
    versions: [u8; 84],
    pub(super) name: [u8; 64],
    rest: [u8; 116],
    pub(super) init: Option<Init>,
}

/// The end of `mca_rcache_base_registration_t`. What comes before it is longer in a debug build.
#[repr(C)]
pub(super) struct Bounds {
    pub(super) first: usize,
    pub(super) last: usize,
    allocation: usize,
    pub(super) references: std::sync::atomic::AtomicI32,
}

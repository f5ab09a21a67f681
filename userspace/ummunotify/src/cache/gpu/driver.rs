//! Asks the CUDA or HIP library that the program has loaded which allocation an address is in.

use crate::library::LoadedLibrary;
use std::{
    ffi::{c_int, c_void, CStr},
    sync::OnceLock,
};

// Both libraries give their attributes these numbers.
const MEMORY_TYPE: c_int = 2;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
/// It is false for pools, and for ranges that the program has mapped itself.
const IS_LEGACY_IPC_CAPABLE: c_int = 10;

const DEVICE_MEMORY: u64 = 2;

const HIP_LIBRARIES: [&CStr; 3] = [c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so"];

type GetAttribute = unsafe extern "C" fn(*mut c_void, c_int, usize) -> c_int;
type GetError = extern "C" fn() -> c_int;

pub(super) struct Driver {
    get_attribute: GetAttribute,
    /// HIP would give the program's next check the error of a call of ours.
    take_error: Option<GetError>,
}

impl Driver {
    /// It loads nothing. The library that it finds stays loaded.
    pub(super) fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<Driver> = OnceLock::new();
        // SAFETY: These are their types in `cuda.h` and `hip_runtime_api.h`.
        let cuda = || unsafe {
            let get_attribute =
                LoadedLibrary::find(c"libcuda.so.1")?.function(c"cuPointerGetAttribute")?;
            Some(Self { get_attribute, take_error: None })
        };
        // SAFETY: As above.
        let hip = || unsafe {
            let library = HIP_LIBRARIES.into_iter().find_map(LoadedLibrary::find)?;
            let get_attribute = library.function(c"hipPointerGetAttribute")?;
            Some(Self { get_attribute, take_error: Some(library.function(c"hipGetLastError")?) })
        };
        FOUND.get().or_else(|| cuda().or_else(hip).map(|driver| FOUND.get_or_init(|| driver)))
    }

    #[inline]
    fn attribute(&self, attribute: c_int, address: usize) -> Option<u64> {
        let mut value = 0u64;
        // SAFETY: None of our attributes is wider. It does not touch the memory at the address.
        if unsafe { (self.get_attribute)((&raw mut value).cast(), attribute, address) } == 0 {
            return Some(value);
        }
        self.take_error.map(|take| take()).and(None)
    }

    /// The id of the allocation at `address`, which no later allocation gets.
    #[inline]
    pub(super) fn buffer_id(&self, address: usize) -> Option<u64> {
        self.attribute(BUFFER_ID, address)
    }

    /// Whether it is from `cudaMalloc` or `hipMalloc`. Other kinds can get new pages under the same id.
    pub(super) fn is_a_plain_allocation(&self, address: usize) -> bool {
        self.attribute(MEMORY_TYPE, address) == Some(DEVICE_MEMORY)
            && self.attribute(IS_MANAGED, address) == Some(0)
            && self.attribute(IS_LEGACY_IPC_CAPABLE, address).is_some_and(|it| it != 0)
    }
}

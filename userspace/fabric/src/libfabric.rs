//! Finds the libfabric that the process has loaded, behind the functions that we interpose.

use crate::ffi::{FabricFn, OpenFn};
use std::{
    ffi::{c_void, CStr, CString},
    mem::transmute,
    sync::OnceLock,
};

pub struct Libfabric {
    pub fabric: FabricFn,
    /// Releases before 1.13 lack it.
    pub open: Option<OpenFn>,
}

/// A plugin may have loaded it privately, or under another name, so look at what is mapped.
///
/// The handle is never closed: libfabric must outlive the import.
fn handle() -> Option<*mut c_void> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mapped = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let is_libfabric =
        |path: &&str| path.rsplit('/').next().is_some_and(|name| name.starts_with("libfabric"));
    let mut candidates = std::iter::once("libfabric.so.1").chain(mapped.filter(is_libfabric));
    candidates.find_map(|path| {
        let path = CString::new(path).ok()?;
        // SAFETY: With `RTLD_NOLOAD`, it runs no code.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(handle)
    })
}

pub fn find() -> Option<&'static Libfabric> {
    static FOUND: OnceLock<Libfabric> = OnceLock::new();
    FOUND.get().or_else(|| {
        let handle = handle();
        // Another interposer comes before libfabric itself.
        let symbol = |name: &CStr| {
            // SAFETY: The handles and the name are valid.
            let look_up = |handle| unsafe { libc::dlsym(handle, name.as_ptr()) };
            let mut found = [libc::RTLD_NEXT].into_iter().chain(handle).map(look_up);
            found.find(|symbol| !symbol.is_null())
        };
        let (fabric, open) = (symbol(c"fi_fabric")?, symbol(c"fi_open"));
        // SAFETY: That is its type in `rdma/fabric.h`.
        let fabric = unsafe { transmute::<*mut c_void, FabricFn>(fabric) };
        // SAFETY: As above.
        let open = open.map(|open| unsafe { transmute::<*mut c_void, OpenFn>(open) });
        Some(FOUND.get_or_init(|| Libfabric { fabric, open }))
    })
}

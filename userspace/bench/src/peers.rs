//! Each cache behind one interface, over the same backends.

use crate::workload::{cost, Keys};
use std::{
    cell::Cell,
    ffi::{c_char, c_int, c_void, CStr},
    io,
    ops::Range,
    ptr,
};
use ummunotify::{
    backend::verbs::{sideway::ibverbs::device::DeviceList, Verbs},
    Access, Backend, Builder, Cache, Policy, Sharing,
};

/// What every cache is asked for.
pub const ACCESS: Access = Access::READ.union(Access::WRITE);

pub trait Peer {
    /// Looks `range` up, and releases it.
    fn get_and_drop(&self, range: Range<usize>);

    /// Does the same, and returns a number that changes if that took a new registration.
    fn identity(&self, range: Range<usize>) -> u64;
}

/// A backend that does nothing.
pub struct NoOp;

impl Backend for NoOp {
    type Region = u64;

    unsafe fn register(&self, _: Range<usize>, _: Access) -> io::Result<u64> {
        Ok(0)
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

pub fn soft_roce() -> Verbs {
    let context = DeviceList::new().unwrap().get(0).expect("no RDMA device").open().unwrap();
    Verbs::new(context.alloc_pd().unwrap())
}

/// Registers with no cache.
pub fn bare<B: Backend>(backend: &B, range: Range<usize>) -> B::Region {
    // SAFETY: No device ever writes to the memory.
    unsafe { backend.register(range, ACCESS) }.unwrap()
}

pub fn ours<B: Backend>(backend: B, max_entries: usize) -> Builder<B> {
    Cache::builder(backend).policy(Policy::Required).max_entries(max_entries).max_bytes(usize::MAX)
}

impl<B: Backend, S: Sharing> Peer for Cache<B, S> {
    #[inline(always)]
    fn get_and_drop(&self, range: Range<usize>) {
        // SAFETY: No device ever touches the memory.
        let handle = unsafe { self.get(range, ACCESS) }.unwrap();
        // The transfer would be here, so the compiler may not fold the get into the drop.
        // SAFETY: It is no instruction.
        unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
        drop(handle);
    }

    fn identity(&self, range: Range<usize>) -> u64 {
        self.get_and_drop(range);
        self.stats().registrations
    }
}

#[repr(C)]
struct Callbacks {
    context: *const c_void,
    pin: unsafe extern "C" fn(*const c_void, usize, usize) -> *mut c_void,
    unpin: unsafe extern "C" fn(*mut c_void),
}

extern "C" {
    fn peer_ucx_create(callbacks: *const Callbacks, max_regions: usize) -> *mut c_void;
    fn ucs_rcache_destroy(rcache: *mut c_void);
    fn ucs_rcache_get(
        rcache: *mut c_void,
        address: usize,
        length: usize,
        alignment: usize,
        protection: c_int,
        arg: *mut c_void,
        region: &mut *mut c_void,
    ) -> i8;
    fn ucs_rcache_region_put(rcache: *mut c_void, region: *mut c_void);
    static peer_ucp_name: c_char;
    fn peer_ucp_create() -> *mut c_void;
    fn peer_ucp_add(cache: *mut c_void, start: usize, end: usize);
    fn peer_ucp_hits(cache: *mut c_void, starts: *const usize, count: usize, length: usize);
    fn peer_fabric_open() -> *mut c_void;
    fn peer_fabric_use(domain: *mut c_void, address: usize, length: usize) -> u64;
}

thread_local! {
    static UCX_REGISTRATIONS: Cell<u64> = const { Cell::new(0) };
}

/// UCX's `ucs_rcache`, with its own memory hooks.
pub struct Ucx(*mut c_void);

// SAFETY: The cache does its own locking.
unsafe impl Sync for Ucx {}

impl Ucx {
    pub fn new<B: Backend + 'static>(backend: B, max_entries: usize) -> Self {
        unsafe extern "C" fn pin<B: Backend>(
            context: *const c_void,
            start: usize,
            end: usize,
        ) -> *mut c_void {
            UCX_REGISTRATIONS.set(UCX_REGISTRATIONS.get() + 1);
            // SAFETY: The context is the leaked backend, and no device touches the memory.
            let region = unsafe { (*context.cast::<B>()).register(start..end, ACCESS) };
            region.map_or(ptr::null_mut(), |region| Box::into_raw(Box::new(region)).cast())
        }
        unsafe extern "C" fn unpin<B: Backend>(region: *mut c_void) {
            // SAFETY: It comes from `pin`, once.
            drop(unsafe { Box::from_raw(region.cast::<B::Region>()) });
        }
        let context = Box::into_raw(Box::new(backend)).cast_const().cast();
        let callbacks =
            Box::leak(Box::new(Callbacks { context, pin: pin::<B>, unpin: unpin::<B> }));
        // SAFETY: The callbacks live for ever.
        let rcache = unsafe { peer_ucx_create(callbacks, max_entries) };
        assert!(!rcache.is_null(), "UCX cannot create its cache");
        Self(rcache)
    }
}

impl Peer for Ucx {
    #[inline(always)]
    fn get_and_drop(&self, range: Range<usize>) {
        let (mut region, rights) = (ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: The cache is alive, and the region is put only if it was got.
        unsafe {
            let len = range.end - range.start;
            assert_eq!(
                ucs_rcache_get(
                    self.0,
                    range.start,
                    len,
                    4096,
                    rights,
                    ptr::null_mut(),
                    &mut region
                ),
                0
            );
            ucs_rcache_region_put(self.0, region);
        }
    }

    fn identity(&self, range: Range<usize>) -> u64 {
        self.get_and_drop(range);
        UCX_REGISTRATIONS.get()
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        // SAFETY: The cache is ours, and no region of it is held.
        unsafe { ucs_rcache_destroy(self.0) };
    }
}

/// The hit that UCP inlines, as `ucp.h` gives it.
pub struct Ucp(*mut c_void);

impl Ucp {
    /// Says whether it was built from UCX's source.
    pub fn name() -> &'static str {
        // SAFETY: It is a constant C string.
        unsafe { CStr::from_ptr(&raw const peer_ucp_name) }.to_str().unwrap()
    }

    pub fn over(buffers: &[Range<usize>]) -> Self {
        // SAFETY: The calls take only numbers, and the cache that the first returns.
        unsafe {
            let cache = peer_ucp_create();
            buffers.iter().for_each(|buffer| peer_ucp_add(cache, buffer.start, buffer.end));
            Self(cache)
        }
    }

    /// Nanoseconds per key, the loop included.
    pub fn hits(&self, Keys { starts, len }: &Keys) -> f64 {
        // SAFETY: The cache is never freed, and there are that many keys.
        cost(1, || unsafe { peer_ucp_hits(self.0, starts.as_ptr(), starts.len(), *len) })
            / starts.len() as f64
    }
}

/// A domain of libfabric's verbs provider. A process can have only one set of its options.
pub struct Fabric(*mut c_void);

impl Fabric {
    pub fn new(monitor: &str, max_entries: usize) -> Self {
        std::env::set_var("FI_MR_CACHE_MONITOR", monitor);
        std::env::set_var("FI_MR_CACHE_MAX_COUNT", max_entries.to_string());
        // SAFETY: It takes no arguments.
        let domain = unsafe { peer_fabric_open() };
        assert!(!domain.is_null(), "libfabric cannot open a verbs domain");
        Self(domain)
    }
}

impl Peer for Fabric {
    #[inline(always)]
    fn get_and_drop(&self, range: Range<usize>) {
        self.identity(range);
    }

    #[inline(always)]
    fn identity(&self, range: Range<usize>) -> u64 {
        // SAFETY: The domain is open, and no device touches the memory.
        unsafe { peer_fabric_use(self.0, range.start, range.end - range.start) }
    }
}

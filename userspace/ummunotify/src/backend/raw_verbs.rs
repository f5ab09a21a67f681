//! Memory regions of libibverbs, from a raw `ibv_pd`.
//!
//! It calls the libibverbs that the process has loaded, so building it needs no headers, and a
//! program that does not use it needs no library.

use super::{Access, Backend};
use std::{
    ffi::{c_int, c_uint, c_void, CStr},
    io,
    ops::Range,
    ptr::NonNull,
};

/// `IBV_ACCESS_RELAXED_ORDERING`, for [`RawVerbs::with_flags`]. A device that lacks it ignores it.
pub const RELAXED_ORDERING: u32 = 1 << 20;

/// The `IBV_ACCESS_` bits. Local reading needs none, and any remote change needs local writing.
#[doc(hidden)]
pub fn flags(access: Access) -> u32 {
    let writes = Access::WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    [(writes, 1), (Access::REMOTE_WRITE, 2), (Access::REMOTE_READ, 4), (Access::REMOTE_ATOMIC, 8)]
        .into_iter()
        .filter_map(|(ours, theirs)| access.intersects(ours).then_some(theirs))
        .sum()
}

/// `struct ibv_mr`
#[repr(C)]
struct Mr {
    context: *mut c_void,
    pd: *mut c_void,
    address: *mut c_void,
    length: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}

type Register =
    unsafe extern "C" fn(NonNull<c_void>, usize, usize, u64, c_uint) -> Option<NonNull<Mr>>;
type Deregister = unsafe extern "C" fn(NonNull<Mr>) -> c_int;

/// Registers memory in a protection domain that the caller owns.
///
/// A key opens its whole region, and stays valid while the entry is cached. Give remote access only
/// to peers that you trust.
#[derive(Debug)]
pub struct RawVerbs {
    domain: NonNull<c_void>,
    extra_flags: u32,
    register: Register,
    deregister: Deregister,
}

// SAFETY: libibverbs lets any thread use a protection domain.
unsafe impl Send for RawVerbs {}
// SAFETY: As above.
unsafe impl Sync for RawVerbs {}

impl RawVerbs {
    /// A backend for the `struct ibv_pd` at `domain`.
    ///
    /// # Safety
    ///
    /// The domain must come from the process's `libibverbs.so.1`, and outlive the backend and all
    /// of its regions.
    pub unsafe fn new<T>(domain: *mut T) -> io::Result<Self> {
        let null = || io::Error::new(io::ErrorKind::InvalidInput, "the protection domain is null");
        let domain = NonNull::new(domain.cast()).ok_or_else(null)?;
        // SAFETY: It loads nothing new, so no constructor runs.
        let library = unsafe {
            libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
        };
        let missing = || {
            let message =
                "this process has not loaded a shared libibverbs of rdma-core 28 or later";
            io::Error::new(io::ErrorKind::Unsupported, message)
        };
        let library = NonNull::new(library).ok_or_else(missing)?;
        let find = |name: &CStr| {
            // SAFETY: The handle is open, and the name is a C string.
            NonNull::new(unsafe { libc::dlsym(library.as_ptr(), name.as_ptr()) })
                .ok_or_else(missing)
        };
        // SAFETY: These are the functions' types in <infiniband/verbs.h>.
        let (register, deregister) = unsafe {
            (
                std::mem::transmute::<NonNull<c_void>, Register>(find(c"ibv_reg_mr_iova2")?),
                std::mem::transmute::<NonNull<c_void>, Deregister>(find(c"ibv_dereg_mr")?),
            )
        };
        Ok(Self { domain, extra_flags: 0, register, deregister })
    }

    /// Adds these `IBV_ACCESS_` bits to every registration.
    ///
    /// The cache does not know of them. So ask for remote access in each get, and not here.
    #[must_use]
    pub fn with_flags(self, extra_flags: u32) -> Self {
        Self { extra_flags, ..self }
    }
}

impl Backend for RawVerbs {
    type Region = MemoryRegion;

    #[inline]
    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<MemoryRegion> {
        let (start, flags) = (range.start, flags(access) | self.extra_flags);
        // SAFETY: The domain is alive, the kernel pins the pages, and the caller answers for how
        // they are used.
        let raw = unsafe { (self.register)(self.domain, start, range.len(), start as u64, flags) };
        Ok(MemoryRegion {
            raw: raw.ok_or_else(io::Error::last_os_error)?,
            deregister: self.deregister,
        })
    }

    fn rejects_unmapped(&self) -> bool {
        const ON_DEMAND: u32 = 1 << 6;
        self.extra_flags & ON_DEMAND == 0
    }
}

/// A registration of [`RawVerbs`].
#[derive(Debug)]
pub struct MemoryRegion {
    raw: NonNull<Mr>,
    deregister: Deregister,
}

// SAFETY: libibverbs lets any thread use a memory region, and we only read it.
unsafe impl Send for MemoryRegion {}
// SAFETY: As above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    #[inline]
    fn fields(&self) -> &Mr {
        // SAFETY: It lives until we deregister it.
        unsafe { self.raw.as_ref() }
    }

    /// The key for this side's work requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.fields().lkey
    }

    /// The key for a peer's.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.fields().rkey
    }

    /// The `struct ibv_mr`. Do not deregister it.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: It is ours, and is not used again.
        unsafe { (self.deregister)(self.raw) };
    }
}

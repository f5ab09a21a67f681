//! Memory regions of libibverbs, from a raw `ibv_pd`.
//!
//! It calls the libibverbs that the process has loaded, so building it needs no headers, and a
//! program that does not use it needs no library.

use super::{Access, Backend};
use crate::library::LoadedLibrary;
use std::{
    ffi::{c_int, c_uint, c_void, CStr},
    io,
    ops::Range,
    ptr::NonNull,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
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

/// The libibverbs that the process has loaded, if it has. It stays loaded from now on.
fn library() -> Option<LoadedLibrary> {
    LoadedLibrary::find(c"libibverbs.so.1")
}

/// Whether libibverbs may be leaving registered pages out of children, as under `RDMAV_FORK_SAFE`.
///
/// From release 51 it never does on a kernel that copies them. An earlier one may even there, and
/// will not say whether it does.
pub(crate) fn hides_pages_from_children() -> bool {
    const DISABLED: c_int = 0;
    const UNNEEDED: c_int = 2;
    // It asks the kernel each time, under a lock of libnl's that a forked child must not inherit.
    static NEVER_DOES: AtomicBool = AtomicBool::new(false);
    let Some(library) = (!NEVER_DOES.load(Relaxed)).then(library).flatten() else { return false };
    // SAFETY: That is its type in <infiniband/verbs.h>.
    let status =
        unsafe { library.function::<extern "C" fn() -> c_int>(c"ibv_is_fork_initialized") };
    let Some(status) = status else { return true };
    let release = || {
        let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: On success it fills in the structure, with a name that the loader keeps.
        let path = unsafe {
            (libc::dladdr(status as _, info.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(info.assume_init().dli_fname))
        };
        release_of(std::path::Path::new(path?.to_str().ok()?))
    };
    match status() {
        DISABLED => false,
        UNNEEDED if release() >= Some(51) => {
            NEVER_DOES.store(true, Relaxed);
            false
        }
        _ => true,
    }
}

/// The release of rdma-core that the libibverbs at `path` is from, by the name of its real file.
#[doc(hidden)]
pub fn release_of(path: &std::path::Path) -> Option<u32> {
    path.canonicalize().ok()?.file_name()?.to_str()?.split('.').nth(4)?.parse().ok()
}

/// Fails if `extra_flags` would give peers rights that no get has asked for.
#[doc(hidden)]
pub fn check_extra_flags(extra_flags: u32) -> io::Result<()> {
    const REMOTE: u32 = 2 | 4 | 8;
    let message = "the extra flags give remote access: ask for that in each get instead";
    (extra_flags & REMOTE == 0)
        .then_some(())
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// Registers memory in a protection domain that the caller owns.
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
    /// of its registrations.
    pub unsafe fn new<T>(domain: *mut T) -> io::Result<Self> {
        let null = || io::Error::new(io::ErrorKind::InvalidInput, "the protection domain is null");
        let domain = NonNull::new(domain.cast()).ok_or_else(null)?;
        let missing = || {
            let message =
                "this process has not loaded a shared libibverbs of rdma-core 28 or later";
            io::Error::new(io::ErrorKind::Unsupported, message)
        };
        // SAFETY: These are the functions' types in <infiniband/verbs.h>.
        let find = |it: LoadedLibrary| unsafe {
            it.function(c"ibv_reg_mr_iova2").zip(it.function(c"ibv_dereg_mr"))
        };
        let (register, deregister) = library().and_then(find).ok_or_else(missing)?;
        Ok(Self { domain, extra_flags: 0, register, deregister })
    }

    /// Adds these `IBV_ACCESS_` bits to every registration.
    ///
    /// Ask for remote access in each get: with such a bit here, every registration fails.
    #[must_use]
    pub fn with_flags(self, extra_flags: u32) -> Self {
        Self { extra_flags, ..self }
    }
}

impl Backend for RawVerbs {
    type Region = MemoryRegion;

    #[inline]
    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<MemoryRegion> {
        check_extra_flags(self.extra_flags)?;
        let (start, flags) = (range.start, flags(access) | self.extra_flags);
        // SAFETY: The domain is alive, the kernel pins the pages, and the caller answers for how
        // they are used.
        let raw = unsafe { (self.register)(self.domain, start, range.len(), start as u64, flags) };
        Ok(MemoryRegion {
            raw: raw.ok_or_else(io::Error::last_os_error)?,
            deregister: self.deregister,
        })
    }

    fn takes_any_bytes(&self) -> bool {
        true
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

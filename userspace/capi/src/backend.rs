//! The backends: two C callbacks, or libibverbs.

use crate::boundary::{required, Context, Result};
use parking_lot::RwLock;
use std::{
    ffi::{c_int, c_void},
    io,
    mem::ManuallyDrop,
    ops::Range,
    time::Duration,
};
use ummunotify::{
    backend::raw_verbs::{MemoryRegion, RawVerbs},
    is_an_evictor, uncancelled, Access, Backend,
};

/// The local device reads the memory, as for a send. No access bit implies another.
pub const UMMUNOTIFY_ACCESS_READ: u32 = 1;
/// The local device writes the memory, as for a receive.
pub const UMMUNOTIFY_ACCESS_WRITE: u32 = 2;
/// A peer reads the memory.
pub const UMMUNOTIFY_ACCESS_REMOTE_READ: u32 = 4;
/// A peer writes the memory.
pub const UMMUNOTIFY_ACCESS_REMOTE_WRITE: u32 = 8;
/// A peer performs atomic operations on the memory.
pub const UMMUNOTIFY_ACCESS_REMOTE_ATOMIC: u32 = 16;

// The literals are for cbindgen.
const _: () = assert!(
    UMMUNOTIFY_ACCESS_READ == Access::READ.bits() as u32
        && UMMUNOTIFY_ACCESS_WRITE == Access::WRITE.bits() as u32
        && UMMUNOTIFY_ACCESS_REMOTE_READ == Access::REMOTE_READ.bits() as u32
        && UMMUNOTIFY_ACCESS_REMOTE_WRITE == Access::REMOTE_WRITE.bits() as u32
        && UMMUNOTIFY_ACCESS_REMOTE_ATOMIC == Access::REMOTE_ATOMIC.bits() as u32
);

/// Pins memory for a device.
///
/// The callbacks run on any thread that uses the cache or puts a handle, and perhaps at the same
/// time. With `UMMUNOTIFY_CACHE_REAPER`, `deregister_region` also runs on the library's own thread, to
/// unpin freed memory, and in a get on another cache that needs memory. Those calls never overlap any
/// other callback of this cache's.
#[repr(C)]
pub struct CBackend {
    /// Registers a page-aligned range, which may be wider than what was asked for, and stores
    /// whatever stands for it in `region`. Returns 0 or an errno value, of either sign. ENOMEM
    /// makes the cache evict idle entries and try again.
    pub register_region: Option<
        extern "C" fn(
            context: *mut c_void,
            address: *mut c_void,
            length: usize,
            access: u32,
            region: &mut *mut c_void,
        ) -> c_int,
    >,
    /// Called exactly once for each registration.
    pub deregister_region: Option<extern "C" fn(context: *mut c_void, region: *mut c_void)>,
    /// It must stay valid until the cache is destroyed and its last handle is put.
    pub context: *mut c_void,
    /// Set it if `register_region` always fails on memory that is not mapped, as pinning does.
    /// That spares each miss a system call.
    pub rejects_unmapped: bool,
}

type Register = extern "C" fn(*mut c_void, *mut c_void, usize, u32, &mut *mut c_void) -> c_int;
type Deregister = extern "C" fn(*mut c_void, *mut c_void);

/// The backend of every C cache.
pub(crate) struct Pinner {
    way: Way,
    max_len: usize,
    pub(crate) stays_on_own_threads: bool,
}

enum Way {
    Callbacks {
        register: Register,
        deregister: Deregister,
        context: Context,
        rejects_unmapped: bool,
        /// The program's own threads share it, and an evictor takes it alone. So a program with one
        /// thread needs no lock in its callbacks.
        lock: RwLock<()>,
    },
    Verbs(RawVerbs),
}

impl Pinner {
    pub(crate) fn callbacks(backend: Option<&CBackend>, max_len: usize) -> Result<Self> {
        let backend = required(backend, "backend")?;
        let way = Way::Callbacks {
            register: required(backend.register_region, "register_region")?,
            deregister: required(backend.deregister_region, "deregister_region")?,
            context: Context::new(backend.context),
            rejects_unmapped: backend.rejects_unmapped,
            lock: RwLock::new(()),
        };
        Ok(Self { way, max_len, stays_on_own_threads: true })
    }

    pub(crate) fn verbs(verbs: RawVerbs) -> Self {
        Self { way: Way::Verbs(verbs), max_len: usize::MAX, stays_on_own_threads: false }
    }
}

/// The header's inline code reads `value`, so its place is part of the ABI.
#[repr(C)]
pub(crate) struct Region {
    pub(crate) value: Context,
    owner: ManuallyDrop<Owner>,
}

enum Owner {
    Callbacks(Deregister, Context),
    Verbs(MemoryRegion),
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let owner = unsafe { ManuallyDrop::take(&mut self.owner) };
        // A put and a hit are too short to put off a cancellation themselves, and can end here.
        uncancelled(|| match owner {
            Owner::Callbacks(deregister, context) => deregister(context.get(), self.value.get()),
            Owner::Verbs(region) => drop(region),
        });
    }
}

impl Backend for Pinner {
    type Region = Region;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        let (value, owner) = match self.way {
            Way::Callbacks { register, deregister, context, ref lock, .. } => {
                let _shared = (!is_an_evictor()).then(|| lock.read_recursive());
                let (address, mut value) = (range.start as *mut c_void, std::ptr::null_mut());
                match register(
                    context.get(),
                    address,
                    range.len(),
                    access.bits().into(),
                    &mut value,
                ) {
                    0 => (value, Owner::Callbacks(deregister, context)),
                    errno => return Err(io::Error::from_raw_os_error(errno.saturating_abs())),
                }
            }
            Way::Verbs(ref verbs) => {
                // SAFETY: Our caller makes the same promise.
                let region = unsafe { verbs.register(range, access) }?;
                (region.as_ptr(), Owner::Verbs(region))
            }
        };
        Ok(Region { value: Context::new(value), owner: ManuallyDrop::new(owner) })
    }

    fn max_len(&self) -> usize {
        self.max_len
    }

    fn release(&self, region: Region) -> Option<Region> {
        /// The evictor may itself be inside a callback of this cache's.
        const PATIENCE: Duration = Duration::from_millis(100);
        let _shared = match &self.way {
            Way::Callbacks { lock, .. } if is_an_evictor() => match lock.try_write_for(PATIENCE) {
                None => return Some(region),
                alone => (alone, None),
            },
            Way::Callbacks { lock, .. } => (None, Some(lock.read_recursive())),
            Way::Verbs(_) => (None, None),
        };
        drop(region);
        None
    }

    fn releases_on_any_thread(&self) -> bool {
        !self.stays_on_own_threads
    }

    fn takes_any_bytes(&self) -> bool {
        matches!(self.way, Way::Verbs(_))
    }

    fn rejects_unmapped(&self) -> bool {
        match &self.way {
            Way::Callbacks { rejects_unmapped, .. } => *rejects_unmapped,
            Way::Verbs(verbs) => verbs.rejects_unmapped(),
        }
    }
}

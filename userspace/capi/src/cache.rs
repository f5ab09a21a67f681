//! The registration cache.

use crate::{
    backend::{CBackend, Callbacks},
    boundary::{create, descriptor, destroy, range, required, status, value, Failure, Result},
    handle::CHandle,
};
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
};
use ummunotify::{Access, Builder, Cache, Error, Handle, Mode, Policy};

/// Take the policy from UMMUNOTIFY_CACHE, or else use AUTO.
pub const UMMUNOTIFY_POLICY_DEFAULT: u32 = 0;
/// Cache if the device is there. Otherwise register for each get.
pub const UMMUNOTIFY_POLICY_AUTO: u32 = 1;
/// Cache, or fail to create.
pub const UMMUNOTIFY_POLICY_REQUIRED: u32 = 2;
/// Register for each get.
pub const UMMUNOTIFY_POLICY_OFF: u32 = 3;

/// Start a thread that releases the pins of freed memory while nobody calls the cache.
pub const UMMUNOTIFY_CACHE_REAPER: u32 = 1;

/// Keeps registrations for reuse. Once a call that replaces memory has returned, no thread's get
/// returns the old registration. GPU memory is out of scope.
pub struct CCache(Cache<Callbacks>);

/// The options of a cache. Zero it first: 0 means the default.
#[repr(C)]
#[derive(Default)]
pub struct Options {
    /// A `UMMUNOTIFY_POLICY_*` value.
    pub policy: u32,
    /// `UMMUNOTIFY_CACHE_*` bits.
    pub flags: u32,
    /// The default is UMMUNOTIFY_MAX_ENTRIES, or else 65,536.
    pub max_entries: usize,
    /// The default is UMMUNOTIFY_MAX_BYTES, or else three quarters of RLIMIT_MEMLOCK, up to a
    /// quarter of the machine's memory.
    pub max_bytes: usize,
    /// Widens registrations to multiples of this power of two, from 4 KiB to 32 MiB.
    pub alignment: usize,
    /// Must be zero.
    pub reserved: [u64; 4],
}

impl Options {
    fn apply(&self, builder: Builder<Callbacks>) -> Result<Builder<Callbacks>> {
        if self.flags & !UMMUNOTIFY_CACHE_REAPER != 0 || self.reserved != [0; 4] {
            let message = "the options have an unknown flag, or a reserved field that is not 0";
            return Err(Failure::invalid(message.into()));
        }
        let mut builder = match self.policy {
            UMMUNOTIFY_POLICY_DEFAULT => builder,
            UMMUNOTIFY_POLICY_AUTO => builder.policy(Policy::Auto),
            UMMUNOTIFY_POLICY_REQUIRED => builder.policy(Policy::Required),
            UMMUNOTIFY_POLICY_OFF => builder.policy(Policy::Off),
            other => return Err(Failure::invalid(format!("{other} is not a policy"))),
        };
        if self.max_entries != 0 {
            builder = builder.max_entries(self.max_entries);
        }
        if self.max_bytes != 0 {
            builder = builder.max_bytes(self.max_bytes);
        }
        if self.alignment != 0 {
            builder = builder.alignment(self.alignment);
        }
        Ok(builder.reaper(self.flags & UMMUNOTIFY_CACHE_REAPER != 0))
    }
}

/// A cache's counts since it was created, and its present size.
#[repr(C)]
pub struct CStats {
    /// Gets that an entry served.
    pub hits: u64,
    /// Gets that went to the backend.
    pub misses: u64,
    /// Registrations that the backend made. A miss can need more than one.
    pub registrations: u64,
    /// Idle entries dropped to make room.
    pub evictions: u64,
    /// Entries dropped in favour of a newer, overlapping one.
    pub superseded: u64,
    /// Entries invalidated because the mapping was removed.
    pub unmapped: u64,
    /// Entries invalidated because the pages changed in another way.
    pub replaced: u64,
    /// Entries dropped by invalidate or flush.
    pub requested: u64,
    /// Misses that stayed uncached because the device refused the watch.
    pub refused_watches: u64,
    /// Entries that a get can find now.
    pub entries: u64,
    /// The size of all registrations now, with those that only handles keep.
    pub pinned_bytes: u64,
    /// Zero.
    pub reserved: [u64; 5],
}

impl CCache {
    fn why_uncached(&self) -> Option<&Error> {
        match self.0.mode() {
            Mode::Cached => None,
            Mode::Uncached(reason) => Some(reason),
        }
    }
}

/// Creates a cache. `backend` is copied. `options` may be null.
///
/// Errors: -EINVAL for a bad option or environment variable; under the REQUIRED policy, whatever
/// prevents caching.
#[no_mangle]
pub extern "C" fn ummunotify_cache_create(
    backend: Option<&CBackend>,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut CCache>>,
) -> c_int {
    create(out, || {
        let builder = Cache::builder(Callbacks::new(required(backend, "backend")?)?);
        let cache = options.unwrap_or(&Options::default()).apply(builder)?.build()?;
        Ok(Box::into_raw(Box::new(CCache(cache))))
    })
}

/// Deregisters every region that no handle holds, and frees the cache. Null is allowed.
#[no_mangle]
pub extern "C" fn ummunotify_cache_destroy(cache: Option<Box<CCache>>) {
    destroy(cache);
}

/// Stores a handle to a registration that covers the range, with at least the
/// `UMMUNOTIFY_ACCESS_*` bits in `access`. A hit takes no lock and makes no system call.
///
/// Errors: -EINVAL for a bad range, -EFAULT for an unmapped one, or the backend's error.
///
/// # Safety
///
/// The registration can cover the range's neighbours. Let the device touch only the range.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_cache_get(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut CHandle>>,
) -> c_int {
    create(out, || {
        let unknown = || Failure::invalid(format!("the access {access:#x} has an unknown bit"));
        let access = u8::try_from(access).ok().and_then(Access::from_bits).ok_or_else(unknown)?;
        let (cache, range) = (required(cache, "cache")?, range(address, length)?);
        // SAFETY: Our caller makes the same promise.
        let handle = unsafe { cache.0.get(range, access) }?;
        Ok(Handle::into_raw(handle).cast().as_ptr())
    })
}

/// Drops every entry that overlaps the range. One in use is deregistered at its last put.
#[no_mangle]
pub extern "C" fn ummunotify_cache_invalidate(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
) -> c_int {
    status(|| Ok(required(cache, "cache")?.0.invalidate(range(address, length)?)?))
}

/// Drops every entry. One in use is deregistered at its last put.
#[no_mangle]
pub extern "C" fn ummunotify_cache_flush(cache: Option<&CCache>) -> c_int {
    status(|| Ok(required(cache, "cache")?.0.flush()?))
}

/// Drops the entries whose memory has changed. Every get does this too.
#[no_mangle]
pub extern "C" fn ummunotify_cache_drain(cache: Option<&CCache>) -> c_int {
    status(|| Ok(required(cache, "cache")?.0.drain()?))
}

/// Returns 0 if it is caching. Otherwise it registers for each get, and the error says why.
#[no_mangle]
pub extern "C" fn ummunotify_cache_mode(cache: Option<&CCache>) -> c_int {
    status(|| required(cache, "cache")?.why_uncached().map_or(Ok(()), |why| Err(why.into())))
}

/// Returns a descriptor that polls readable when there is something to drain.
///
/// Do not read or close it. It fails if the cache is not caching.
#[no_mangle]
pub extern "C" fn ummunotify_cache_fd(cache: Option<&CCache>) -> c_int {
    value(|| {
        let cache = required(cache, "cache")?;
        descriptor(cache.0.fd(), cache.why_uncached())
    })
}

/// Stores the counts, as of the last drain. It visits every entry.
#[no_mangle]
pub extern "C" fn ummunotify_cache_stats(
    cache: Option<&CCache>,
    out: Option<&mut MaybeUninit<CStats>>,
) -> c_int {
    status(|| {
        let cache = required(cache, "cache")?;
        if let Some(forked @ Error::Forked) = cache.why_uncached() {
            return Err(forked.into());
        }
        let stats = cache.0.stats();
        required(out, "out")?.write(CStats {
            hits: stats.hits,
            misses: stats.misses,
            registrations: stats.registrations,
            evictions: stats.evictions,
            superseded: stats.superseded,
            unmapped: stats.invalidations.unmapped,
            replaced: stats.invalidations.replaced,
            requested: stats.invalidations.requested,
            refused_watches: stats.refused_watches,
            entries: stats.entries as u64,
            pinned_bytes: stats.pinned_bytes as u64,
            reserved: [0; 5],
        });
        Ok(())
    })
}

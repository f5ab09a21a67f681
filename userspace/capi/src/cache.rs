//! Using a cache.

use crate::{
    backend::Pinner,
    boundary::{create, descriptor, destroy, range, required, status, value, Failure},
    handle::{self, CHandle},
};
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::null_mut,
};
use ummunotify::{Access, Cache, Error, LocalCache, Mode};

/// Keeps registrations for reuse. Once a call that replaces memory has returned, no thread's get
/// returns the old registration.
pub struct CCache(pub(crate) Kind);

pub(crate) enum Kind {
    Local(LocalCache<Pinner>),
    Shared(Cache<Pinner>),
}

/// Evaluates `$body` with `$cache` as either kind.
macro_rules! either {
    ($outer:expr, |$cache:ident| $body:expr) => {
        match &$outer.0 {
            Kind::Local($cache) => $body,
            Kind::Shared($cache) => $body,
        }
    };
}

/// Checks the arguments of a get, evaluates `$get` with either kind, and stores its handle.
macro_rules! get_with {
    ($outer:expr, $bits:expr, $out:expr, |$cache:ident, $access:ident| $get:expr) => {
        create($out, || {
            let $access = access_from($bits)?;
            Ok(match &required($outer, "cache")?.0 {
                Kind::Local($cache) => handle::local($get?),
                Kind::Shared($cache) => handle::shared($get?),
            })
        })
    };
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
        match either!(self, |cache| cache.mode()) {
            Mode::Cached => None,
            Mode::Uncached(reason) => Some(reason),
        }
    }
}

/// Deregisters every registration that no handle holds, and frees the cache. Null is allowed.
#[no_mangle]
pub extern "C" fn ummunotify_cache_destroy(cache: Option<Box<CCache>>) {
    destroy(cache);
}

/// Stores a handle to a registration that covers the range, with at least the
/// `UMMUNOTIFY_ACCESS_*` bits in `access`. A hit makes no system call. A registration with remote
/// access ends with its last put, unless the cache has `UMMUNOTIFY_CACHE_REMOTE_KEYS`.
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
    mut out: Option<&mut MaybeUninit<*mut CHandle>>,
) -> c_int {
    // SAFETY: Our caller makes the same promise.
    unsafe {
        if let (Some(cache), Some(out)) = (cache, &mut out) {
            if !out.write(ummunotify_cache_hit(cache, address, length, access)).is_null() {
                return 0;
            }
        }
        ummunotify_cache_get_slowly(cache, address, length, access, out)
    }
}

/// The second step of a get, which the inline code below calls if the first has returned null.
///
/// # Safety
///
/// As for a get.
#[no_mangle]
#[inline(never)]
pub unsafe extern "C" fn ummunotify_cache_get_slowly(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
    access: u32,
    mut out: Option<&mut MaybeUninit<*mut CHandle>>,
) -> c_int {
    let bytes = address as usize..(address as usize).wrapping_add(length);
    // SAFETY: Our caller makes the same promise.
    unsafe {
        let hit = cache.filter(|_| out.is_some()).and_then(|cache| match &cache.0 {
            Kind::Local(cache) => cache.quick_gpu_hit(bytes, access).map(handle::local),
            Kind::Shared(cache) => cache.quick_gpu_hit(bytes, access).map(handle::shared),
        });
        if let (Some(hit), Some(out)) = (hit, &mut out) {
            out.write(hit);
            return 0;
        }
        get_with!(cache, access, out, |cache, access| cache.get(range(address, length)?, access))
    }
}

/// The first step of a get, which the inline code below calls. It returns the handle for most
/// hits, and otherwise null.
///
/// # Safety
///
/// As for a get, and `cache` must not be null.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_cache_hit(
    cache: &CCache,
    address: *const c_void,
    length: usize,
    access: u32,
) -> *mut CHandle {
    let range = address as usize..(address as usize).wrapping_add(length);
    // SAFETY: Our caller makes the same promise.
    unsafe {
        match &cache.0 {
            Kind::Local(cache) => match cache.quick_hit(range, access) {
                Some(hit) => handle::local(hit),
                None => no_hit(),
            },
            Kind::Shared(_) => shared_hit(cache, range.start, range.end, access),
        }
    }
}

/// As a call, it keeps a hit from paying for a choice between two results.
#[cold]
#[inline(never)]
extern "C" fn no_hit() -> *mut CHandle {
    std::hint::black_box(null_mut())
}

/// It is apart so that a hit in a cache for one thread needs no stack frame.
///
/// # Safety
///
/// As for a get.
#[inline(never)]
unsafe extern "C" fn shared_hit(
    cache: &CCache,
    start: usize,
    end: usize,
    access: u32,
) -> *mut CHandle {
    let Kind::Shared(cache) = &cache.0 else { return null_mut() };
    // SAFETY: Our caller makes the same promise.
    unsafe { cache.quick_hit(start..end, access) }.map_or(null_mut(), handle::shared)
}

fn access_from(bits: u32) -> Result<Access, Failure> {
    let unknown = || Failure::invalid(format!("the access {bits:#x} has an unknown bit"));
    u8::try_from(bits).ok().and_then(Access::from_bits).ok_or_else(unknown)
}

/// Like a get, but an empty buffer is no error, and may be null.
///
/// # Safety
///
/// As for a get.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_cache_get_buffer(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut CHandle>>,
) -> c_int {
    // SAFETY: Our caller makes the same promise.
    unsafe {
        if length != 0 {
            return ummunotify_cache_get(cache, address, length, access, out);
        }
        get_with!(cache, access, out, |cache, access| cache.get_at(address, 0, access))
    }
}

/// Like a get, but it stores null and returns 0 where that would register. It is for async code, which can
/// then hand the miss to a thread that may block.
///
/// # Safety
///
/// As for a get.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_cache_try_get(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut CHandle>>,
) -> c_int {
    create(out, || {
        let (range, access) = (range(address, length)?, access_from(access)?);
        // SAFETY: Our caller makes the same promise.
        Ok(unsafe {
            match &required(cache, "cache")?.0 {
                Kind::Local(cache) => {
                    cache.try_get(range, access)?.map_or(null_mut(), handle::local)
                }
                Kind::Shared(cache) => {
                    cache.try_get(range, access)?.map_or(null_mut(), handle::shared)
                }
            }
        })
    })
}

/// Like a get, but it makes a registration of its own, which ends with its last put.
///
/// # Safety
///
/// As for a get.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_cache_get_uncached(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut CHandle>>,
) -> c_int {
    // SAFETY: Our caller makes the same promise.
    unsafe {
        get_with!(cache, access, out, |cache, access| {
            cache.get_uncached(range(address, length)?, access)
        })
    }
}

/// Drops every entry that overlaps the range. One in use is deregistered at its last put.
#[no_mangle]
pub extern "C" fn ummunotify_cache_invalidate(
    cache: Option<&CCache>,
    address: *const c_void,
    length: usize,
) -> c_int {
    status(|| {
        Ok(either!(required(cache, "cache")?, |cache| cache.invalidate(range(address, length)?))?)
    })
}

/// Drops every entry. One in use is deregistered at its last put.
#[no_mangle]
pub extern "C" fn ummunotify_cache_flush(cache: Option<&CCache>) -> c_int {
    status(|| Ok(either!(required(cache, "cache")?, |cache| cache.flush())?))
}

/// Drops the entries whose memory has changed. Every get does this too. With nothing to do, it
/// makes no system call.
#[no_mangle]
pub extern "C" fn ummunotify_cache_drain(cache: Option<&CCache>) -> c_int {
    status(|| Ok(either!(required(cache, "cache")?, |cache| cache.drain())?))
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
        descriptor(either!(cache, |cache| cache.fd()), cache.why_uncached())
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
        let stats = either!(cache, |cache| cache.stats());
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

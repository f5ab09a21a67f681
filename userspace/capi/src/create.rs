//! Creating a cache.

use crate::{
    backend::{CBackend, Pinner},
    boundary::{create, required, Failure, Result},
    cache::{CCache, Kind},
};
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::NonNull,
};
use ummunotify::{
    backend::raw_verbs::{self, RawVerbs},
    Builder, Cache, Error, Policy,
};

/// Take the policy from UMMUNOTIFY_CACHE, or else use AUTO.
pub const UMMUNOTIFY_POLICY_DEFAULT: u32 = 0;
/// Cache if the device is there. Otherwise register for each get.
pub const UMMUNOTIFY_POLICY_AUTO: u32 = 1;
/// Cache, or fail to create.
pub const UMMUNOTIFY_POLICY_REQUIRED: u32 = 2;
/// Register for each get.
pub const UMMUNOTIFY_POLICY_OFF: u32 = 3;

/// Have a thread release the pins of freed memory while nobody calls the cache. It is the default for a
/// cache over libibverbs. With callbacks, set it only if `deregister_region` takes no lock that a caller
/// of the cache may hold, such as Python's GIL.
pub const UMMUNOTIFY_CACHE_REAPER: u32 = 1;
/// Only the thread that creates the cache uses it and its handles, which makes hits faster.
pub const UMMUNOTIFY_CACHE_ONE_THREAD: u32 = 2;
/// Never register one range for a request and the idle entries that it largely overlaps.
pub const UMMUNOTIFY_CACHE_NO_MERGING: u32 = 4;
/// Check each hit against the page frames, and fail with -ESTALE if they have changed. It is for
/// tests, since it is slow and needs CAP_SYS_ADMIN.
pub const UMMUNOTIFY_CACHE_CHECK: u32 = 8;
/// Cache registrations with remote access too. A key then outlives its last put, and can open more
/// pages and rights than its get asked for. Set it only if you trust your peers.
pub const UMMUNOTIFY_CACHE_REMOTE_KEYS: u32 = 16;
/// Let a get hit a longer entry even where the memlock limit binds. Its handle keeps all of that pinned.
pub const UMMUNOTIFY_CACHE_PARTIAL_HITS: u32 = 32;
/// Deregister only on threads that use the cache. Freed memory then stays pinned until the next call,
/// so the default size is smaller. It is the default for a cache with callbacks.
pub const UMMUNOTIFY_CACHE_OWN_THREADS: u32 = 64;
/// Cache memory from `cudaMalloc` or `hipMalloc` too, as UMMUNOTIFY_GPU_MEMORY=1 does. An idle entry can
/// keep freed GPU memory alive until the reaper notices, or without one until the next miss on GPU memory.
pub const UMMUNOTIFY_CACHE_GPU_MEMORY: u32 = 128;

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
    /// The default is UMMUNOTIFY_MAX_BYTES, or else a budget that the process's caches share.
    /// It allows for RLIMIT_MEMLOCK, the cgroup and the other ranks on the node.
    pub max_bytes: usize,
    /// Widens registrations to multiples of this power of two, from 4 KiB to 32 MiB.
    pub alignment: usize,
    /// Must be zero.
    pub reserved: [u64; 4],
}

impl Options {
    fn build(&self, builder: Builder<Pinner>) -> Result<*mut CCache> {
        if self.flags >= 2 * UMMUNOTIFY_CACHE_GPU_MEMORY || self.reserved != [0; 4] {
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
        let has = |flag: u32| self.flags & flag != 0;
        let switches = [
            (UMMUNOTIFY_CACHE_CHECK, Builder::check_hits as fn(_, _) -> _, true),
            (UMMUNOTIFY_CACHE_REAPER, Builder::reaper, true),
            (UMMUNOTIFY_CACHE_NO_MERGING, Builder::merging, false),
            (UMMUNOTIFY_CACHE_REMOTE_KEYS, Builder::remote_keys, true),
            (UMMUNOTIFY_CACHE_PARTIAL_HITS, Builder::partial_hits, true),
            (UMMUNOTIFY_CACHE_GPU_MEMORY, Builder::gpu_memory, true),
        ];
        for (_, set, value) in switches.into_iter().filter(|switch| has(switch.0)) {
            builder = set(builder, value);
        }
        let kind = if has(UMMUNOTIFY_CACHE_ONE_THREAD) {
            Kind::Local(builder.build_local()?)
        } else {
            Kind::Shared(builder.build()?)
        };
        Ok(Box::into_raw(Box::new(CCache(kind))))
    }
}

fn build(
    options: Option<&Options>,
    mut pinner: Pinner,
    peer_end: Option<usize>,
) -> Result<*mut CCache> {
    let has = |flag: u32| options.is_some_and(|it| it.flags & flag != 0);
    pinner.stays_on_own_threads &= !has(UMMUNOTIFY_CACHE_REAPER);
    pinner.stays_on_own_threads |= has(UMMUNOTIFY_CACHE_OWN_THREADS);
    let builder = peer_end.into_iter().fold(Cache::builder(pinner), Builder::attachments);
    options.unwrap_or(&Options::default()).build(builder)
}

/// Creates a cache. `backend` is copied. `options` may be null, here and below.
///
/// Errors: -EINVAL for a bad option or environment variable; under the REQUIRED policy, whatever
/// prevents caching.
#[no_mangle]
pub extern "C" fn ummunotify_cache_create(
    backend: Option<&CBackend>,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut CCache>>,
) -> c_int {
    ummunotify_cache_create_limited(backend, usize::MAX, options, out)
}

/// The same for a backend that registers at most `max_length` bytes at once. The cache widens
/// nothing beyond that, and a longer get fails with -E2BIG.
#[no_mangle]
pub extern "C" fn ummunotify_cache_create_limited(
    backend: Option<&CBackend>,
    max_length: usize,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut CCache>>,
) -> c_int {
    create(out, || build(options, Pinner::callbacks(backend, max_length)?, None))
}

/// Creates a cache whose registrations are the `struct ibv_mr *` of the `struct ibv_pd *` in `pd`.
///
/// Each get's access becomes IBV_ACCESS_ bits, and `extra_flags` is added to those, as for
/// IBV_ACCESS_RELAXED_ORDERING. Ask for remote access in each get: such a bit here gives -EINVAL.
///
/// # Safety
///
/// `pd` must outlive the cache and its handles.
#[no_mangle]
pub unsafe extern "C" fn ummunotify_cache_create_verbs(
    pd: *mut c_void,
    extra_flags: u32,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut CCache>>,
) -> c_int {
    create(out, || {
        raw_verbs::check_extra_flags(extra_flags)
            .map_err(|error| Failure::invalid(error.to_string()))?;
        // SAFETY: Our caller makes the same promise.
        let verbs = unsafe { RawVerbs::new(required(NonNull::new(pd), "pd")?.as_ptr()) };
        let verbs = verbs.map_err(|source| Error::Os { action: "use libibverbs", source })?;
        build(options, Pinner::verbs(verbs.with_flags(extra_flags)), None)
    })
}

/// Creates a cache of attachments: windows onto another process's memory, as XPMEM maps them.
///
/// The addresses are that peer's, and end at `peer_end`. Nothing is watched, the device is not
/// needed, and only `max_bytes` limits the bytes. The alignment is 8 MiB by default.
#[no_mangle]
pub extern "C" fn ummunotify_cache_create_attachments(
    backend: Option<&CBackend>,
    peer_end: usize,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut CCache>>,
) -> c_int {
    create(out, || build(options, Pinner::callbacks(backend, usize::MAX)?, Some(peer_end)))
}

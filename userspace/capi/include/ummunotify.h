/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * libummunotify: a memory registration cache that is never stale.
 *
 *   ummunotify_cache_*    You want get(buffer) to be fast and right.
 *   ummunotify_hooks_*    You keep a cache of your own, and want release callbacks.
 *   ummunotify_monitor_*  You want the device's events as they are.
 *
 * Results   A function that returns int gives a negative errno value on failure, and
 *           ummunotify_last_error() then says why. A null pointer is -EINVAL, except where a
 *           function says that it is allowed.
 * Threads   Any thread may call any function, but nothing may use an object while it is destroyed.
 *           A deferred pthread_cancel takes effect only after a call has returned.
 * Fork      In a child, calls on the parent's objects give -EBADF, and destroying them leaves the
 *           parent alone. The child can create its own.
 * Callbacks They must return: no longjmp, and no C++ exception.
 */

#ifndef UMMUNOTIFY_H
#define UMMUNOTIFY_H

/* Generated from userspace/capi/src by `make header`. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** Watches ranges of this process's address space. */
typedef struct ummunotify_monitor ummunotify_monitor;

/**
 * Whether there is a change whose callback has not yet returned, on any thread.
 *
 * It makes no call. It is true in a forked child, and for a null pointer.
 */
static inline bool ummunotify_changed(const ummunotify_monitor *monitor) {
  const uint64_t *const *words = (const uint64_t *const *)(const void *)monitor;
  uint64_t counter;

  if (!words)
    return true;
  counter = __atomic_load_n(words[0], __ATOMIC_ACQUIRE);
  return counter + 1 != __atomic_load_n(words[1], __ATOMIC_ACQUIRE);
}

/**
 * The local device reads the memory, as for a send. No access bit implies another.
 */
#define UMMUNOTIFY_ACCESS_READ 1

/**
 * The local device writes the memory, as for a receive.
 */
#define UMMUNOTIFY_ACCESS_WRITE 2

/**
 * A peer reads the memory.
 */
#define UMMUNOTIFY_ACCESS_REMOTE_READ 4

/**
 * A peer writes the memory.
 */
#define UMMUNOTIFY_ACCESS_REMOTE_WRITE 8

/**
 * A peer performs atomic operations on the memory.
 */
#define UMMUNOTIFY_ACCESS_REMOTE_ATOMIC 16

/**
 * There was just one change, and the range describes it. Otherwise the range is the whole watch.
 */
#define UMMUNOTIFY_CHANGE_EXACT 1

/**
 * A mapping was removed.
 */
#define UMMUNOTIFY_CHANGE_UNMAPPED 2

/**
 * Pages changed in another way.
 */
#define UMMUNOTIFY_CHANGE_REPLACED 4

/**
 * Take the policy from UMMUNOTIFY_CACHE, or else use AUTO.
 */
#define UMMUNOTIFY_POLICY_DEFAULT 0

/**
 * Cache if the device is there. Otherwise register for each get.
 */
#define UMMUNOTIFY_POLICY_AUTO 1

/**
 * Cache, or fail to create.
 */
#define UMMUNOTIFY_POLICY_REQUIRED 2

/**
 * Register for each get.
 */
#define UMMUNOTIFY_POLICY_OFF 3

/**
 * Have a thread release the pins of freed memory while nobody calls the cache. It is the default for a
 * cache over libibverbs. With callbacks, set it only if `deregister_region` takes no lock that a caller
 * of the cache may hold, such as Python's GIL.
 */
#define UMMUNOTIFY_CACHE_REAPER 1

/**
 * Only the thread that creates the cache uses it and its handles, which makes hits faster.
 */
#define UMMUNOTIFY_CACHE_ONE_THREAD 2

/**
 * Never register one range for a request and the idle entries that it largely overlaps.
 */
#define UMMUNOTIFY_CACHE_NO_MERGING 4

/**
 * Check each hit against the page frames, and fail with -ESTALE if they have changed. It is for
 * tests, since it is slow and needs CAP_SYS_ADMIN.
 */
#define UMMUNOTIFY_CACHE_CHECK 8

/**
 * Cache registrations with remote access too. A key then outlives its last put, and can open more
 * pages and rights than its get asked for. Set it only if you trust your peers.
 */
#define UMMUNOTIFY_CACHE_REMOTE_KEYS 16

/**
 * Let a get hit a longer entry even where the memlock limit binds. Its handle keeps all of that pinned.
 */
#define UMMUNOTIFY_CACHE_PARTIAL_HITS 32

/**
 * Deregister only on threads that use the cache. Freed memory then stays pinned until the next call,
 * so the default size is smaller. It is the default for a cache with callbacks.
 */
#define UMMUNOTIFY_CACHE_OWN_THREADS 64

/**
 * Cache memory from `cudaMalloc` or `hipMalloc` too, as UMMUNOTIFY_GPU_MEMORY=1 does. An idle entry can
 * keep freed GPU memory alive until the reaper notices, or without one until the next miss on GPU memory.
 */
#define UMMUNOTIFY_CACHE_GPU_MEMORY 128

/**
 * Keeps registrations for reuse. Once a call that replaces memory has returned, no thread's get
 * returns the old registration.
 */
typedef struct ummunotify_cache ummunotify_cache;

/**
 * A counted reference to a registration. Hold it until the device is done with the memory.
 *
 * The registration lasts while a reference lives, even after it is invalidated or the cache
 * is destroyed. It then still points to the old pages: only a new get is sure to be fresh.
 */
typedef struct ummunotify_handle ummunotify_handle;

/**
 * Tells subscribers when watched memory is released or replaced.
 *
 * They hear only of watched ranges, and only during a drain. So the rule is: watch before
 * pinning, and drain before each lookup.
 */
typedef struct ummunotify_hooks ummunotify_hooks;

/**
 * A cache's counts since it was created, and its present size.
 */
typedef struct ummunotify_stats {
  /**
   * Gets that an entry served.
   */
  uint64_t hits;
  /**
   * Gets that went to the backend.
   */
  uint64_t misses;
  /**
   * Registrations that the backend made. A miss can need more than one.
   */
  uint64_t registrations;
  /**
   * Idle entries dropped to make room.
   */
  uint64_t evictions;
  /**
   * Entries dropped in favour of a newer, overlapping one.
   */
  uint64_t superseded;
  /**
   * Entries invalidated because the mapping was removed.
   */
  uint64_t unmapped;
  /**
   * Entries invalidated because the pages changed in another way.
   */
  uint64_t replaced;
  /**
   * Entries dropped by invalidate or flush.
   */
  uint64_t requested;
  /**
   * Misses that stayed uncached because the device refused the watch.
   */
  uint64_t refused_watches;
  /**
   * Entries that a get can find now.
   */
  uint64_t entries;
  /**
   * The size of all registrations now, with those that only handles keep.
   */
  uint64_t pinned_bytes;
  /**
   * Zero.
   */
  uint64_t reserved[5];
} ummunotify_stats;

/**
 * Pins memory for a device.
 *
 * The callbacks run on any thread that uses the cache or puts a handle, and perhaps at the same
 * time. With `UMMUNOTIFY_CACHE_REAPER`, `deregister_region` also runs on the library's own thread, to
 * unpin freed memory, and in a get on another cache that needs memory. Those calls never overlap any
 * other callback of this cache's.
 */
typedef struct ummunotify_backend {
  /**
   * Registers a page-aligned range, which may be wider than what was asked for, and stores
   * whatever stands for it in `region`. Returns 0 or an errno value, of either sign. ENOMEM
   * makes the cache evict idle entries and try again.
   */
  int (*register_region)(void *context, void *address, size_t length, uint32_t access, void **region);
  /**
   * Called exactly once for each registration.
   */
  void (*deregister_region)(void *context, void *region);
  /**
   * It must stay valid until the cache is destroyed and its last handle is put.
   */
  void *context;
  /**
   * Set it if `register_region` always fails on memory that is not mapped, as pinning does.
   * That spares each miss a system call.
   */
  bool rejects_unmapped;
} ummunotify_backend;

/**
 * The options of a cache. Zero it first: 0 means the default.
 */
typedef struct ummunotify_cache_options {
  /**
   * A `UMMUNOTIFY_POLICY_*` value.
   */
  uint32_t policy;
  /**
   * `UMMUNOTIFY_CACHE_*` bits.
   */
  uint32_t flags;
  /**
   * The default is UMMUNOTIFY_MAX_ENTRIES, or else 65,536.
   */
  size_t max_entries;
  /**
   * The default is UMMUNOTIFY_MAX_BYTES, or else a budget that the process's caches share.
   * It allows for RLIMIT_MEMLOCK, the cgroup and the other ranks on the node.
   */
  size_t max_bytes;
  /**
   * Widens registrations to multiples of this power of two, from 4 KiB to 32 MiB.
   */
  size_t alignment;
  /**
   * Must be zero.
   */
  uint64_t reserved[4];
} ummunotify_cache_options;

/**
 * Says that pages of a watched range may have changed.
 */
typedef struct ummunotify_change {
  /**
   * The cookie of the range. For hooks, it is the id of the watch.
   */
  uint64_t cookie;
  /**
   * The start of the part that changed.
   */
  void *address;
  /**
   * Its length in bytes.
   */
  size_t length;
  /**
   * `UMMUNOTIFY_CHANGE_*` bits.
   */
  uint32_t flags;
} ummunotify_change;

/**
 * Receives a change, which is valid only during the call.
 */
typedef void (*ummunotify_callback)(const struct ummunotify_change *change, void *context);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's version, such as "1.2.3".
 */
const char *ummunotify_version(void);

/**
 * Why this thread's last failed call failed, with the cure if there is one.
 *
 * It is never null. The text is valid until the thread's next failed call, or its end.
 */
const char *ummunotify_last_error(void);

/**
 * Deregisters every registration that no handle holds, and frees the cache. Null is allowed.
 */
void ummunotify_cache_destroy(struct ummunotify_cache *cache);

/**
 * Stores a handle to a registration that covers the range, with at least the
 * `UMMUNOTIFY_ACCESS_*` bits in `access`. A hit makes no system call. A registration with remote
 * access ends with its last put, unless the cache has `UMMUNOTIFY_CACHE_REMOTE_KEYS`.
 *
 * Errors: -EINVAL for a bad range, -EFAULT for an unmapped one, or the backend's error.
 *
 * # Safety
 *
 * The registration can cover the range's neighbours. Let the device touch only the range.
 */
int ummunotify_cache_get(const struct ummunotify_cache *cache,
                         const void *address,
                         size_t length,
                         uint32_t access,
                         struct ummunotify_handle **out);

/**
 * The second step of a get, which the inline code below calls if the first has returned null.
 *
 * # Safety
 *
 * As for a get.
 */
int ummunotify_cache_get_slowly(const struct ummunotify_cache *cache,
                                const void *address,
                                size_t length,
                                uint32_t access,
                                struct ummunotify_handle **out);

/**
 * The first step of a get, which the inline code below calls. It returns the handle for most
 * hits, and otherwise null.
 *
 * # Safety
 *
 * As for a get, and `cache` must not be null.
 */
struct ummunotify_handle *ummunotify_cache_hit(const struct ummunotify_cache *cache,
                                               const void *address,
                                               size_t length,
                                               uint32_t access);

/**
 * Like a get, but an empty buffer is no error, and may be null.
 *
 * # Safety
 *
 * As for a get.
 */
int ummunotify_cache_get_buffer(const struct ummunotify_cache *cache,
                                const void *address,
                                size_t length,
                                uint32_t access,
                                struct ummunotify_handle **out);

/**
 * Like a get, but it stores null and returns 0 where that would register. It is for async code, which can
 * then hand the miss to a thread that may block.
 *
 * # Safety
 *
 * As for a get.
 */
int ummunotify_cache_try_get(const struct ummunotify_cache *cache,
                             const void *address,
                             size_t length,
                             uint32_t access,
                             struct ummunotify_handle **out);

/**
 * Like a get, but it makes a registration of its own, which ends with its last put.
 *
 * # Safety
 *
 * As for a get.
 */
int ummunotify_cache_get_uncached(const struct ummunotify_cache *cache,
                                  const void *address,
                                  size_t length,
                                  uint32_t access,
                                  struct ummunotify_handle **out);

/**
 * Drops every entry that overlaps the range. One in use is deregistered at its last put.
 */
int ummunotify_cache_invalidate(const struct ummunotify_cache *cache,
                                const void *address,
                                size_t length);

/**
 * Drops every entry. One in use is deregistered at its last put.
 */
int ummunotify_cache_flush(const struct ummunotify_cache *cache);

/**
 * Drops the entries whose memory has changed. Every get does this too. With nothing to do, it
 * makes no system call.
 */
int ummunotify_cache_drain(const struct ummunotify_cache *cache);

/**
 * Returns 0 if it is caching. Otherwise it registers for each get, and the error says why.
 */
int ummunotify_cache_mode(const struct ummunotify_cache *cache);

/**
 * Returns a descriptor that polls readable when there is something to drain.
 *
 * Do not read or close it. It fails if the cache is not caching.
 */
int ummunotify_cache_fd(const struct ummunotify_cache *cache);

/**
 * Stores the counts, as of the last drain. It visits every entry.
 */
int ummunotify_cache_stats(const struct ummunotify_cache *cache, struct ummunotify_stats *out);

/**
 * Creates a cache. `backend` is copied. `options` may be null, here and below.
 *
 * Errors: -EINVAL for a bad option or environment variable; under the REQUIRED policy, whatever
 * prevents caching.
 */
int ummunotify_cache_create(const struct ummunotify_backend *backend,
                            const struct ummunotify_cache_options *options,
                            struct ummunotify_cache **out);

/**
 * The same for a backend that registers at most `max_length` bytes at once. The cache widens
 * nothing beyond that, and a longer get fails with -E2BIG.
 */
int ummunotify_cache_create_limited(const struct ummunotify_backend *backend,
                                    size_t max_length,
                                    const struct ummunotify_cache_options *options,
                                    struct ummunotify_cache **out);

/**
 * Creates a cache whose registrations are the `struct ibv_mr *` of the `struct ibv_pd *` in `pd`.
 *
 * Each get's access becomes IBV_ACCESS_ bits, and `extra_flags` is added to those, as for
 * IBV_ACCESS_RELAXED_ORDERING. Ask for remote access in each get: such a bit here gives -EINVAL.
 *
 * # Safety
 *
 * `pd` must outlive the cache and its handles.
 */
int ummunotify_cache_create_verbs(void *pd,
                                  uint32_t extra_flags,
                                  const struct ummunotify_cache_options *options,
                                  struct ummunotify_cache **out);

/**
 * Creates a cache of attachments: windows onto another process's memory, as XPMEM maps them.
 *
 * The addresses are that peer's, and end at `peer_end`. Nothing is watched, the device is not
 * needed, and only `max_bytes` limits the bytes. The alignment is 8 MiB by default.
 */
int ummunotify_cache_create_attachments(const struct ummunotify_backend *backend,
                                        size_t peer_end,
                                        const struct ummunotify_cache_options *options,
                                        struct ummunotify_cache **out);

/**
 * What `register_region` stored for this registration, or its `struct ibv_mr *`. It is null for a
 * null handle.
 *
 * # Safety
 *
 * You must hold a reference.
 */
void *ummunotify_handle_region(const struct ummunotify_handle *handle);

/**
 * Stores the registered range: whole pages, and perhaps more than were asked for.
 *
 * # Safety
 *
 * You must hold a reference.
 */
int ummunotify_handle_range(const struct ummunotify_handle *handle, void **address, size_t *length);

/**
 * Adds a reference, which needs a put of its own.
 *
 * # Safety
 *
 * You must hold a reference.
 */
int ummunotify_handle_retain(struct ummunotify_handle *handle);

/**
 * Gives up a reference. Null is allowed.
 *
 * # Safety
 *
 * You must hold that reference.
 */
void ummunotify_handle_put(struct ummunotify_handle *handle);

/**
 * Creates hooks. It succeeds without the device too: ask `ummunotify_hooks_support`.
 */
int ummunotify_hooks_create(struct ummunotify_hooks **out);

/**
 * Ends every watch and subscription, and frees the hooks. Null is allowed.
 */
void ummunotify_hooks_destroy(struct ummunotify_hooks *hooks);

/**
 * Returns 0 if releases of watched ranges are reported during a drain. Otherwise none is, the
 * error says why, and you must not cache.
 *
 * Do not pass this on as Open MPI's FREE or MUNMAP support bits. Transports read those as "every
 * release is reported, as it happens", and would neither watch nor drain.
 */
int ummunotify_hooks_support(const struct ummunotify_hooks *hooks);

/**
 * Watches a range, and stores the id of the watch. If it fails, do not cache the range.
 */
int ummunotify_hooks_watch(const struct ummunotify_hooks *hooks,
                           const void *address,
                           size_t length,
                           uint64_t *id);

/**
 * Ends a watch. A callback may call this. Errors: -ENOENT for an unknown id.
 */
int ummunotify_hooks_unwatch(const struct ummunotify_hooks *hooks, uint64_t id);

/**
 * Adds a callback, and stores its id. It runs on whichever thread drains, one at a time.
 */
int ummunotify_hooks_subscribe(const struct ummunotify_hooks *hooks,
                               ummunotify_callback callback,
                               void *context,
                               uint64_t *id);

/**
 * Removes a callback. Once this returns, no other thread is running it, and none will.
 */
int ummunotify_hooks_unsubscribe(const struct ummunotify_hooks *hooks, uint64_t id);

/**
 * Tells every subscriber of each watched range that has changed.
 *
 * With nothing to tell, it makes no system call and takes no lock.
 */
int ummunotify_hooks_drain(const struct ummunotify_hooks *hooks);

/**
 * Like a drain, but always asks the device. Call it when the descriptor polls readable.
 */
int ummunotify_hooks_process(const struct ummunotify_hooks *hooks);

/**
 * Returns a descriptor that polls readable when there is something to process.
 *
 * Do not read or close it.
 */
int ummunotify_hooks_fd(const struct ummunotify_hooks *hooks);

/**
 * Opens /dev/ummunotify. Each monitor has its own ranges and changes.
 *
 * Errors: -ENODEV if the module is not loaded, -EACCES if the device is denied.
 */
int ummunotify_monitor_open(ummunotify_monitor **out);

/**
 * Ends every watch, and frees the monitor. Null is allowed.
 */
void ummunotify_monitor_close(ummunotify_monitor *monitor);

/**
 * Watches a range under `cookie`, until it is deregistered. Call it before pinning.
 *
 * Errors: -EINVAL for a bad range, -EEXIST if the cookie is in use, -ENOSPC at the limit.
 */
int ummunotify_monitor_register(const ummunotify_monitor *monitor,
                                const void *address,
                                size_t length,
                                uint64_t cookie);

/**
 * Stops watching, and drops the cookie's undelivered change.
 *
 * Errors: -ENOENT for an unknown cookie.
 */
int ummunotify_monitor_deregister(const ummunotify_monitor *monitor, uint64_t cookie);

/**
 * `ummunotify_changed` as a function, for other languages. Returns 1 or 0.
 */
int ummunotify_monitor_changed(const ummunotify_monitor *monitor);

/**
 * Calls `callback` for every pending change, after any other thread's call has finished.
 *
 * The callback may register and deregister. Errors: -EDEADLK from inside a callback.
 */
int ummunotify_monitor_process(const ummunotify_monitor *monitor,
                               ummunotify_callback callback,
                               void *context);

/**
 * Returns a descriptor that polls readable when there is something to process.
 *
 * Do not read or close it.
 */
int ummunotify_monitor_fd(const ummunotify_monitor *monitor);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UMMUNOTIFY_H */

#ifndef UMMUNOTIFY_H_INLINE
#define UMMUNOTIFY_H_INLINE

/* These do the same as the functions. With UMMUNOTIFY_CACHE_ONE_THREAD, a hit is then one call. */

static inline int ummunotify_cache_get_inline(const ummunotify_cache *cache, const void *address,
                                              size_t length, uint32_t access,
                                              ummunotify_handle **out) {
  ummunotify_handle *hit = cache && out ? ummunotify_cache_hit(cache, address, length, access) : 0;

  if (__builtin_expect(!hit, 0)) {
    ummunotify_handle *got;
    int status = ummunotify_cache_get_slowly(cache, address, length, access, out ? &got : 0);

    if (out)
      *out = got;
    return status;
  }
  *out = hit;
  return 0;
}

static inline void *ummunotify_handle_region_inline(const ummunotify_handle *handle) {
  if (__builtin_expect((uintptr_t)handle & 1, 1))
    return *(void *const *)((uintptr_t)handle + 39);
  return ummunotify_handle_region(handle);
}

static inline void ummunotify_handle_put_inline(ummunotify_handle *handle) {
  uint64_t *count = (uint64_t *)((uintptr_t)handle + 7);

  if (__builtin_expect((uintptr_t)handle & 1, 1)) {
    if (__builtin_expect(--*count != 0, 1))
      return;
    *count = 1;
  }
  ummunotify_handle_put(handle);
}

#define ummunotify_cache_get(...) ummunotify_cache_get_inline(__VA_ARGS__)
#define ummunotify_handle_region(...) ummunotify_handle_region_inline(__VA_ARGS__)
#define ummunotify_handle_put(...) ummunotify_handle_put_inline(__VA_ARGS__)

#endif

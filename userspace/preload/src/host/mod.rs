//! The process that we were loaded into: its loader, its threads, and its mappings.

pub(crate) mod dynamic;
mod loader;
mod object;
pub(crate) mod stack;

pub(crate) use dynamic::Link;
pub(crate) use loader::{callers, Caller, Handle, Next, PerCaller, Scope, Symbol, MOST_CALLERS};
use nix::errno::Errno;
pub(crate) use object::{unloads, Object};
use once_cell::race::{OnceBool, OnceNonZeroUsize};
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};
use std::{
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
};
pub(crate) use ummunotify::uncancelled;
use ummunotify::{read_proc, Policy};
use ummunotify_launch::{environment, options};
use ummunotify_report::verdict;

/// Runs our own work so that the calling thread notices nothing of it. `errno` is kept, the work gets
/// enough stack, and a `pthread_cancel` is put off, since it would unwind through Rust frames and abort.
pub(crate) fn preserving_thread_state<R>(work: impl FnOnce() -> R) -> R {
    uncancelled(|| keeping_errno(|| stack::with_room(work)))
}

pub(crate) fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    let errno = Errno::last_raw();
    let result = work();
    Errno::set_raw(errno);
    result
}

/// Runs `work` while no other thread can be in `fork`. It is for the locks of glibc's and other libraries'
/// that a child would inherit held.
pub(crate) fn holding_off_forks<R>(work: impl FnOnce() -> R) -> R {
    extern "C" {
        fn ummunotify_hold_off_forks() -> bool;
        fn ummunotify_allow_forks();
    }
    // The unit tests are linked without `entry.c`.
    if cfg!(test) {
        return work();
    }
    // SAFETY: It has no preconditions.
    let is_held = unsafe { ummunotify_hold_off_forks() };
    let result = work();
    if is_held {
        // SAFETY: This thread holds that lock.
        unsafe { ummunotify_allow_forks() };
    }
    result
}

/// Nothing here panics with a lock held, and a panic would end the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether we are to do anything. We are not under `UMMUNOTIFY_CACHE=off`, or behind another copy.
pub(crate) fn is_active() -> bool {
    static IS_ACTIVE: OnceBool = OnceBool::new();
    IS_ACTIVE.get_or_init(|| {
        preserving_thread_state(|| {
            let policy = Policy::from_environment()
                .inspect_err(|error| verdict::warn(&format!("{error}: taking it as auto")));
            let is_a_copy = |object: &Object| environment::is_a_preload(object.name().to_bytes());
            let first = Object::all().into_iter().find(is_a_copy);
            !matches!(policy, Ok(Policy::Off)) && first.is_none_or(|first| first.is_ours())
        })
    })
}

/// Whether the user has chosen to leave on the caches that we cannot watch.
pub(crate) fn keeps_caches() -> bool {
    options::is_on(options::KEEP)
}

#[inline]
pub(crate) fn page_size() -> usize {
    static SIZE: OnceNonZeroUsize = OnceNonZeroUsize::new();
    // SAFETY: It has no preconditions.
    let ask = || NonZeroUsize::new(unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize);
    SIZE.get_or_init(|| ask().unwrap_or(NonZeroUsize::MIN)).get()
}

/// Whether a usable mapping holds `address`.
pub(crate) fn is_mapped(address: usize) -> bool {
    // SAFETY: With this flag it does nothing, but fail where there is no mapping at all.
    let status = unsafe { libc::msync((address & !(page_size() - 1)) as _, 1, libc::MS_ASYNC) };
    status == 0 && mapping_at(address).is_some()
}

/// The usable mapping that holds `address`, if there is one.
pub(crate) fn mapping_at(address: usize) -> Option<MemoryMap> {
    let usable = MMPermissions::READ | MMPermissions::WRITE | MMPermissions::EXECUTE;
    let holds_it = |it: &MemoryMap| (it.address.0..it.address.1).contains(&(address as u64));
    let mapping = read_proc::<MemoryMaps>("/proc/self/maps")?.into_iter().find(holds_it);
    mapping.filter(|it| it.perms.intersects(usable))
}

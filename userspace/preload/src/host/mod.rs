//! The process that we were loaded into: its loader, and our manners towards it.

pub(crate) mod bindings;
mod loader;
mod object;

pub(crate) use loader::{callers, Caller, Handle, Next, PerCaller, Scope, Symbol, MOST_CALLERS};
use nix::errno::Errno;
pub(crate) use object::Object;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
pub(crate) use ummunotify::uncancelled;
use ummunotify::Policy;
pub(crate) use ummunotify_stacks::keeps_caches;
use ummunotify_stacks::{environment, verdict::job};

/// Runs our own work so that the program notices nothing of it. `errno` is kept, and a
/// `pthread_cancel` is put off, since it would unwind through Rust frames and abort.
pub(crate) fn politely<R>(work: impl FnOnce() -> R) -> R {
    uncancelled(|| keeping_errno(work))
}

pub(crate) fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    let errno = Errno::last_raw();
    let result = work();
    Errno::set_raw(errno);
    result
}

/// Nothing here panics with a lock held, and a panic would end the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether we are to do anything. We are not under `UMMUNOTIFY_CACHE=off`, or behind another copy.
pub(crate) fn is_active() -> bool {
    static IS_ACTIVE: OnceLock<bool> = OnceLock::new();
    *IS_ACTIVE.get_or_init(|| {
        let policy = Policy::from_environment()
            .inspect_err(|error| job::warn(&format!("{error}: taking it as auto")));
        let is_a_copy = |object: &Object| environment::is_a_preload(object.name().to_bytes());
        let first = Object::all().into_iter().find(is_a_copy);
        !matches!(policy, Ok(Policy::Off)) && first.is_none_or(|first| first.is_ours())
    })
}

pub(crate) fn page_size() -> usize {
    // SAFETY: It has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Whether a usable mapping holds `address`.
pub(crate) fn is_mapped(address: usize) -> bool {
    // SAFETY: With this flag it does nothing, but fail where there is no mapping at all.
    let status = unsafe { libc::msync((address & !(page_size() - 1)) as _, 1, libc::MS_ASYNC) };
    status == 0 && mapping_at(address).is_some()
}

/// The name of the usable mapping that holds `address`, if there is one.
pub(crate) fn mapping_at(address: usize) -> Option<String> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap_or(0));
        let is_it = (start..end).contains(&address) && !fields.next()?.starts_with("---");
        let name = is_it.then(|| fields.nth(3).unwrap_or_default().trim_start())?;
        Some(if name.is_empty() { "anonymous memory" } else { name }.into())
    })
}

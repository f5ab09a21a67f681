// SPDX-License-Identifier: GPL-2.0

//! An address space, and a subscription to its invalidations.
//!
//! C header: `include/linux/mmu_notifier.h`

use super::{boxed, Arc, Box};
use crate::{
    sys::{Error, Invalidation, Kind, Result},
    watcher::Watcher,
};
use core::{marker::PhantomData, pin::Pin, ptr};
use kernel::{
    bindings, container_of, current,
    ffi::c_int,
    mm::Mm,
    sync::aref::ARef,
    types::{NotThreadSafe, Opaque},
};

/// A reference to an `mm` without a user count: mm → VMA → file → mm would never be freed.
pub(crate) struct AddressSpace(ARef<Mm>);

impl AddressSpace {
    /// The calling task's, unless that is a kernel thread.
    pub(crate) fn current() -> Option<Self> {
        current!().mm().map(|mm| Self(ARef::from(&**mm)))
    }

    /// Proof that the calling task runs in this address space, if it does.
    #[inline]
    pub(crate) fn caller(&self) -> Option<Caller<'_>> {
        let is_ours = current!().mm()?.as_raw() == self.0.as_raw();
        is_ours.then_some(Caller(&self.0, PhantomData))
    }
}

/// # Invariants
///
/// The calling task is a user of the `mm`. It cannot exit or `exec` inside one of our calls.
pub(crate) struct Caller<'a>(&'a Mm, NotThreadSafe);

impl Caller<'_> {
    /// The first address beyond the user address space.
    #[inline]
    pub(crate) fn address_space_end(&self) -> usize {
        // SAFETY: The `mm` is valid, and `task_size` does not change after `exec` has set it.
        unsafe { (*self.0.as_raw()).__bindgen_anon_1.task_size }
    }
}

struct Link {
    notifier: Opaque<bindings::mmu_notifier>,
    watcher: Arc<Watcher>,
}

impl Link {
    const OPS: &'static bindings::mmu_notifier_ops = &bindings::mmu_notifier_ops {
        invalidate_range_start: Some(Self::start),
        invalidate_range_end: Some(Self::end),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// `notifier` must be in a `Link`, and both pointers must be valid during the call.
    #[inline]
    unsafe fn dispatch(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
        method: impl FnOnce(&Watcher, &Invalidation),
    ) {
        // SAFETY: `notifier` is that field of a live `Link`, as the caller promises.
        let link = unsafe { &*container_of!(Opaque::cast_from(notifier), Self, notifier) };
        // SAFETY: `range` is valid, as the caller promises, and its owner is waiting for us.
        let (key, range) = (range.addr(), unsafe { &*range });
        let kind = match range.event {
            bindings::mmu_notifier_event_MMU_NOTIFY_UNMAP => Kind::Unmap,
            bindings::mmu_notifier_event_MMU_NOTIFY_PROTECTION_VMA => Kind::ProtectionVma,
            bindings::mmu_notifier_event_MMU_NOTIFY_PROTECTION_PAGE => Kind::ProtectionPage,
            bindings::mmu_notifier_event_MMU_NOTIFY_SOFT_DIRTY => Kind::SoftDirty,
            _ => Kind::Other,
        };
        if let Some(invalidation) = Invalidation::new(key, range.start, range.end, kind) {
            method(&link.watcher, &invalidation);
        }
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn start(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) -> c_int {
        // SAFETY: Only a `Link` has these operations, and it outlives their calls.
        unsafe { Self::dispatch(notifier, range, Watcher::start) };
        0
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn end(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) {
        // SAFETY: Only a `Link` has these operations, and it outlives their calls.
        unsafe { Self::dispatch(notifier, range, Watcher::end) };
    }
}

/// Tells a [`Watcher`] of each invalidation, until it is dropped. Dropping it sleeps, and can
/// lose the end of an invalidation that is under way.
///
/// # Invariants
///
/// `link.notifier` has been registered with `mm`.
pub(crate) struct Subscription {
    link: Pin<Box<Link>>,
    mm: ARef<Mm>,
}

// SAFETY: Any thread may unregister a notifier, and a `Watcher` is `Send` and `Sync`.
unsafe impl Send for Subscription {}

impl Subscription {
    /// Subscribes to the caller's address space, after every invalidation already under way there
    /// has ended.
    #[cold]
    pub(crate) fn new(Caller(mm, _): &Caller<'_>, watcher: Arc<Watcher>) -> Result<Self> {
        let notifier = Opaque::new(bindings::mmu_notifier {
            ops: Link::OPS,
            ..pin_init::zeroed()
        });
        let link: Pin<Box<Link>> = boxed(Link { notifier, watcher })?.into();
        // Registration walks every VMA, and starts over at any pending signal: with enough VMAs,
        // a profiler's timer would keep it from ever finishing.
        let status = with_signals_blocked(|| {
            // SAFETY: The notifier is pinned and has its operations, and `mm` has a user.
            unsafe { bindings::mmu_notifier_register(link.notifier.get(), mm.as_raw()) }
        });
        Error::check(status).map_err(Error::restarting)?;
        let mm = ARef::from(*mm);
        // INVARIANT: It was registered above.
        Ok(Self { link, mm })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: It was registered with `mm`, by the type invariant. The call waits for running
        // callbacks, so the link can be freed afterwards.
        unsafe { bindings::mmu_notifier_unregister(self.link.notifier.get(), self.mm.as_raw()) };
    }
}

/// Runs `action` with every signal blocked that a process could block itself.
fn with_signals_blocked<R>(action: impl FnOnce() -> R) -> R {
    let unblockable = (1 << (bindings::SIGKILL - 1)) | (1 << (bindings::SIGSTOP - 1));
    let mut blocked = bindings::sigset_t {
        sig: [!unblockable],
    };
    let mut saved = bindings::sigset_t { sig: [0] };
    // SAFETY: Both sets are valid.
    unsafe { bindings::sigprocmask(bindings::SIG_BLOCK as c_int, &mut blocked, &mut saved) };
    let result = action();
    // SAFETY: The set is valid, and the old one is optional.
    unsafe { bindings::sigprocmask(bindings::SIG_SETMASK as c_int, &mut saved, ptr::null_mut()) };
    result
}

// SPDX-License-Identifier: GPL-2.0

//! A subscription to the invalidations of one address space.
//!
//! C header: `include/linux/mmu_notifier.h`

use super::GFP_CHARGED;
use crate::span::Span;
use core::ptr;
use kernel::{
    bindings, container_of,
    error::to_result,
    ffi::c_int,
    mm::{Mm, MmWithUser},
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::{aref::ARef, Arc},
    types::Opaque,
};

/// What one page of PMD entries maps: the unit in which hugetlb shares page tables.
///
/// The bindings lack `PUD_SHIFT` where it is computed. It is two levels of 8-byte entries above a
/// page on x86-64, arm64 and RISC-V, the architectures that share such tables.
pub(crate) const PUD_SIZE: usize = PAGE_SIZE << (2 * (PAGE_SHIFT - 3));

/// The kinds of `enum mmu_notifier_event` that we tell apart.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Unmap,
    ProtectionVma,
    ProtectionPage,
    SoftDirty,
    Other,
}

/// An invalidation, which looks the same at its start and its end.
pub(crate) struct Invalidation {
    /// Unique among the invalidations under way.
    pub(crate) key: usize,
    pub(crate) span: Span,
    pub(crate) kind: Kind,
}

impl Invalidation {
    /// Returns `None` for an empty range.
    #[inline]
    fn new(range: &bindings::mmu_notifier_range) -> Option<Self> {
        Some(Self {
            key: ptr::from_ref(range).addr(),
            span: Span::new(range.start, range.end)?,
            kind: match range.event {
                bindings::mmu_notifier_event_MMU_NOTIFY_UNMAP => Kind::Unmap,
                bindings::mmu_notifier_event_MMU_NOTIFY_PROTECTION_VMA => Kind::ProtectionVma,
                bindings::mmu_notifier_event_MMU_NOTIFY_PROTECTION_PAGE => Kind::ProtectionPage,
                bindings::mmu_notifier_event_MMU_NOTIFY_SOFT_DIRTY => Kind::SoftDirty,
                _ => Kind::Other,
            },
        })
    }
}

/// Hears of invalidations. Neither method may sleep.
pub(crate) trait Observer: Send + Sync + 'static {
    /// Called while the old pages are still in place.
    fn start(&self, invalidation: &Invalidation);
    /// Called when they are gone, unless the subscription or the address space ends first.
    fn end(&self, invalidation: &Invalidation);
}

#[pin_data]
struct Link<T: Observer> {
    #[pin]
    notifier: Opaque<bindings::mmu_notifier>,
    observer: Arc<T>,
}

impl<T: Observer> Link<T> {
    const OPS: &'static bindings::mmu_notifier_ops = &bindings::mmu_notifier_ops {
        invalidate_range_start: Some(Self::start),
        invalidate_range_end: Some(Self::end),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// `notifier` must be in a `Link<T>`, and both pointers must be valid during the call.
    #[inline]
    unsafe fn dispatch(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
        method: impl FnOnce(&T, &Invalidation),
    ) {
        // SAFETY: `notifier` is that field of a live `Link<T>`, as the caller promises.
        let link = unsafe { &*container_of!(Opaque::cast_from(notifier), Self, notifier) };
        // SAFETY: `range` is valid, as the caller promises, and its owner is waiting for us.
        if let Some(invalidation) = Invalidation::new(unsafe { &*range }) {
            method(&link.observer, &invalidation);
        }
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn start(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) -> c_int {
        // SAFETY: Only a `Link<T>` has these operations, and it outlives their calls.
        unsafe { Self::dispatch(notifier, range, T::start) };
        0
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn end(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) {
        // SAFETY: Only a `Link<T>` has these operations, and it outlives their calls.
        unsafe { Self::dispatch(notifier, range, T::end) };
    }
}

/// Calls an [`Observer`] until it is dropped. Dropping it sleeps.
///
/// # Invariants
///
/// `link.notifier` has been registered with `mm`.
pub(crate) struct Subscription<T: Observer> {
    link: Pin<KBox<Link<T>>>,
    mm: ARef<Mm>,
}

// SAFETY: Any thread may unregister a notifier, and `T` is `Send` and `Sync`.
unsafe impl<T: Observer> Send for Subscription<T> {}

impl<T: Observer> Subscription<T> {
    /// Subscribes to `mm`, after every invalidation already under way there has ended.
    #[cold]
    pub(crate) fn new(mm: &MmWithUser, observer: Arc<T>) -> Result<Self> {
        let notifier = Opaque::new(bindings::mmu_notifier {
            ops: Link::<T>::OPS,
            ..pin_init::zeroed()
        });
        let link = KBox::pin(Link { notifier, observer }, GFP_CHARGED)?;
        // Registration walks every VMA, and starts over at any pending signal: with enough VMAs,
        // a profiler's timer would keep it from ever finishing.
        let status = with_signals_blocked(|| {
            // SAFETY: The notifier is pinned and has its operations, and `mm` has a user.
            unsafe { bindings::mmu_notifier_register(link.notifier.get(), mm.as_raw()) }
        });
        // Stops and task work still interrupt it. `ERESTARTSYS` would depend on `SA_RESTART`.
        to_result(status).map_err(|error| {
            if error == EINTR {
                ERESTARTNOINTR
            } else {
                error
            }
        })?;
        let mm: ARef<Mm> = ARef::from(&**mm);
        // INVARIANT: It was registered above.
        Ok(Self { link, mm })
    }
}

impl<T: Observer> Drop for Subscription<T> {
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

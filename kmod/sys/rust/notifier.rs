// SPDX-License-Identifier: GPL-2.0

//! An address space, and a subscription to its invalidations.
//!
//! C header: `include/linux/mmu_notifier.h`

use super::{boxed, Arc, Box};
use crate::{
    sys::{Error, Invalidation, Kind, PageTables, Result},
    watcher::Watcher,
};
use core::{marker::PhantomData, ptr};
use kernel::{
    bindings, container_of, current,
    ffi::c_int,
    mm::{
        virt::{flags, VmaRef},
        Mm, MmWithUser,
    },
    sync::{
        aref::ARef,
        atomic::{Acquire, Atomic, Relaxed, Release},
    },
    time::{delay::fsleep, Delta},
    types::{NotThreadSafe, Opaque},
};

/// A reference to an `mm` without a user count: mm → VMA → file → mm would never be freed.
pub(crate) struct AddressSpace(ARef<Mm>);

impl AddressSpace {
    /// The calling task's, unless that is a kernel thread.
    pub(crate) fn current() -> Option<Self> {
        current!().mm().map(|mm| Self(ARef::from(&**mm)))
    }

    /// An even number that no other address space has while this one is referred to.
    pub(crate) fn id(&self) -> usize {
        self.0.as_raw().addr()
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

    /// The address without the tag that the hardware ignores, as `untagged_addr` gives it.
    #[inline]
    pub(crate) fn untagged(&self, address: usize) -> usize {
        #[cfg(CONFIG_ADDRESS_MASKING)]
        // SAFETY: The `mm` is valid, and the mask changes only while it has a single thread.
        return address
            & unsafe { (*self.0.as_raw()).__bindgen_anon_1.context.untag_mask } as usize;
        #[cfg(CONFIG_ARM64)]
        return address & ((address << 8) as isize >> 8) as usize;
        #[cfg(not(any(CONFIG_ADDRESS_MASKING, CONFIG_ARM64)))]
        address
    }

    /// Whether `address` is in a mapping that the CPU can use, and whose pages are not a driver's.
    pub(crate) fn is_ordinary(&self, address: usize) -> bool {
        let is_ordinary = |vma: &VmaRef| {
            vma.flags() & (flags::READ | flags::WRITE) != 0
                && vma.flags() & (flags::IO | flags::PFNMAP | flags::MIXEDMAP) == 0
        };
        // SAFETY: The `mm` has a user, by the type invariant.
        let mm = unsafe { MmWithUser::from_raw(self.0.as_raw()) };
        match mm.lock_vma_under_rcu(address) {
            Some(vma) => is_ordinary(&vma),
            None => mm
                .mmap_read_lock()
                .vma_lookup(address)
                .is_some_and(is_ordinary),
        }
    }

    pub(crate) fn tables(&self) -> PageTables<'_> {
        // SAFETY: The calling task is a user of the `mm`, by the type invariant.
        unsafe { PageTables::new(self.0.as_raw().cast()) }
    }

    pub(crate) fn has_signal(&self) -> bool {
        current!().signal_pending()
    }
}

/// How many links have been registered, and not yet freed.
static LINKS: Atomic<isize> = Atomic::new(0);

/// Waits until the kernel has made its last call for every subscription, all of which have ended.
pub(super) fn wait_for_subscriptions() {
    while LINKS.load(Acquire) != 0 {
        fsleep(Delta::from_millis(1));
    }
    // SAFETY: It has no preconditions. The last call runs with bottom halves off, so this waits
    // until it has left our code.
    unsafe { bindings::synchronize_rcu() };
}

struct Link {
    notifier: Opaque<bindings::mmu_notifier>,
    watcher: Arc<Watcher>,
}

impl Link {
    const OPS: &'static bindings::mmu_notifier_ops = &bindings::mmu_notifier_ops {
        invalidate_range_start: Some(Self::start),
        invalidate_range_end: Some(Self::end),
        free_notifier: Some(Self::free),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// `notifier` must be in a `Link` that lives for `'a`.
    #[inline]
    unsafe fn watcher<'a>(notifier: *mut bindings::mmu_notifier) -> &'a Watcher {
        // SAFETY: `notifier` is that field of a live `Link`, as the caller promises.
        unsafe { &(*container_of!(Opaque::cast_from(notifier), Self, notifier)).watcher }
    }

    #[inline]
    fn describe(range: &bindings::mmu_notifier_range) -> Option<Invalidation> {
        let kind = match range.event {
            bindings::mmu_notifier_event_MMU_NOTIFY_UNMAP => Kind::Unmap,
            bindings::mmu_notifier_event_MMU_NOTIFY_PROTECTION_VMA => Kind::ProtectionVma,
            bindings::mmu_notifier_event_MMU_NOTIFY_PROTECTION_PAGE => Kind::ProtectionPage,
            bindings::mmu_notifier_event_MMU_NOTIFY_SOFT_DIRTY => Kind::SoftDirty,
            _ => Kind::Other,
        };
        Invalidation::new(ptr::from_ref(range).addr(), range.start, range.end, kind)
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn start(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) -> c_int {
        // SAFETY: Only a `Link` has these operations, and it outlives their calls. The range's
        // owner is waiting for us.
        let (watcher, range) = unsafe { (Self::watcher(notifier), &*range) };
        if let Some(invalidation) = Self::describe(range) {
            // SAFETY: We are inside one of its notifiers.
            watcher.start(&invalidation, unsafe { PageTables::new(range.mm.cast()) });
        }
        0
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn end(
        notifier: *mut bindings::mmu_notifier,
        range: *const bindings::mmu_notifier_range,
    ) {
        // SAFETY: As in `start`.
        let (watcher, range) = unsafe { (Self::watcher(notifier), &*range) };
        if !watcher.end_alone(ptr::from_ref(range).addr()) {
            if let Some(invalidation) = Self::describe(range) {
                watcher.end(&invalidation);
            }
        }
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn free(notifier: *mut bindings::mmu_notifier) {
        // SAFETY: A subscription gave up this box, and no other callback is running or will run.
        drop(unsafe {
            Box::from_raw(container_of!(Opaque::cast_from(notifier), Self, notifier).cast_mut())
        });
        LINKS.fetch_add(-1, Release);
    }
}

/// Tells a [`Watcher`] of each invalidation, until shortly after it is dropped.
///
/// Dropping it waits for nothing, and can lose the end of an invalidation that is under way. The
/// kernel drops its reference to the watcher later, where nothing may sleep.
///
/// # Invariants
///
/// The link came from `Box::into_raw`, and its notifier has been registered.
pub(crate) struct Subscription(*mut Link);

// SAFETY: Any thread may unregister a notifier, and a `Watcher` is `Send` and `Sync`.
unsafe impl Send for Subscription {}

impl Subscription {
    /// Subscribes to the caller's address space, after every invalidation already under way there
    /// has ended. A signal that cannot be blocked makes it fail with `EINTR`.
    #[cold]
    pub(crate) fn new(Caller(mm, _): &Caller<'_>, watcher: Arc<Watcher>) -> Result<Self> {
        let notifier = Opaque::new(bindings::mmu_notifier {
            ops: Link::OPS,
            ..pin_init::zeroed()
        });
        let link = boxed(Link { notifier, watcher })?;
        // Registration walks every VMA, and starts over at any pending signal: with enough VMAs,
        // a profiler's timer would keep it from ever finishing.
        let status = with_signals_blocked(|| {
            // SAFETY: The notifier stays in its box and has its operations, and `mm` has a user.
            unsafe { bindings::mmu_notifier_register(link.notifier.get(), mm.as_raw()) }
        });
        Error::check(status)?;
        LINKS.fetch_add(1, Relaxed);
        // INVARIANT: It was registered above.
        Ok(Self(Box::into_raw(link)))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant, and we do not use it again.
        unsafe { bindings::mmu_notifier_put((*self.0).notifier.get()) };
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

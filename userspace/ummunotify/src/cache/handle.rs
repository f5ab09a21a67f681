//! What a get returns, and the two ways in which it can be counted.

use super::{
    core::Pinned,
    lookup::entry::{Entry, Reference},
};
use crate::{Access, Backend};
use std::{
    fmt,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::{Deref, Range},
    ptr::NonNull,
};

mod sealed {
    pub trait Sealed {
        const IS_LOCAL: bool;
    }
}

/// Which threads may use a cache and its handles: [`AnyThread`] or [`OneThread`].
pub trait Sharing: sealed::Sealed {}

/// Any thread may, and the counts are atomic.
#[derive(Debug)]
pub struct AnyThread;

/// Only the thread that built the cache may, and the counts are plain.
#[derive(Debug)]
pub struct OneThread(PhantomData<*const ()>);

impl Sharing for AnyThread {}
impl sealed::Sealed for AnyThread {
    const IS_LOCAL: bool = false;
}

impl Sharing for OneThread {}
impl sealed::Sealed for OneThread {
    const IS_LOCAL: bool = true;
}

/// A counted reference to a registration. It derefs to the backend's [`Region`](Backend::Region).
///
/// Keep it until the device is done with the memory. The registration stays while any handle
/// to it lives, even after it is invalidated or the cache is dropped. It then still points to the
/// old pages: only a new [`get`](super::Cache::get) is sure to be fresh.
pub struct Handle<B: Backend, S: Sharing = AnyThread>(
    ManuallyDrop<Reference<Pinned<B>>>,
    PhantomData<S>,
);

/// A handle of a [`LocalCache`](super::LocalCache). It cannot leave its thread.
pub type LocalHandle<B> = Handle<B, OneThread>;

impl<B: Backend, S: Sharing> Handle<B, S> {
    /// How far past a raw handle its count and its registration are, for the C header's inline code.
    #[doc(hidden)]
    pub const OFFSETS: [usize; 2] = Entry::<Pinned<B>>::OFFSETS;

    /// The entry's cache must have the same `S`.
    #[inline(always)]
    pub(super) fn new(entry: Reference<Pinned<B>>) -> Self {
        Self(ManuallyDrop::new(entry), PhantomData)
    }

    /// The registered range: whole pages, and perhaps more than were asked for.
    #[inline]
    pub fn registered_range(&self) -> Range<usize> {
        self.0.range()
    }

    /// The registered access, which may be more than was asked for.
    #[inline]
    pub fn registered_access(&self) -> Access {
        self.0.access()
    }

    /// Whether a `get` could still return this registration, as of the last drain.
    pub fn is_cached(&self) -> bool {
        self.0.is_live()
    }

    /// Turns the handle into a pointer, which keeps its reference.
    #[inline]
    pub fn into_raw(this: Self) -> NonNull<()> {
        ManuallyDrop::new(this).0.as_raw()
    }

    /// Turns a pointer back into its handle.
    ///
    /// # Safety
    ///
    /// It must come from [`into_raw`](Self::into_raw) of the same type, and be used up only once.
    /// That of a [`LocalHandle`] must stay on its thread.
    #[inline]
    pub unsafe fn from_raw(raw: NonNull<()>) -> Self {
        // SAFETY: Our caller makes the same promise.
        Self::new(unsafe { Reference::from_raw(raw) })
    }
}

impl<B: Backend, S: Sharing> Deref for Handle<B, S> {
    type Target = B::Region;

    #[inline]
    fn deref(&self) -> &B::Region {
        &self.0.payload().registration
    }
}

impl<B: Backend, S: Sharing> Clone for Handle<B, S> {
    fn clone(&self) -> Self {
        Self::new(Reference::clone(&self.0))
    }
}

impl<B: Backend, S: Sharing> Drop for Handle<B, S> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let entry = unsafe { ManuallyDrop::take(&mut self.0) };
        if S::IS_LOCAL {
            // SAFETY: Neither such a cache nor its handles can leave their thread.
            unsafe { entry.drop_alone() };
        }
    }
}

impl<B: Backend, S: Sharing> fmt::Debug for Handle<B, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({:#x?}, {:?})", self.registered_range(), self.registered_access())
    }
}

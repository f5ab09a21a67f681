//! The cache, with real pins. "Fresh" means that bytes moved through the registration.

mod allocator;
mod checking;
mod descriptor;
mod fallback;
mod fork;
mod pins;
mod pressure;
mod rings;
mod stock_kernel;
#[cfg(feature = "verbs")]
mod verbs;

use std::ops::Range;
use ummunotify::{
    backend::io_uring::FixedBuffers, Access, Backend, Builder, Cache, Handle, Policy,
};
use vm_tests::{pin::Ring, system};

/// A cache of io_uring fixed buffers, and the ring to read through them.
struct Rig {
    cache: Cache<FixedBuffers>,
    ring: Ring,
}

impl Rig {
    fn new() -> Self {
        Self::with(64, |builder| builder)
    }

    fn with(
        slots: usize,
        options: impl FnOnce(Builder<FixedBuffers>) -> Builder<FixedBuffers>,
    ) -> Self {
        let ring = Ring::default();
        let builder = caching(FixedBuffers::new(ring.ring(), slots).unwrap());
        Self { cache: options(builder).build().unwrap(), ring }
    }

    /// Gets `range`, which must be fresh.
    #[track_caller]
    fn get(&self, range: Range<usize>) -> Handle<FixedBuffers> {
        let handle = try_get(&self.cache, range.clone(), Access::READ).unwrap();
        assert!(self.ring.is_fresh(handle.index(), range.start), "stale");
        handle
    }
}

/// Its build fails without the device.
fn caching<B: Backend>(backend: B) -> Builder<B> {
    Cache::builder(backend).policy(Policy::Required)
}

fn try_get<B: Backend, S: ummunotify::Sharing>(
    cache: &Cache<B, S>,
    range: Range<usize>,
    access: Access,
) -> ummunotify::Result<Handle<B, S>> {
    // SAFETY: Devices here touch only words that no Rust reference points to.
    unsafe { cache.get(range, access) }
}

/// What the kernel says that this process has pinned. io_uring does not count root's pins.
fn pinned_bytes() -> usize {
    system::number("/proc/self/status", "VmPin:") as usize * 1024
}

/// Like verbs with a GPU's memory, it accepts a range that has no pages.
struct AcceptsAnything;

impl Backend for AcceptsAnything {
    type Region = ();

    unsafe fn register(&self, _: Range<usize>, _: Access) -> std::io::Result<()> {
        Ok(())
    }
}

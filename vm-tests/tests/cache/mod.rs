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
use ummunotify::{Access, Backend, Builder, Cache, Handle, Policy};
use vm_tests::{
    pin::{Adapter, Pins},
    system,
};

/// A cache of real pins, and the adapter to read through them.
struct Rig {
    cache: Cache<Pins>,
    adapter: Adapter,
}

impl Rig {
    fn new() -> Self {
        Self::with(64, |builder| builder)
    }

    fn with(slots: usize, options: impl FnOnce(Builder<Pins>) -> Builder<Pins>) -> Self {
        let adapter = Adapter::default();
        let builder = caching(adapter.backend(slots));
        Self { cache: options(builder).build().unwrap(), adapter }
    }

    /// Gets `range`, which must be fresh.
    #[track_caller]
    fn get(&self, range: Range<usize>) -> Handle<Pins> {
        let handle = try_get(&self.cache, range.clone(), Access::READ).unwrap();
        assert!(self.adapter.is_fresh(handle.key(), range.start), "stale");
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

/// What a rig's cache may keep by default, under that memlock limit. A ring's limit is its whole user's.
fn default_budget(limit: usize) -> usize {
    limit / 4 * if vm_tests::is_offered("io_uring") { 1 } else { 3 }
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

//! A memory registration cache for RDMA and io_uring that is never stale.
//!
//! Pinning a buffer is slow, so transports cache their registrations. When the application frees
//! a buffer and the address is reused, a stale entry sends the wrong bytes. This crate hears of
//! every such change from the `ummunotify` kernel module, before it happens, whoever causes it.
//!
//! | Use | When |
//! | --- | --- |
//! | [`Cache`] | You want `get(buffer)` to be fast and right. |
//! | [`LocalCache`] | The same, and only one thread uses it. |
//! | [`Hooks`] | You keep a cache of your own, and want release callbacks. |
//! | [`Monitor`] | You want the device's events as they are. |
//!
//! ```
//! use std::{io, ops::Range};
//! use ummunotify::{Access, Backend, Cache};
//!
//! struct Nic;
//! struct MemoryRegion { key: u32 } // Its destructor deregisters.
//!
//! impl Backend for Nic {
//!     type Region = MemoryRegion;
//!
//!     unsafe fn register(&self, range: Range<usize>, _: Access) -> io::Result<MemoryRegion> {
//!         println!("pinning {range:#x?}");
//!         Ok(MemoryRegion { key: 7 })
//!     }
//! }
//!
//! let cache = Cache::builder(Nic).max_entries(4096).build()?;
//! println!("{}", cache.mode()); // Without the module it works uncached, and says why.
//!
//! let buffer = vec![0u8; 1 << 20];
//! // SAFETY: The device only reads the buffer, and is done before the handle drops.
//! let handle = unsafe { cache.get_slice(&buffer, Access::READ)? };
//! assert_eq!(handle.key, 7);
//! # Ok::<(), ummunotify::Error>(())
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `io-uring` | `backend::io_uring::{FixedBuffers, RingSlots}` |
//! | `verbs` | `backend::verbs::Verbs`, over `sideway`, which needs cmake and libclang. [`backend::raw_verbs`] needs neither. |
//! | `simulator` | `Simulator`, a stand-in for the device in tests |
//!
//! # Limits
//!
//! Everything here belongs to the process that made it, and fails with [`Error::Forked`] in a
//! child. GPU memory is cached only if you ask for that. The crate never patches libc. Its caches share one thread,
//! which unpins freed memory, takes no signal, and never keeps the process alive.

// Elsewhere a 64-bit load may be a compare-and-swap, which faults on the read-only counter.
#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("the ummunotify crate needs 64-bit Linux");

pub mod backend;
mod cache;
mod cancel;
mod descriptor;
mod error;
mod hooks;
mod library;
mod memory;
mod monitor;
mod reaper;
#[cfg(feature = "simulator")]
mod simulator;
mod sync;
mod thread;

pub use backend::{Access, Backend};
pub use cache::{
    check_environment, is_on, switch_from_environment, AnyThread, Builder, Cache, Handle,
    Invalidations, LocalCache, LocalHandle, Mode, OneThread, Policy, Sharing, Stats,
};
#[doc(hidden)]
pub use descriptor::Descriptor;
pub use error::{Error, Result};
pub use hooks::{Hooks, SubscriberId, Support, WatchId};
#[doc(hidden)]
pub use memory::ForkWord;
pub use monitor::{device::DEVICE_PATH, Cause, Event, Monitor, WatchOptions};
pub use reaper::Reaper;
#[cfg(feature = "simulator")]
pub use simulator::Simulator;
#[doc(hidden)]
pub use {
    cache::{is_an_evictor, parse_size, read_proc},
    cancel::uncancelled,
    memory::is_device_memory,
    thread::Thread,
};

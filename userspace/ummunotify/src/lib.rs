//! Tells a process when the pages behind its buffers change.

mod error;
mod memory;
mod monitor;
#[cfg(feature = "simulator")]
mod simulator;
mod sync;

pub use error::{Error, Result};
pub use monitor::{device::DEVICE_PATH, Event, Monitor};
#[cfg(feature = "simulator")]
pub use simulator::Simulator;

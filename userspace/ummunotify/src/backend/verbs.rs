//! Memory regions of libibverbs, through the `sideway` crate.

use super::{raw_verbs::flags, Access, Backend};
pub use sideway;
use sideway::ibverbs::{
    memory_region::{MemoryRegion, RegisterMemoryRegionErrorKind},
    protection_domain::ProtectionDomain,
    AccessFlags,
};
use std::{io, ops::Range, sync::Arc};

/// Registers memory in a protection domain.
#[derive(Debug)]
pub struct Verbs(Arc<ProtectionDomain>);

impl Verbs {
    /// A backend for `domain`.
    pub fn new(domain: Arc<ProtectionDomain>) -> Self {
        Self(domain)
    }

    /// The protection domain.
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.0
    }
}

impl Backend for Verbs {
    type Region = MemoryRegion;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<MemoryRegion> {
        // SAFETY: The kernel pins the pages, and the caller answers for how they are used.
        let region = unsafe {
            self.0.reg_mr(range.start, range.len(), AccessFlags::from(flags(access) as i32))
        };
        let region = region.map_err(|error| match error.0 {
            RegisterMemoryRegionErrorKind::Ibverbs(source) => source,
            other => io::Error::other(other),
        })?;
        Arc::into_inner(region).ok_or_else(|| io::Error::other("the new region is already shared"))
    }

    fn takes_any_bytes(&self) -> bool {
        true
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

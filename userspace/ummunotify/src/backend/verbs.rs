//! Memory regions of libibverbs, through the `sideway` crate.

use super::{Access, Backend};
pub use sideway;
use sideway::ibverbs::{
    memory_region::{MemoryRegion, RegisterMemoryRegionErrorKind},
    protection_domain::ProtectionDomain,
    AccessFlags,
};
use std::{io, ops::Range, sync::Arc};

/// Registers memory in a protection domain.
///
/// A key opens its whole region, which can be wider than the request, and stays valid while the
/// entry is cached. Give remote access only to peers that you trust.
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

/// Local reading needs no flag, and verbs wants local writing along with any remote change.
fn flags(access: Access) -> AccessFlags {
    [
        (Access::WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC, AccessFlags::LocalWrite),
        (Access::REMOTE_READ, AccessFlags::RemoteRead),
        (Access::REMOTE_WRITE, AccessFlags::RemoteWrite),
        (Access::REMOTE_ATOMIC, AccessFlags::RemoteAtomic),
    ]
    .into_iter()
    .filter(|(ours, _)| access.intersects(*ours))
    .fold(AccessFlags::none(), |all, (_, theirs)| all | theirs)
}

impl Backend for Verbs {
    type Region = MemoryRegion;

    unsafe fn register(&self, range: Range<usize>, access: Access) -> io::Result<MemoryRegion> {
        // SAFETY: The kernel pins the pages, and the caller answers for how they are used.
        let region = unsafe { self.0.reg_mr(range.start, range.len(), flags(access)) };
        let region = region.map_err(|error| match error.0 {
            RegisterMemoryRegionErrorKind::Ibverbs(source) => source,
            other => io::Error::other(other),
        })?;
        Arc::into_inner(region).ok_or_else(|| io::Error::other("the new region is already shared"))
    }

    fn rejects_unmapped(&self) -> bool {
        true
    }
}

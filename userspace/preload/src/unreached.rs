//! Finds the transports that were loaded, and whose calls could not come to us.
//!
//! An MPI library links against every transport that it might use, so one that never called us
//! proves nothing. What does is a reference that the loader has bound past us, as `RTLD_DEEPBIND`
//! does, or a library that nothing refers to, which can only be used through `dlsym`.

use crate::{
    loader::{bindings, Object},
    releases::Stack,
    verdict,
};
use std::ffi::CStr;

/// The libraries that have called us, by the start of their addresses.
static REACHED: boxcar::Vec<usize> = boxcar::Vec::new();

/// Each stack, the library that has its cache, and the functions through which it is set up.
const DOORS: [(Stack, &str, &[&CStr]); 3] = [
    (Stack::Ucx, "libucs", &[c"ucs_rcache_create"]),
    (Stack::OpenMpi, "libopen-pal", &[c"opal_init", c"mca_rcache_base_module_create"]),
    (Stack::Libfabric, "libfabric", &[c"fi_fabric", c"fi_fabric2"]),
];

/// Records that we stand between `library` and at least one of its users.
pub(crate) fn note_reached(library: &Object) {
    REACHED.push(library.span.start);
}

/// Tells the verdict of each.
pub(crate) fn look() {
    let objects = Object::all();
    for (stack, prefix, doors) in DOORS {
        let mut copies = objects.iter().filter(|object| object.is_called(prefix)).peekable();
        if copies.peek().is_none() {
            continue;
        }
        let references = bindings::to(doors);
        for library in copies {
            let is_reached = REACHED.iter().any(|(_, start)| *start == library.span.start);
            let bypass = references.iter().find(|reference| {
                // We leave `fi_fabric2` alone, and meet its users when it calls `fi_fabric`.
                let is_harmless = reference.name == c"fi_fabric2" && is_reached;
                library.span.contains(&reference.target) && !is_harmless
            });
            let reason = match bypass {
                Some(bypass) => format!(
                    "{} is bound straight to it, as under RTLD_DEEPBIND",
                    bypass.importer.path().display()
                ),
                // UCX's lower layers alone have no cache.
                None if references.is_empty() && !is_reached && stack != Stack::Ucx => {
                    "it is loaded, and can only be called through dlsym, which passes us by".into()
                }
                _ => continue,
            };
            verdict::unprotected(&format!("{stack} ({})", library.path().display()), &reason);
        }
    }
}

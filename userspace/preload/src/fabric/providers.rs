//! Which of libfabric's providers an imported monitor protects.

use crate::loader::Object;
use std::path::Path;

/// What a fabric's providers mean for us.
pub(super) enum Caching {
    /// Through libfabric's cache, which asks the monitor on each hit.
    Monitored,
    /// They keep no registrations of ordinary memory, or leave that to UCX.
    None,
    /// In a way that the import does not reach, for this reason.
    Unreachable(String),
}

const OPX: &str = "the opx provider does not ask the monitor on a hit, so it is safer with its own";

/// `providers` is a list such as "verbs;ofi_rxm".
pub(super) fn caching(providers: &str) -> Caching {
    let core = providers.split([';', ':', '+']).next().unwrap_or_default().to_lowercase();
    let library = format!("lib{core}");
    let is_its_library = |object: &Object| {
        object.is_called(&library) && object.path().to_string_lossy().contains("-fi.so")
    };
    let reason = match core.as_str() {
        "tcp" | "net" | "udp" | "sockets" | "shm" | "sm2" | "ucx" | "mlx" => return Caching::None,
        // Helpers, which work through another provider's fabric.
        helper if helper.starts_with("off_") || helper.starts_with("ofi_") => return Caching::None,
        "opx" => OPX.into(),
        "psm" | "psm2" | "psm3" | "gni" => format!("the {core} provider has a cache of its own"),
        _ if Object::all().iter().any(is_its_library) => {
            format!(
                "the {core} provider is a separate library, with its own copy of the monitor code"
            )
        }
        "verbs" | "efa" | "cxi" | "lpp" | "lnx" => return Caching::Monitored,
        _ => format!("we do not know how the {core} provider caches"),
    };
    Caching::Unreachable(reason)
}

/// An import serves every provider of the process, and comes before the program has chosen one. So
/// there must be none where opx could be chosen.
pub(super) fn objection() -> Option<String> {
    let chosen = std::env::var("FI_PROVIDER").unwrap_or_default().to_lowercase();
    let is_allowed = chosen.is_empty() || chosen.contains("opx") != chosen.starts_with('^');
    (is_allowed && Path::new("/dev/hfi1_0").exists()).then(|| {
        format!("{OPX}, and this node has its adapter: set FI_PROVIDER to another provider")
    })
}

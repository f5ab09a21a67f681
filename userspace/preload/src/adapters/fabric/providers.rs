//! The providers whose caches do not show themselves through libibverbs.

use super::library::Libfabric;
use crate::{
    claims::{Claim, Fate},
    host::Object,
};
use ummunotify_stacks::{verdict, LIBFABRIC};

/// Tells the verdict what a new fabric gets. `providers` is a list such as "verbs;ofi_rxm".
pub(super) fn judge(library: &Libfabric, providers: &str) {
    let core = providers.split([';', ':', '+']).next().unwrap_or_default().to_lowercase();
    let name = format!("{} {core}", library.name);
    let is_its_library = |object: &Object| object.is_called(&format!("lib{core}-"));
    let fate = || {
        let own = Object::all().into_iter().find(is_its_library);
        Claim::of(&LIBFABRIC, own.as_ref().unwrap_or(&library.object)).map(|claim| &claim.fate)
    };
    match core.as_str() {
        // They keep no registrations of ordinary memory, or leave that to another provider or to UCX.
        "tcp" | "net" | "udp" | "sockets" | "shm" | "sm2" | "ucx" | "mlx" | "lnx" => {}
        helper if helper.starts_with("off_") || helper.starts_with("ofi_") => {}
        // Their pins tell us more.
        "verbs" | "efa" | "psm3" => {}
        "cxi" | "lpp" | "opx" => match fate() {
            Some(Fate::Watched) if core == "opx" => verdict::uncached(
                &name,
                "it can hit without asking a monitor, so its cache stays off: use another provider",
            ),
            Some(fate) => fate.announce(&name),
            None => verdict::unknown(&name, "it has not asked us whether its cache is on"),
        },
        "psm" | "psm2" | "gni" => verdict::unknown(&name, "this provider has a cache of its own"),
        _ => verdict::unknown(&name, "we do not know how this provider caches"),
    }
}

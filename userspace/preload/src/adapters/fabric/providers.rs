//! The providers whose caches do not show themselves through libibverbs.

use super::library::Libfabric;
use crate::{
    host::Object,
    instances::{Instance, Mode},
};
use ummunotify_report::verdict;
use ummunotify_stacks::LIBFABRIC;

/// Tells the verdict what a new fabric gets. `providers` is a list such as "verbs;ofi_rxm".
pub(super) fn judge(library: &Libfabric, providers: &str) {
    let core = providers.split([';', ':', '+']).next().unwrap_or_default().to_lowercase();
    let name = format!("{} {core}", library.name);
    let is_its_library = |object: &Object| object.is_called(&format!("lib{core}-"));
    let mode = || {
        let own = Object::all().into_iter().find(is_its_library);
        Instance::of(&LIBFABRIC, own.as_ref().unwrap_or(&library.object))
            .map(|instance| &instance.mode)
    };
    match core.as_str() {
        // They keep no registrations of ordinary memory, or leave that to another provider or to UCX.
        "tcp" | "net" | "udp" | "sockets" | "shm" | "sm2" | "ucx" | "mlx" | "lnx" => {}
        helper if helper.starts_with("off_") || helper.starts_with("ofi_") => {}
        // The kernel's driver keeps their caches fresh.
        "psm" | "psm2" => {}
        "efa" if !library.has_our_monitor() => match mode() {
            Some(Mode::Replaced(why) | Mode::Uncached(why) | Mode::Emptied(why)) => {
                verdict::uncached(&name, &format!("{why}, and so {}", LIBFABRIC.cost.unwrap_or_default()));
            }
            mode => _ = mode.inspect(|mode| mode.announce(&name)),
        },
        // Their pins tell us more.
        "verbs" | "efa" | "psm3" => {}
        "cxi" | "lpp" | "opx" => match mode() {
            Some(mode) if core == "opx" && !matches!(mode, Mode::LeftOn(_)) => verdict::uncached(
                &name,
                "its cache can hit without asking a monitor, so it is off, and large messages are copied \
                 as they arrive: use psm2, or take the risk with UMMUNOTIFY_CACHE=off",
            ),
            Some(mode) => mode.announce(&name),
            None => verdict::unknown(&name, "it has not asked us whether its cache is on"),
        },
        "gni" => verdict::unknown(&name, "this provider has a cache of its own"),
        _ => verdict::unknown(&name, "we do not know how this provider caches"),
    }
}

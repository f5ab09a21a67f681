//! What the running kernel says about itself.

use std::{fs, path::Path};

/// The oldest series that the module is tested on.
pub const OLDEST: (u32, u32) = (5, 10);

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok()
}

pub fn release() -> String {
    let name = nix::sys::utsname::uname();
    name.map(|name| name.release().to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn module_is_loaded() -> bool {
    Path::new("/sys/module/ummunotify/initstate").exists()
}

/// Whether `modprobe` would find it.
pub fn module_is_installed(release: &str) -> bool {
    read(&format!("/lib/modules/{release}/modules.dep"))
        .is_some_and(|modules| modules.contains("/ummunotify.ko"))
}

/// As under Secure Boot.
pub fn demands_signatures() -> bool {
    read("/sys/module/module/parameters/sig_enforce").is_some_and(|on| on.starts_with('Y'))
        || read("/sys/kernel/security/lockdown").is_some_and(|modes| !modes.contains("[none]"))
}

/// Whether the kernel has `CONFIG_MMU_NOTIFIER`, or `None` if there is no way to tell.
pub fn has_mmu_notifiers(release: &str) -> Option<bool> {
    let configs = [
        format!("/boot/config-{release}"),
        format!("/lib/modules/{release}/config"),
        format!("/lib/modules/{release}/build/.config"),
    ];
    match configs.iter().find_map(|path| read(path)) {
        Some(config) => Some(config.lines().any(|line| line == "CONFIG_MMU_NOTIFIER=y")),
        // A container or a diskless node may have none of those files.
        None => read("/proc/kallsyms")
            .filter(|symbols| !symbols.is_empty())
            .map(|symbols| symbols.contains(" mmu_notifier_register\n")),
    }
}

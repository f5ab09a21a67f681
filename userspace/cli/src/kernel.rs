//! What the running kernel says about itself.

use std::{fs, path::Path};

/// Each option that the module needs, and the start of a symbol that exists only with it.
const NEEDS: [(&str, &str); 2] =
    [("CONFIG_RUST", "_RN"), ("CONFIG_MMU_NOTIFIER", "mmu_notifier_register")];

/// The oldest series that the module is tested on.
pub const OLDEST: (u32, u32) = (7, 2);

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok()
}

pub fn release() -> String {
    let name = nix::sys::utsname::uname();
    name.map(|name| name.release().to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn series(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().ok());
    Some((numbers.next()??, numbers.next()??))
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

/// The needed options that the kernel lacks, or `None` if there is no way to tell.
pub fn missing_options(release: &str) -> Option<Vec<&'static str>> {
    let configs = [
        format!("/boot/config-{release}"),
        format!("/lib/modules/{release}/config"),
        format!("/lib/modules/{release}/build/.config"),
    ];
    match configs.iter().find_map(|path| read(path)) {
        Some(config) => Some(missing_from_config(&config)),
        // A container or a diskless node may have none of those files.
        None => read("/proc/kallsyms").filter(|text| !text.is_empty()).map(missing_from_symbols),
    }
}

fn missing_from_config(config: &str) -> Vec<&'static str> {
    let has = |option: &str| config.lines().any(|line| line.strip_suffix("=y") == Some(option));
    NEEDS.iter().filter(|(option, _)| !has(option)).map(|&(option, _)| option).collect()
}

fn missing_from_symbols(symbols: String) -> Vec<&'static str> {
    let has = |prefix: &str| symbols.contains(&format!(" {prefix}"));
    NEEDS.iter().filter(|(_, prefix)| !has(prefix)).map(|&(option, _)| option).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_matched_whole() {
        let config =
            "CONFIG_RUST_IS_AVAILABLE=y\n# CONFIG_RUST is not set\nCONFIG_MMU_NOTIFIER=y\n";
        assert_eq!(missing_from_config(config), ["CONFIG_RUST"]);
        assert!(missing_from_config("CONFIG_RUST=y\nCONFIG_MMU_NOTIFIER=y").is_empty());
    }

    #[test]
    fn symbols_stand_in_for_the_configuration() {
        assert_eq!(missing_from_symbols("0 T mmu_notifier_register\n".into()), ["CONFIG_RUST"]);
        assert_eq!(missing_from_symbols("0 T _RNvCs1_6kernel\n".into()), ["CONFIG_MMU_NOTIFIER"]);
    }

    #[test]
    fn a_release_has_a_series() {
        assert_eq!(series("7.3.4+deb13-amd64"), Some((7, 3)));
        assert_eq!(series("6.12-rc1"), Some((6, 12)));
        assert_eq!(series(""), None);
    }
}

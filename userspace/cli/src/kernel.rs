//! What the running kernel says about itself.

use std::{collections::BTreeMap, fs, path::Path};

/// The oldest series that the module is tested on, but for RHEL 8.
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

pub fn module_version() -> Option<String> {
    read("/sys/module/ummunotify/version").map(|version| version.trim().into())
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

/// As SUSE's `modprobe` does by default. A file in `/etc` hides one of its name elsewhere, and the last
/// name wins.
pub fn refuses_unsupported_modules(root: &Path) -> bool {
    let folders =
        ["usr/lib", "lib", "run", "etc"].map(|it| fs::read_dir(root.join(it).join("modprobe.d")));
    let files = BTreeMap::from_iter(
        folders.into_iter().flatten().flatten().flatten().map(|it| (it.file_name(), it.path())),
    );
    let text = Vec::from_iter(
        files
            .values()
            .filter(|it| it.extension() == Some("conf".as_ref()))
            .flat_map(fs::read_to_string),
    )
    .join("\n");
    let mut values =
        text.lines().filter_map(|line| line.trim().strip_prefix("allow_unsupported_modules"));
    matches!(values.next_back().map(str::trim), Some("0" | "no"))
}

/// Whether the kernel has a function of that name, or `None` if there is no way to tell.
pub fn has_function(name: &str) -> Option<bool> {
    let symbols = read("/proc/kallsyms").filter(|symbols| !symbols.is_empty())?;
    Some(symbols.contains(&format!(" {name}\n")))
}

/// Whether the kernel was built with `option`, which `function` is a part of.
pub fn has_option(release: &str, option: &str, function: &str) -> Option<bool> {
    let configs = [
        format!("/boot/config-{release}"),
        format!("/lib/modules/{release}/config"),
        format!("/lib/modules/{release}/build/.config"),
    ];
    match configs.iter().find_map(|path| read(path)) {
        Some(config) => Some(config.lines().any(|line| line.strip_suffix("=y") == Some(option))),
        // A container or a diskless node may have none of those files.
        None => has_function(function),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_can_allow_what_suse_refuses() {
        let root = tempfile::tempdir().unwrap();
        assert!(!refuses_unsupported_modules(root.path()));
        for (folder, value) in [("lib", 0), ("etc", 1)] {
            let folder = root.path().join(folder).join("modprobe.d");
            let text =
                format!("# allow_unsupported_modules 0\nallow_unsupported_modules {value}\r\n");
            fs::create_dir_all(&folder)
                .and(fs::write(folder.join("10-unsupported-modules.conf"), text))
                .unwrap();
            assert_eq!(refuses_unsupported_modules(root.path()), value == 0);
        }
    }
}

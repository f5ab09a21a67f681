//! An [`environment`] as a list of changes, for those who cannot hand over a whole one.

use crate::environment::{self, Plan};
use std::{
    collections::{BTreeMap, HashSet},
    env,
    ffi::OsStr,
    fs,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};
use ummunotify_stacks::{Switch, WAS};

/// Each variable that changes, with its new value, or `None` if it goes.
pub type Edits = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// This process's environment, as entries of the form `NAME=value`.
pub fn current() -> Vec<Vec<u8>> {
    env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'=')).collect()
}

/// What `plan` changes in `old`.
pub fn of(old: &[Vec<u8>], plan: Plan) -> Edits {
    let (mut new, mut edits) = (Vec::<Vec<u8>>::new(), Edits::new());
    environment::rewrite(old.iter().map(Vec::as_slice), plan, &mut new);
    for (entries, others, stays) in [(old, &*new, false), (&*new, old, true)] {
        let others: HashSet<_> = others.iter().collect();
        let changed = entries.iter().filter(|entry| !others.contains(entry));
        let changed = changed.map(|entry| environment::split(entry));
        edits.extend(changed.map(|(name, value)| (name.into(), stays.then(|| value.into()))));
    }
    edits
}

/// The same, with what this node's devices and the libraries' own files call for. It reads the files in
/// the user's home only if `reads_home`.
pub fn on_this_node(old: &[Vec<u8>], plan: Plan, reads_home: bool) -> Edits {
    let Plan::Protect { keeps_caches: false, .. } = plan else { return of(old, plan) };
    let value_of = |name: &str| environment::find(old.iter().map(Vec::as_slice), name.as_bytes());
    let home = value_of("HOME").filter(|_| reads_home).map(|it| Path::new(OsStr::from_bytes(it)));
    let unset = Switch::all().filter(|(_, switch)| value_of(switch.name).is_none());
    let in_files = unset.filter_map(|(_, switch)| setting_in_files(switch, home));
    let mut edits = of(&Vec::from_iter(old.iter().cloned().chain(in_files)), plan);
    for (_, switch) in Switch::all() {
        let (value, off) = (value_of(switch.name), switch.off.to_bytes());
        if switch.device.is_some_and(|device| Path::new(device).exists()) && value != Some(off) {
            edits.insert(switch.name.into(), Some(off.into()));
            edits
                .insert([WAS, switch.name].concat().into(), Some(value.unwrap_or_default().into()));
        }
    }
    edits
}

/// The entry for a value in the library's own files that would turn its cache on.
fn setting_in_files(switch: &Switch, home: Option<&Path>) -> Option<Vec<u8>> {
    let read = |file: &&str| match file.strip_prefix("~/") {
        Some(rest) => fs::read(home?.join(rest)).ok(),
        None => fs::read(file).ok(),
    };
    let value_in =
        |bytes: Vec<u8>| switch.value_in(&String::from_utf8_lossy(&bytes)).map(String::from);
    let value = switch.files.iter().filter_map(read).find_map(value_in)?;
    let needs_overriding = switch.overrides(switch.name.as_bytes(), Some(value.as_bytes()));
    needs_overriding.then(|| format!("{}={value}", switch.name).into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sites_files_turn_off_what_the_launcher_does() {
        let edits = of(&[], Plan::Protect { preload: None, keeps_caches: false });
        let entry = |(name, value): (Vec<u8>, Option<Vec<u8>>)| {
            String::from_utf8([name, value?].join(&b'=')).ok()
        };
        let entries = Vec::from_iter(edits.into_iter().filter_map(entry));
        let file: serde_json::Value =
            serde_json::from_str(include_str!("../../../site/cdi.json")).unwrap();
        assert_eq!(file["containerEdits"]["env"], serde_json::json!(entries));
        let prolog = include_str!("../../../site/task-prolog");
        assert!(entries.iter().all(|entry| prolog.contains(entry)));
    }
}

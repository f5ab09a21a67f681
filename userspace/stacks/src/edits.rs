//! An [`environment`] as a list of changes, for those who cannot hand over a whole one.

use crate::environment::{self, Plan};
use std::{collections::BTreeMap, env, os::unix::ffi::OsStringExt};

/// This process's environment, as entries of the form `NAME=value`.
pub fn current() -> Vec<Vec<u8>> {
    env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'=')).collect()
}

/// Each variable that `plan` changes in `old`, with its new value, or `None` if it goes.
pub fn of(old: &[Vec<u8>], plan: Plan) -> BTreeMap<Vec<u8>, Option<Vec<u8>>> {
    let (mut new, mut edits) = (Vec::<Vec<u8>>::new(), BTreeMap::new());
    environment::rewrite(old.iter().map(Vec::as_slice), plan, &mut new);
    for (entries, others, stays) in [(old, &*new, false), (&*new, old, true)] {
        let changed = entries.iter().filter(|entry| !others.contains(entry));
        let changed = changed.map(|entry| environment::split(entry));
        edits.extend(changed.map(|(name, value)| (name.into(), stays.then(|| value.into()))));
    }
    edits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cdi_file_turns_off_what_the_launcher_does() {
        let edits = of(&[], Plan::Protect { preload: None, keeps_caches: false });
        let entry = |(name, value): (Vec<u8>, Option<Vec<u8>>)| {
            String::from_utf8([name, value?].join(&b'=')).ok()
        };
        let file: serde_json::Value =
            serde_json::from_str(include_str!("../../../site/cdi.json")).unwrap();
        assert_eq!(
            file["containerEdits"]["env"],
            serde_json::json!(Vec::from_iter(edits.into_iter().map(entry)))
        );
    }
}

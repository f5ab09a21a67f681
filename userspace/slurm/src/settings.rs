//! What the user has asked for, and what the site has.

use crate::spank::Call;
use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{Mutex, PoisonError},
};
use ummunotify::Policy;
use ummunotify_stacks::environment::POLICY;

/// The last `--ummunotify`.
static CHOICE: Mutex<Option<Policy>> = Mutex::new(None);

/// Returns whether the value makes sense.
pub fn choose(value: &[u8]) -> bool {
    let policy = Policy::parse(value);
    *CHOICE.lock().unwrap_or_else(PoisonError::into_inner) = policy;
    policy.is_some()
}

/// The option, or else the job's own variable. The error is a complaint about the latter.
pub fn users_policy(call: &Call) -> Result<Option<Policy>, String> {
    let choice = *CHOICE.lock().unwrap_or_else(PoisonError::into_inner);
    let value = call.variable(POLICY).filter(|value| !value.iter().all(u8::is_ascii_whitespace));
    let (None, Some(value)) = (choice, value) else { return Ok(choice) };
    Policy::parse(value).map(Some).ok_or_else(|| {
        let value = String::from_utf8_lossy(value);
        format!("{POLICY}={value:?} is ignored: it takes auto, required or off")
    })
}

#[derive(Default)]
pub struct Site {
    pub policy: Policy,
    /// Takes the place of `.cache/ummunotify` in each user's home, and holds a folder for each user.
    pub folder: Option<PathBuf>,
    /// The arguments that make no sense.
    pub complaints: Vec<String>,
}

impl Site {
    pub fn new(arguments: &[Vec<u8>]) -> Self {
        let mut site = Self::default();
        for argument in arguments {
            let (name, value) = ummunotify_stacks::environment::split(argument);
            match (&*name.to_ascii_lowercase(), Policy::parse(value)) {
                (b"default", Some(policy)) => site.policy = policy,
                (b"folder", _) if value.starts_with(b"/") => site.folder = Some(OsStr::from_bytes(value).into()),
                _ => site.complaints.push(format!(
                    "plugstack.conf has {:?}, which is ignored: it takes default=on|off|require and folder=/PATH",
                    String::from_utf8_lossy(argument)
                )),
            }
        }
        site
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_read_as_people_type_them_or_named() {
        let site =
            Site::new(&["Default=REQUIRE", "folder=/a", "folder=b", "quiet"].map(Into::into));
        assert_eq!((site.policy, site.folder), (Policy::Required, Some("/a".into())));
        assert!(site.complaints.len() == 2 && site.complaints[1].contains("\"quiet\""));
    }
}

//! What the user has asked for, and what the site has.

use crate::spank::Task;
use std::sync::{Mutex, PoisonError};
use ummunotify::Policy;
use ummunotify_launch::{
    environment,
    options::{POLICY, REQUIRED_BY_THE_SITE},
};

/// The last `--ummunotify`.
static CHOICE: Mutex<Option<Policy>> = Mutex::new(None);

/// Returns whether the value makes sense.
pub fn choose(value: &[u8]) -> bool {
    let policy = Policy::parse(value);
    *CHOICE.lock().unwrap_or_else(PoisonError::into_inner) = policy;
    policy.is_some()
}

/// The option, or else the job's own variable. The error is a complaint about the latter.
pub fn users_policy(task: &Task) -> Result<Option<Policy>, String> {
    let choice = *CHOICE.lock().unwrap_or_else(PoisonError::into_inner);
    let value = task.variable(POLICY).filter(|value| {
        !value.trim_ascii().is_empty() && *value != REQUIRED_BY_THE_SITE.as_bytes()
    });
    let (None, Some(value)) = (choice, value) else { return Ok(choice) };
    Policy::parse(value).map(Some).ok_or_else(|| {
        let value = String::from_utf8_lossy(value);
        format!("{POLICY}={value:?} is ignored: it takes auto, required or off")
    })
}

#[derive(Default)]
pub struct Site {
    pub policy: Policy,
    /// The arguments that make no sense.
    pub complaints: Vec<String>,
}

impl Site {
    pub fn new(arguments: &[Vec<u8>]) -> Self {
        let mut site = Self::default();
        for argument in arguments {
            let (name, value) = environment::split(argument);
            match (&*name.to_ascii_lowercase(), Policy::parse(value)) {
                (b"default", Some(policy)) => site.policy = policy,
                _ => site.complaints.push(format!(
                    "plugstack.conf has {:?}, which is ignored: it takes default=on|off|require",
                    String::from_utf8_lossy(argument)
                )),
            }
        }
        site
    }
}

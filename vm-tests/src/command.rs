//! Runs the `ummunotify` command as some user.

use serde_json::Value;
use std::{os::unix::process::CommandExt, process::Command};

pub const ROOT: u32 = 0;
pub const NOBODY: u32 = 65534;

/// Returns the exit status and the output.
pub fn run(user: u32, script: &str) -> (i32, String) {
    let output = Command::new("sh").args(["-c", script]).uid(user).gid(user).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

pub fn run_json(user: u32, script: &str) -> (i32, Value) {
    let (status, text) = run(user, &format!("{script} --json"));
    (status, serde_json::from_str(&text).unwrap())
}

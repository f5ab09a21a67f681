//! Takes the job's protection into a Charliecloud image.
//!
//! `ch-run` gets the preload itself. That sees it enter the image, and then uses the copy that we have bound
//! there, or says that it cannot.

use super::Installation;
use std::{env, ffi::OsString, path::Path, process::Command};
use ummunotify_launch::options::INSIDE;

/// The last of the mount points that Charliecloud gives every image.
const MOUNT_POINT: &str = "/mnt/9";

/// Returns the command with our bind, if it can have that.
pub fn prepare(ours: &Installation, theirs: &Command) -> Command {
    let options = || theirs.get_args().take_while(|word| *word != "--").map(Path::new);
    let is_in_the_way = |word: &Path| {
        let is_an_image = word.join("proc").is_dir();
        word.to_string_lossy().contains(MOUNT_POINT)
            || is_an_image && !word.join(&MOUNT_POINT[1..]).is_dir()
    };
    let (mut command, mut bind) = (Command::new(theirs.get_program()), OsString::from("--bind="));
    if !options().any(is_in_the_way) {
        bind.extend([
            ours.preload.parent().unwrap_or(&ours.preload).as_os_str(),
            ":".as_ref(),
            MOUNT_POINT.as_ref(),
        ]);
        command.arg(bind);
    }
    env::set_var(INSIDE, Path::new(MOUNT_POINT).join(ours.preload.file_name().unwrap_or_default()));
    command.args(theirs.get_args());
    command
}

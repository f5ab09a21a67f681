//! Where a job's counts travel.
//!
//! Each process that has a cache keeps its record in the node's *spool file* for that step, which is the
//! user's, in a folder of root's. When the step ends there, the sum goes into the node's *slip*, in a
//! folder that the nodes share. Whoever made that folder adds the slips up, removes them by name, and
//! then removes the folder if that has left it empty. Only the user's own processes ever touch it.

use crate::{settings::Site, spank::Call};
use nix::unistd::{getuid, User};
use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{fchown, DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::PathBuf,
};
use ummunotify_stacks::slurm::SLIP_SUFFIX;

const SPOOL: &str = "/var/spool/ummunotify";

pub fn spool_file(call: &Call) -> PathBuf {
    format!("{SPOOL}/{}.{}.{}", call.items.job, call.items.step, call.items.node).into()
}

/// As root.
pub fn create_spool_file(call: &Call) -> io::Result<()> {
    fs::create_dir_all(SPOOL)?;
    fs::set_permissions(SPOOL, fs::Permissions::from_mode(0o711))?;
    let path = spool_file(call);
    let _ = fs::remove_file(&path);
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    fchown(file, Some(call.items.user), Some(call.items.group))
}

/// The shared folders that a step's slips may go to.
pub struct Folders {
    /// A batch script makes this one.
    pub of_job: PathBuf,
    /// An `srun` makes this one, if it finds no other.
    pub of_step: PathBuf,
}

impl Folders {
    /// It touches no file of the user's.
    pub fn new(call: &Call) -> Option<Self> {
        let user = if call.items.is_remote { call.items.user.into() } else { getuid() };
        let user = User::from_uid(user).ok()??;
        let root = match Site::new(&call.arguments).folder {
            Some(folder) => folder.join(user.name),
            None => user.dir.join(".cache/ummunotify"),
        };
        let of_job = root.join("slurm").join(call.items.job.to_string());
        Some(Self { of_step: of_job.with_extension(call.items.step.to_string()), of_job })
    }

    pub fn slips(&self, call: &Call) -> [PathBuf; 2] {
        let name = format!("{}.{}{SLIP_SUFFIX}", call.items.step, call.items.node);
        [&self.of_job, &self.of_step].map(|it| it.join(&name))
    }
}

/// As the user. A job that was requeued may have left one, whose counts then add to the new ones.
pub fn create_folder(folder: &std::path::Path) -> io::Result<()> {
    // Under a site's folder, someone else may have taken the user's name first.
    let root = folder.ancestors().nth(2).unwrap_or(folder);
    let create = |path| DirBuilder::new().recursive(true).mode(0o700).create(path);
    create(root)?;
    if fs::symlink_metadata(root)?.uid() != getuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    create(folder)
}

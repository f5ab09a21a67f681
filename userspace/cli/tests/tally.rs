//! `ummunotify tally`, in folders that also hold what it did not make.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
    time::SystemTime,
};
use ummunotify_stacks::slurm::SLIP_SUFFIX;

const COUNTS: &str =
    r#"{"states":{"watched":3},"hosts":["n1"],"unfinished":0,"missed":0,"trouble":null}"#;

fn sum(folder: &Path) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ummunotify"));
    command.args(["tally", "job 7", "--sum"]).arg(folder).stdin(Stdio::null());
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
fn only_its_own_files_are_counted_and_removed() {
    let root = tempfile::tempdir().unwrap();
    let [job, old] = ["slurm/7", "slurm/results"].map(|name| root.path().join(name));
    let slip = job.join(format!("0.0{SLIP_SUFFIX}"));
    let users = [job.join("0.1"), job.join("data/file"), old.join("file")];
    for path in users.iter().chain([&slip]) {
        fs::create_dir_all(path.parent().unwrap()).and(fs::write(path, COUNTS)).unwrap();
    }
    let link = job.join(format!("0.2{SLIP_SUFFIX}"));
    symlink(&users[0], &link).unwrap();
    File::open(&old).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();

    assert!(sum(&job).contains("protected: 3 processes"));
    assert!(!slip.exists() && link.exists() && users.iter().all(|path| path.exists()));
}

#[test]
fn a_link_in_place_of_the_folder_is_not_followed() {
    let root = tempfile::tempdir().unwrap();
    let [job, target] = ["7", "target"].map(|name| root.path().join(name));
    let slip = target.join(format!("0.0{SLIP_SUFFIX}"));
    fs::create_dir(&target).and(fs::write(&slip, COUNTS)).and(symlink(&target, &job)).unwrap();
    assert_eq!(sum(&job), "");
    assert!(slip.exists() && job.exists());

    assert!(sum(&target).contains("3 processes"));
    assert!(!target.exists());
}

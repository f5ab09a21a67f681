//! The file's name, in which `%j` and its kin stand for parts of the job, as in Slurm's own names.

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};
use ummunotify_launch::{
    job::{self, Job},
    options::variable,
};

/// Puts what `value` gives for a letter in place of each `%` with that letter. Others stay.
fn substitute(pattern: &Path, value: impl Fn(u8) -> Option<String>) -> PathBuf {
    let (mut rest, mut path) = (pattern.as_os_str().as_bytes(), Vec::new());
    while let [first, more @ ..] = rest {
        let text = match more.first().filter(|_| *first == b'%') {
            Some(b'%') => Some("%".into()),
            letter => letter.and_then(|&letter| value(letter)),
        };
        rest = &more[usize::from(text.is_some())..];
        // A job's name is the user's text, and must not lead to another folder.
        path.extend(text.map_or(vec![*first], |text| text.replace('/', "_").into_bytes()));
    }
    OsString::from_vec(path).into()
}

/// The file that this process is to write.
pub fn expand(pattern: &Path, job: &Job) -> PathBuf {
    let or = |value: Option<String>, otherwise: &str| Some(value.unwrap_or(otherwise.into()));
    substitute(pattern, |letter| match letter {
        b'j' => or(job.id.clone(), "local"),
        b's' => or(job.step.clone(), "batch"),
        b'J' => {
            Some(format!("{}.{}", or(job.id.clone(), "local")?, or(job.step.clone(), "batch")?))
        }
        b'A' => or(variable("SLURM_ARRAY_JOB_ID").or(job.id.clone()), "local"),
        b'a' => or(variable("SLURM_ARRAY_TASK_ID"), "0"),
        b'x' => or(variable("SLURM_JOB_NAME"), "job"),
        b't' => Some(job.rank.unwrap_or(0).to_string()),
        b'N' => job::host().split('.').next().map(Into::into),
        b'u' => or(variable("USER"), &nix::unistd::getuid().to_string()),
        _ => None,
    })
}

/// The same pattern, from whatever folder a process is in.
pub fn absolute(pattern: &Path) -> std::io::Result<PathBuf> {
    if pattern.is_absolute() {
        return Ok(pattern.into());
    }
    let folder = std::env::current_dir()?.into_os_string().into_vec();
    let escaped = Vec::from_iter(folder.split(|&byte| byte == b'%')).join(&b"%%"[..]);
    Ok(Path::new(&OsString::from_vec(escaped)).join(pattern))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_letters_are_replaced_and_their_values_stay_in_the_folder() {
        let value = |letter| (letter == b'x').then(|| "../%x".into());
        assert_eq!(substitute("/a/%x-%%x-100%.%".as_ref(), value), Path::new("/a/.._%x-%x-100%.%"));
    }
}

//! One process's line, in a file that many share.
//!
//! It ends in spaces, so that it can be rewritten in place. When it outgrows those, a new one is added
//! first, and the old one becomes spaces in front of its successor. So there is always one whole line.

use nix::fcntl::{fcntl, FcntlArg, OFlag};
use std::{
    fs::File,
    io::{self, Seek, Write},
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
};

/// Where a line is, and how it starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    offset: u64,
    /// With its newline.
    len: usize,
    head: Vec<u8>,
}

impl Line {
    /// Puts `text` in place of `old`, or at the end if that has gone. Later, the line is known by
    /// its first `head` bytes.
    pub fn write(path: &Path, old: Option<&Self>, text: &str, head: usize) -> io::Result<Self> {
        let mut file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        // SAFETY: It takes only numbers. The lock is for network file systems, where an append is
        // not atomic, and some have none. We unlock by hand, since a child may have the file too.
        let lock = |file: &File, how| unsafe { libc::flock(file.as_raw_fd(), how) };
        lock(&file, libc::LOCK_EX);
        let placed = Self::place(&mut file, old, text);
        lock(&file, libc::LOCK_UN);
        placed.map(|(offset, len)| Self { offset, len, head: text[..head].into() })
    }

    fn place(file: &mut File, old: Option<&Self>, text: &str) -> io::Result<(u64, usize)> {
        let padded = |len: usize| [text, &" ".repeat(len - text.len() - 1), "\n"].concat();
        let old = old.filter(|old| old.is_in(file));
        if let Some(old) = old.filter(|old| text.len() < old.len) {
            file.write_all_at(padded(old.len).as_bytes(), old.offset)?;
            return Ok((old.offset, old.len));
        }
        let len = text.len() * 3 / 2 + 400;
        fcntl(&*file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        file.write_all(padded(len).as_bytes())?;
        let offset = file.stream_position()?.saturating_sub(len as u64);
        fcntl(&*file, FcntlArg::F_SETFL(OFlag::empty()))?;
        if let Some(old) = old {
            file.write_all_at(" ".repeat(old.len).as_bytes(), old.offset)?;
        }
        Ok((offset, len))
    }

    fn is_in(&self, file: &File) -> bool {
        let mut head = vec![0; self.head.len()];
        file.read_exact_at(&mut head, self.offset).is_ok() && head == self.head
    }

    /// Whether nobody has taken its place.
    pub fn is_at(&self, path: &Path) -> bool {
        File::open(path).is_ok_and(|file| self.is_in(&file))
    }

    /// As the value of a variable, which is safe in any shell.
    pub fn to_text(&self) -> String {
        format!("{}.{}.{}", self.offset, self.len, hex::encode(&self.head))
    }

    /// The reverse of [`Self::to_text`].
    pub fn from_text(text: &str) -> Option<Self> {
        let [offset, len, head] = Vec::from_iter(text.split('.')).try_into().ok()?;
        let head = hex::decode(head).ok().filter(|head| !head.is_empty())?;
        Some(Self { offset: offset.parse().ok()?, len: len.parse().ok()?, head })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_writer_keeps_one_line_however_it_grows() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report");
        let write = |old: Option<&Line>, text: &str| Line::write(&path, old, text, 1).unwrap();
        let lines = || {
            let text = std::fs::read_to_string(&path).unwrap();
            Vec::from_iter(text.lines().map(|line| line.trim().to_owned()))
        };
        let (a, b, long) = (write(None, "a1"), write(None, "b1"), "a".repeat(70_000));
        assert_eq!((write(Some(&a), "a2"), lines()), (a.clone(), vec!["a2".into(), "b1".into()]));
        write(Line::from_text(&a.to_text()).as_ref(), &long);
        assert_eq!(lines(), ["b1", &long]);

        // Someone has emptied the file, and another run is using it.
        std::fs::write(&path, "c".repeat(2000) + "\n").unwrap();
        write(Some(&b), "b2");
        assert_eq!(lines(), ["c".repeat(2000), "b2".into()]);
    }
}

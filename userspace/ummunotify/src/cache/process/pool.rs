//! The default budget, which a process's caches share, and which the processes of a job share.
//!
//! A launcher says how many of those there are. Without one, each that caches holds a lock on one byte
//! of the file that has the job's memory limit, and they count those locks. The kernel removes a lock
//! with its process, and nothing is ever written.

use crate::{cache::setup::limits, descriptor::Descriptor};
use nix::fcntl::{fcntl, FcntlArg};
use std::{
    fs::File,
    ops::Range,
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        OnceLock,
    },
};

pub(crate) struct Pool {
    /// What the caches with the default limit hold.
    bytes: AtomicUsize,
    /// This process's share of the job's budget.
    share: AtomicUsize,
    /// What `bytes` was about to be when that was last worked out.
    counted_at: AtomicUsize,
    /// The job's budget, and the file on which we have our lock.
    job: OnceLock<Option<(usize, Descriptor)>>,
}

fn lock_of(kind: libc::c_int, bytes: &Range<i64>) -> libc::flock {
    let (l_start, l_len) = (bytes.start, bytes.end - bytes.start);
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

/// How many other processes have a lock within `bytes`.
fn others(file: &Descriptor, bytes: Range<i64>) -> usize {
    let (mut count, mut rest) = (0, vec![bytes]);
    while let Some(bytes) = rest.pop() {
        let mut found = lock_of(libc::F_WRLCK, &bytes);
        let is_asked = !bytes.is_empty() && fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).is_ok();
        if is_asked && found.l_type != libc::F_UNLCK as _ && found.l_len == 1 {
            count += 1;
            rest.extend([bytes.start..found.l_start, found.l_start + 1..bytes.end]);
        }
    }
    count
}

impl Pool {
    pub(super) fn new() -> Self {
        let (bytes, job) = Default::default();
        Self { bytes, share: usize::MAX.into(), counted_at: usize::MAX.into(), job }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    #[inline]
    pub(crate) fn change(&self, by: isize) {
        self.bytes.fetch_add(by as usize, Relaxed);
    }

    #[inline]
    pub(crate) fn share(&self) -> usize {
        self.share.load(Relaxed)
    }

    /// Counts the job's processes again, if `len` more bytes would be much more than at the last count.
    #[inline]
    pub(crate) fn recount_if_due(&self, len: usize) {
        let total = self.bytes() + len;
        if total.abs_diff(self.counted_at.load(Relaxed)) > self.share() / 8 {
            self.counted_at.store(total, Relaxed);
            self.job.get_or_init(Self::join_the_job);
            self.recount();
        }
    }

    #[cold]
    fn join_the_job() -> Option<(usize, Descriptor)> {
        let (budget, path) = limits::unshared_job_budget()?;
        let (file, me) =
            (Descriptor::new(File::open(path).ok()?.into()).ok()?, std::process::id().into());
        fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_of(libc::F_RDLCK, &(me..me + 1)))).ok()?;
        Some((budget, file))
    }

    #[cold]
    pub(super) fn recount(&self) {
        let job = self.job.get().and_then(Option::as_ref);
        if let Some((budget, file)) = job.filter(|(_, file)| file.has_its_inode()) {
            self.share.store(budget / (1 + others(file, 0..i32::MAX.into())), Relaxed);
        }
    }
}

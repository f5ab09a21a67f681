//! How much a cache may keep pinned, given what its job, its user and its neighbours need.

use crate::{cache::process::Pool, memory};
use nix::{
    sys::resource::{getrlimit, Resource, RLIM_INFINITY},
    unistd::{sysconf, SysconfVar},
};
use procfs_core::{process::Status, FromRead, ProcessCGroup, ProcessCGroups};
use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub(super) const DEFAULT_ENTRIES: usize = 65_536;

/// A job's caches keep at most this part of its memory.
const PARTS: usize = 4;

/// And this part of that, where freed memory stays pinned until the next call.
pub(crate) const WITHOUT_A_REAPER: usize = 4;

/// What a cache may hold, pending entries included.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) entries: usize,
    pub(crate) most_bytes: usize,
    /// It is there if caches share the limit on bytes.
    pub(crate) pool: Option<&'static Pool>,
    /// Whether a handle may keep more pages pinned than its get asked for.
    pub(crate) allows_partial_hits: bool,
}

impl Limits {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.pool.map_or(self.most_bytes, |pool| self.most_bytes.min(pool.share()))
    }
}

/// Who else may need the memlock allowance, besides the process's queues and rings.
#[derive(Clone, Copy)]
pub(super) struct Rivals {
    /// Caches on other threads, which cannot take it back. Neither can a reaper.
    pub(super) threads: bool,
    /// All of the user's processes, as with io_uring.
    pub(super) processes: bool,
}

fn machine_memory() -> usize {
    let pages = sysconf(SysconfVar::_PHYS_PAGES).ok().flatten();
    pages.map_or(4 << 30, |pages| pages as usize * memory::page_size())
}

pub(super) fn default_bytes(rivals: Rivals) -> usize {
    let job = cgroup_limit(Path::new("/")).map_or(usize::MAX, |(limit, _)| limit);
    share(job.min(machine_memory()), memlock(), ranks(), rivals)
}

/// The budget of a job whose processes no launcher has counted, and the file that has its limit.
pub(crate) fn unshared_job_budget() -> Option<(usize, PathBuf)> {
    let (limit, file) = cgroup_limit(Path::new("/")).filter(|_| ranks() == 1)?;
    (limit < machine_memory()).then_some((limit / PARTS, file))
}

fn share(memory: usize, memlock: usize, ranks: usize, rivals: Rivals) -> usize {
    let of_memlock = if rivals.processes { memlock / 2 / ranks.max(2) } else { memlock / 4 * 3 };
    let of_memory = memory / PARTS / ranks;
    if rivals.threads {
        return of_memlock.min(memlock / 4).min(of_memory / WITHOUT_A_REAPER);
    }
    of_memlock.min(of_memory)
}

fn memlock() -> usize {
    getrlimit(Resource::RLIMIT_MEMLOCK).map_or(RLIM_INFINITY, |(soft, _)| soft) as usize
}

/// How many processes of this job are on the node, as its launcher says.
fn ranks() -> usize {
    const NAMES: [&str; 6] = [
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
        "PMI_LOCAL_SIZE",
        "PALS_LOCAL_SIZE",
        "LOCAL_WORLD_SIZE",
        "SLURM_STEP_TASKS_PER_NODE",
    ];
    NAMES.iter().find_map(|name| most_tasks(&env::var(name).ok()?)).unwrap_or(1)
}

/// Reads a number, or Slurm's list for all nodes, such as `4(x2),3`.
fn most_tasks(text: &str) -> Option<usize> {
    let counts = text.split(',').filter_map(|node| node.split('(').next()?.trim().parse().ok());
    counts.max().filter(|&count| count > 0)
}

/// The least memory limit of this process's cgroup and its ancestors, in either version, and its file.
fn cgroup_limit(root: &Path) -> Option<(usize, PathBuf)> {
    let groups: ProcessCGroups = read_proc(root.join("proc/self/cgroup"))?;
    let limit_of = |group: ProcessCGroup| {
        let (mount, file) = match &*group.controllers.concat() {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let group = group.pathname.strip_prefix('/')?;
        let files =
            Path::new(group).ancestors().map(|group| root.join(mount).join(group).join(file));
        files
            .filter_map(|file| Some((fs::read_to_string(&file).ok()?.trim().parse().ok()?, file)))
            .min()
    };
    groups.into_iter().filter_map(limit_of).min()
}

/// Reads a file of `/proc`, whose names and paths need not be UTF-8.
#[doc(hidden)]
pub fn read_proc<T: FromRead>(path: impl AsRef<Path>) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path).ok()?).as_bytes()).ok()
}

pub(crate) fn status() -> Option<Status> {
    read_proc("/proc/self/status")
}

/// Whether a pin can fail for the memlock limit.
pub(super) fn memlock_binds() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let is_exempt = || {
        // A capability in a user namespace does not count.
        let is_outermost =
            fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"));
        Some(status()?.capeff & CAP_IPC_LOCK != 0 && is_outermost)
    };
    memlock() < machine_memory() && is_exempt() != Some(true)
}

/// Whether the memlock limit would refuse `len` bytes even with nothing else pinned. `pinned` is
/// what the backend has registered: if the kernel has not counted that, the limit is not the cause.
pub(crate) fn exceeds_memlock(len: usize, pinned: usize) -> bool {
    let counted = || Some((status()?.vmpin? as usize) << 10);
    len > memlock() && memlock_binds() && counted().is_some_and(|it| it > 0 && it >= pinned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_the_memory_and_a_users_memlock() {
        const MIB: usize = 1 << 20;
        let [queues, threads, processes] = [(false, false), (true, false), (false, true)]
            .map(|(threads, processes)| Rivals { threads, processes });
        let of_160_mib = |ranks, rivals| share(160 * MIB, usize::MAX, ranks, rivals) / MIB;
        assert_eq!(
            [of_160_mib(1, queues), of_160_mib(8, queues), of_160_mib(1, threads)],
            [40, 5, 10]
        );
        let of_8_mib = |ranks, rivals| share(usize::MAX, 8 * MIB, ranks, rivals) / MIB;
        assert_eq!([of_8_mib(4, queues), of_8_mib(4, threads)], [6, 2]);
        assert_eq!([of_8_mib(1, processes), of_8_mib(4, processes)], [2, 1]);
        let read = ["8", " 8 ", "4(x2),12", "0", "many"].map(most_tasks);
        assert_eq!(read, [Some(8), Some(8), Some(12), None, None]);
    }

    #[test]
    fn the_tightest_cgroup_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and(fs::write(path, text)).unwrap();
        };
        write("proc/self/cgroup", "0::/job/step\n");
        write("sys/fs/cgroup/job/step/memory.max", "max\n");
        assert_eq!(cgroup_limit(root.path()).map(|it| it.0), None);
        write("sys/fs/cgroup/job/memory.max", "5000\n");
        assert_eq!(cgroup_limit(root.path()).map(|it| it.0), Some(5000));
        write("proc/self/cgroup", "3:cpu:/job\n2:memory:/job\n");
        write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
        assert_eq!(cgroup_limit(root.path()).map(|it| it.0), Some(7000));
    }
}

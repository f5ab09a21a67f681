//! How much a cache may keep pinned, given what its job, its user and its neighbours need.

use crate::memory;
use nix::{
    sys::resource::{getrlimit, Resource, RLIM_INFINITY},
    unistd::{sysconf, SysconfVar},
};
use std::{env, fs, path::Path, sync::atomic::AtomicUsize};

pub(super) const DEFAULT_ENTRIES: usize = 65_536;

/// What a cache may hold, pending entries included.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) entries: usize,
    pub(crate) bytes: usize,
    /// If caches share `bytes`, this counts what they all hold.
    pub(crate) pool: Option<&'static AtomicUsize>,
}

/// Who else may need the memlock allowance, and cannot take it back from this cache.
#[derive(Clone, Copy)]
pub(super) enum Rivals {
    /// Only the process's queues and rings.
    Queues,
    /// Caches on other threads too.
    Threads,
    /// All of the user's processes, as with io_uring.
    Processes,
}

pub(super) fn default_bytes(rivals: Rivals) -> usize {
    let pages = sysconf(SysconfVar::_PHYS_PAGES).ok().flatten();
    let machine = pages.map_or(4 << 30, |pages| pages as usize * memory::page_size());
    let memory = cgroup_limit(Path::new("/")).map_or(machine, |job| job.min(machine));
    share(memory, memlock(), ranks(), rivals)
}

fn share(memory: usize, memlock: usize, ranks: usize, rivals: Rivals) -> usize {
    let of_memlock = match rivals {
        Rivals::Queues => memlock / 4 * 3,
        Rivals::Threads => memlock / 2,
        Rivals::Processes => memlock / 2 / ranks.max(2),
    };
    // Freed memory stays pinned until the next call, on top of all that the job allocates.
    of_memlock.min(memory / 4 / ranks)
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

/// The least memory limit of this process's cgroup and its ancestors, in either version.
fn cgroup_limit(root: &Path) -> Option<usize> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(root.join(mount).join(group).join(file)).ok();
        Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit_of).min()
}

/// Whether the memlock limit would refuse `len` bytes even with nothing else pinned. `pinned` is
/// what the backend has registered: if the kernel has not counted that, the limit is not the cause.
pub(super) fn exceeds_memlock(len: usize, pinned: usize) -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let is_bound = || {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let field =
            |key| status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        let is_exempt = u64::from_str_radix(field("CapEff:")?, 16).ok()? & CAP_IPC_LOCK != 0;
        let counted = field("VmPin:")?.parse::<usize>().ok()? << 10;
        Some(!is_exempt && counted > 0 && counted >= pinned)
    };
    len > memlock() && is_bound() == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_the_memory_and_a_users_memlock() {
        const MIB: usize = 1 << 20;
        assert_eq!(share(160 * MIB, usize::MAX, 1, Rivals::Queues), 40 * MIB);
        assert_eq!(share(160 * MIB, usize::MAX, 8, Rivals::Queues), 5 * MIB);
        let of_8_mib = |ranks, rivals| share(usize::MAX, 8 * MIB, ranks, rivals) / MIB;
        assert_eq!([of_8_mib(4, Rivals::Queues), of_8_mib(4, Rivals::Threads)], [6, 4]);
        assert_eq!([of_8_mib(1, Rivals::Processes), of_8_mib(4, Rivals::Processes)], [2, 1]);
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
        assert_eq!(cgroup_limit(root.path()), None);
        write("sys/fs/cgroup/job/memory.max", "5000\n");
        assert_eq!(cgroup_limit(root.path()), Some(5000));
        write("proc/self/cgroup", "3:cpu:/job\n2:memory:/job\n");
        write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
        assert_eq!(cgroup_limit(root.path()), Some(7000));
    }
}

//! Whether this process can use io_uring, and if not, why.

use super::{ok, warn, Finding};
use crate::kernel;
use std::fs;

/// RDMA does without it, so its absence is no failure.
pub(super) fn check(release: &str) -> Finding {
    let Err(error) = io_uring::IoUring::new(1) else { return ok("a ring can be made") };
    let switch = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
    let facts = Facts {
        is_built_in: kernel::has_option(release, "CONFIG_IO_URING", "io_uring_release"),
        is_switched_off: matches!(switch.trim(), "1" | "2"),
        // SAFETY: It takes no pointer.
        is_filtered: unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0,
    };
    let (cause, cure) = facts.explain(error.raw_os_error().unwrap_or(0));
    warn(
        format!("the io_uring backend cannot work, since {cause}: {error}"),
        format!("RDMA does not need it; if a job does, {cure}"),
    )
}

struct Facts {
    is_built_in: Option<bool>,
    is_switched_off: bool,
    is_filtered: bool,
}

impl Facts {
    /// The cause and the cure. A seccomp filter can give either of the kernel's own errors.
    fn explain(&self, errno: i32) -> (&'static str, &'static str) {
        match errno {
            libc::ENOSYS if !self.is_filtered || self.is_built_in == Some(false) => {
                ("this kernel has no io_uring", "boot a kernel with CONFIG_IO_URING")
            }
            libc::EPERM if self.is_switched_off => {
                ("the sysctl kernel.io_uring_disabled forbids it", "set that sysctl to 0")
            }
            libc::ENOSYS | libc::EPERM if self.is_filtered => (
                "a seccomp filter blocks it",
                "allow it in the container's profile (Docker's blocks it by default)",
            ),
            libc::ENOMEM => ("there is no memory for a ring", "raise the memlock limit"),
            _ => (
                "no ring can be made",
                "check the policy of SELinux or AppArmor, and this job's limits",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_obstacle_is_named() {
        for (errno, is_built_in, is_switched_off, is_filtered, wanted) in [
            (libc::ENOSYS, None, false, false, "has no io_uring"),
            (libc::ENOSYS, Some(false), false, true, "has no io_uring"),
            (libc::ENOSYS, Some(true), true, true, "seccomp"),
            (libc::EPERM, Some(true), true, false, "sysctl"),
            (libc::EPERM, Some(true), false, true, "seccomp"),
            (libc::EPERM, Some(true), false, false, "no ring"),
        ] {
            let (cause, _) = Facts { is_built_in, is_switched_off, is_filtered }.explain(errno);
            assert!(cause.contains(wanted), "{cause}");
        }
    }
}

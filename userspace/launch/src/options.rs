//! The variables that make a process part of a launched job. Each of the launcher's options is one.

use ummunotify::Policy;

/// Names the process that the launcher became.
pub const LAUNCH: &str = "UMMUNOTIFY_LAUNCH";
/// The path of the launcher.
pub const LAUNCHER: &str = "UMMUNOTIFY_LAUNCHER";
/// Holds the [`Policy`], which `--require` sets.
pub const POLICY: &str = "UMMUNOTIFY_CACHE";
/// `--keep-caches`
pub const KEEP: &str = "UMMUNOTIFY_KEEP_CACHES";
/// `--quiet`
pub const QUIET: &str = "UMMUNOTIFY_QUIET";
/// `--report`
pub const REPORT: &str = "UMMUNOTIFY_REPORT";
/// `--trace`
pub const TRACE: &str = "UMMUNOTIFY_TRACE";
/// The path of the preload in the container that the job is about to enter.
pub const INSIDE: &str = "UMMUNOTIFY_INSIDE";
/// All of them.
pub const ALL: [&str; 8] = [LAUNCH, LAUNCHER, POLICY, KEEP, QUIET, REPORT, TRACE, INSIDE];

/// The folder that has the command and the preload in a container.
pub const IN_A_CONTAINER: &str = "/.ummunotify";

/// The value of [`LAUNCH`] where the site has protected a task, and its user has not asked for that.
pub const BY_THE_SITE: &str = "site";

/// The value of [`POLICY`] where the site requires us. Its spelling tells it from a user's choice.
pub const REQUIRED_BY_THE_SITE: &str = "requireD";

/// The value of a variable, unless that is empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether this process has the switch `name` on.
pub fn is_on(name: &'static str) -> bool {
    ummunotify::switch_from_environment(name).unwrap_or(false)
}

/// Whether this process must stop rather than run without a fresh cache.
pub fn is_required() -> bool {
    matches!(Policy::from_environment(), Ok(Policy::Required))
}

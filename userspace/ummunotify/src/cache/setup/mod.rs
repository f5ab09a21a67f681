//! From the builder's options and the environment to a cache.

pub(super) mod builder;
pub(super) mod limits;
pub(super) mod settings;

use super::{miss::huge_pages::HugePages, state::frames::Frames};
use limits::Limits;

/// What the builder has decided.
pub(super) struct Config {
    pub(super) limits: Limits,
    pub(super) alignment: usize,
    /// No registration may be longer, or end higher.
    pub(super) max_len: usize,
    pub(super) max_end: usize,
    /// Whether the addresses are this process's own.
    pub(super) is_own_memory: bool,
    pub(super) may_merge: bool,
    pub(super) caches_remote_keys: bool,
    pub(super) caches_gpu_memory: bool,
    /// It is there if the node has a pool of them, and the cache has the default budget.
    pub(super) huge_pages: Option<HugePages>,
    /// Whether one thread has it, and counts its handles with no atomic update.
    pub(super) is_local: bool,
    /// Whether a thread that does not use this cache may release its registrations.
    pub(super) releases_anywhere: bool,
    pub(super) has_a_reaper: bool,
    pub(super) print_stats: bool,
    /// It is there in checking mode.
    pub(super) frames: Option<Frames>,
}

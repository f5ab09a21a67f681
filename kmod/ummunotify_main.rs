// SPDX-License-Identifier: GPL-2.0

//! `/dev/ummunotify`: tells a process when the pages behind its registered ranges change.
//!
//! `docs/abi.md` is the contract, and `docs/architecture.md` says why the guarantee holds. The
//! files beside this one are the logic. They reach the kernel only through [`sys`], and have unsafe
//! code only in the [`forest`].
//!
//! Lock order, outermost first:
//!
//! 1. [`file::OpenFile`]'s mutex, which orders the calls that may sleep, and then the mutex under
//!    which a [`watcher::Watcher`] subscribes.
//! 2. The kernel's `mmap_lock`, VMA and reverse-map locks.
//! 3. [`watcher::Watcher`]'s spinlock, over everything that the notifier touches, or else
//!    that of [`quota::Quotas`].

#![deny(unsafe_code)]
#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]

pub(crate) mod budget;
pub(crate) mod cause;
pub(crate) mod counts;
pub(crate) mod cpus;
pub(crate) mod deferred;
pub(crate) mod file;
pub(crate) mod file_state;
pub(crate) mod filter;
#[allow(unsafe_code)]
pub(crate) mod forest;
pub(crate) mod frames;
pub(crate) mod in_flight;
pub(crate) mod notifier;
pub(crate) mod owner;
pub(crate) mod page_ids;
pub(crate) mod quota;
pub(crate) mod region;
pub(crate) mod regions;
pub(crate) mod request;
pub(crate) mod settings;
pub(crate) mod span;
#[allow(unsafe_code)]
pub(crate) mod sys;
#[allow(dead_code, unreachable_pub)] // Some of its values are for C alone.
#[path = "../uapi/src/abi.rs"]
pub(crate) mod uapi;
pub(crate) mod watcher;

// The `kernel` crate's printing macros look for this here.
#[cfg(CONFIG_RUST)]
const __LOG_PREFIX: &[u8] = b"ummunotify\0";

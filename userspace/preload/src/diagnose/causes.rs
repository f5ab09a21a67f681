//! Describes a change to a registration for the report.

use super::trace::{self, Origin, Trace};
use crate::{host, pins::queue};
use procfs_core::process::{MMapPath, MemoryMap};
use std::ops::Range;
use ummunotify::{Cause, Event};
use ummunotify_report::{
    verdict::{self, misses},
    Change, Holder, Miss,
};

pub(super) fn name_of(mapping: MemoryMap) -> String {
    match mapping.pathname {
        MMapPath::Path(path) => path.to_string_lossy().into(),
        MMapPath::Heap => "[heap]".into(),
        MMapPath::Stack | MMapPath::TStack(_) => "[stack]".into(),
        MMapPath::Vsys(key) => format!("/SYSV{key:08x}"),
        MMapPath::Other(name) => format!("[{name}]"),
        _ => "anonymous memory".into(),
    }
}

/// What is quick to say of a change to the registration of `range`.
pub(super) fn miss(holder: Holder, name: &str, range: &Range<usize>, event: &Event) -> Miss {
    let change = match event.cause() {
        Cause::Kernel => Change::Kernel,
        Cause::OtherProcess => Change::AnotherProcess,
        Cause::Fault => Change::Copied,
        Cause::Discard => Change::Discarded,
        Cause::MappedOver => Change::MappedOver,
        Cause::MovedOver => Change::MovedOver,
        Cause::File => Change::Truncated,
        _ if event.unmapped => Change::Unmapped,
        _ => Change::Replaced,
    };
    Miss {
        number: None,
        holder,
        name: name.into(),
        start: range.start as u64,
        end: range.end as u64,
        mapping: None,
        change,
        used_again: (holder == Holder::Cache).then_some(false),
        times: 1,
        time: verdict::now(),
        registered_at: Vec::new(),
        changed_at: Vec::new(),
        registered_in_python: None,
        changed_in_python: None,
        thread: event.thread(),
    }
}

/// Adds the rest.
pub(super) fn complete(
    miss: &mut Miss,
    origin: Option<&Origin>,
    changed_at: &Trace,
) -> misses::BuildIds {
    let mut build_ids = Vec::new();
    miss.mapping = match origin {
        Some(Origin { trace, mapping }) => {
            miss.registered_at = trace::locate(&trace.callers, &mut build_ids);
            miss.registered_in_python = trace.python.clone();
            mapping.clone()
        }
        None => host::mapping_at(miss.start as usize).map(name_of),
    };
    miss.changed_at = trace::locate(&changed_at.callers, &mut build_ids);
    miss.changed_in_python = changed_at.python.clone();
    build_ids
}

pub(super) fn report(
    holder: Holder,
    queue::Change { tracker, range, event, origin }: &queue::Change,
) {
    // A program can map the same pages of a file over themselves, and here we have no ids to tell by.
    let may_be_the_same = || host::mapping_at(event.range.start).is_none_or(|it| it.inode != 0);
    if holder == Holder::Transport && event.cause() == Cause::MappedOver && may_be_the_same() {
        return;
    }
    let add_the_rest = |miss: &mut Miss| complete(miss, origin.as_deref(), &Trace::default());
    misses::add(miss(holder, &tracker.name, range, event), add_the_rest);
}

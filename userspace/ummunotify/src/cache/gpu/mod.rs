//! The entries for GPU memory.
//!
//! That memory is not in the CPU's page tables, so the module cannot watch it. Each hit compares the driver's
//! buffer id instead. To the rest of the cache, these are uncached registrations with one more reference.

mod driver;

use super::{
    core::{Core, Pinned},
    lookup::entry::Reference,
    miss::{miss, Got},
};
use crate::{
    memory::{self, contains, overlaps},
    Access, Backend, Result,
};
use driver::Driver;
use std::{
    ops::Range,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        Arc, Mutex, MutexGuard, PoisonError,
    },
};

/// The reaper asks the driver about each idle entry ten times a second.
const MOST_ENTRIES: usize = 4096;

/// How many entries that start at or before a request are tried.
const MOST_TRIED: usize = 8;

type Hit<B> = std::result::Result<Reference<Pinned<B>>, u64>;

struct GpuEntry<B: Backend> {
    /// The registered bytes that are within the allocation.
    range: Range<usize>,
    buffer_id: u64,
    driver: &'static Driver,
    /// The table's clock at its last use.
    used_at: u64,
    registration: Reference<Pinned<B>>,
}

struct Table<B: Backend> {
    /// By their starts.
    entries: Vec<GpuEntry<B>>,
    clock: u64,
    /// How many of the clock's steps were not for hits.
    other_uses: u64,
}

pub(super) struct GpuEntries<B: Backend> {
    table: Mutex<Table<B>>,
    is_empty: AtomicBool,
}

impl<B: Backend> GpuEntries<B> {
    pub(super) fn new() -> Self {
        Self {
            table: Mutex::new(Table { entries: Vec::new(), clock: 0, other_uses: 0 }),
            is_empty: true.into(),
        }
    }

    fn table(&self) -> MutexGuard<'_, Table<B>> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.is_empty.load(Relaxed)
    }

    /// How many hits and entries it has.
    pub(super) fn counts(&self) -> (u64, usize) {
        let table = self.table();
        (table.clock - table.other_uses, table.entries.len())
    }

    /// Returns the entry that serves the request, or else the buffer id of one that has been freed.
    #[inline]
    pub(super) fn find(&self, range: &Range<usize>, access: u32) -> Option<Hit<B>> {
        let mut guard = self.table();
        let table = &mut *guard;
        let end = table.entries.partition_point(|it| it.range.start <= range.start);
        let serves = |it: &&mut GpuEntry<B>| {
            range.end <= it.range.end && it.registration.serves(range, access)
        };
        let entry = table.entries[..end].iter_mut().rev().take(MOST_TRIED).find(serves)?;
        table.clock += 1;
        entry.used_at = table.clock;
        let (driver, id, registration) =
            (entry.driver, entry.buffer_id, entry.registration.clone());
        drop(guard);
        if driver.buffer_id(range.start) == Some(id) {
            return Some(Ok(registration));
        }
        self.table().other_uses += 1;
        Some(Err(id))
    }

    /// The same, and it drops the entries of a freed allocation.
    #[inline]
    pub(super) fn hit(&self, range: &Range<usize>, access: Access) -> Option<Reference<Pinned<B>>> {
        let found = (!self.is_empty()).then(|| self.find(range, access.bits().into()))??;
        found.inspect_err(|&id| _ = self.remove(|it| it.buffer_id == id)).ok()
    }

    /// Returns whether there was any. They are released without the lock.
    #[cold]
    fn remove(&self, is_unwanted: impl FnMut(&GpuEntry<B>) -> bool) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut table = self.table();
        let (gone, kept): (Vec<_>, _) =
            std::mem::take(&mut table.entries).into_iter().partition(is_unwanted);
        table.entries = kept;
        self.is_empty.store(table.entries.is_empty(), Relaxed);
        drop(table);
        !gone.is_empty()
    }

    pub(super) fn invalidate(&self, range: &Range<usize>) {
        self.remove(|it| overlaps(&it.range, range));
    }

    /// Any thread may call this and the next, since no handle can be counting an idle entry's references.
    pub(super) fn release_idle(&self) -> bool {
        self.remove(|it| it.registration.is_the_last())
    }

    /// Releases the idle entries whose allocations have been freed.
    pub(super) fn release_freed(&self) {
        let all = Vec::from_iter(
            self.table().entries.iter().map(|it| (it.driver, it.range.start, it.buffer_id)),
        );
        let freed =
            all.into_iter().filter(|(driver, start, id)| driver.buffer_id(*start) != Some(*id));
        let freed = std::collections::BTreeSet::from_iter(freed.map(|(.., id)| id));
        if !freed.is_empty() {
            self.remove(|it| freed.contains(&it.buffer_id) && it.registration.is_the_last());
        }
    }

    /// Adds it, unless entries in use fill the limits.
    fn add(&self, mut new: GpuEntry<B>, most_entries: usize, most_bytes: usize) {
        let is_redundant = |old: &GpuEntry<B>| {
            contains(&new.range, &old.range)
                && new.registration.access().contains(old.registration.access())
        };
        self.remove(|old| {
            overlaps(&old.range, &new.range)
                && (old.buffer_id != new.buffer_id || is_redundant(old))
        });
        let (mut evicted, mut table) = (Vec::new(), self.table());
        let Some(room) = most_bytes.checked_sub(new.range.len()) else { return };
        while table.entries.len() >= most_entries
            || table.entries.iter().map(|it| it.range.len()).sum::<usize>() > room
        {
            let idle =
                table.entries.iter().enumerate().filter(|(_, it)| it.registration.is_the_last());
            let Some((oldest, _)) = idle.min_by_key(|(_, it)| it.used_at) else { return };
            evicted.push(table.entries.remove(oldest));
        }
        (table.clock, table.other_uses) = (table.clock + 1, table.other_uses + 1);
        new.used_at = table.clock;
        let at = table.entries.partition_point(|it| it.range.start <= new.range.start);
        table.entries.insert(at, new);
        self.is_empty.store(false, Relaxed);
    }
}

/// Registers `range` and keeps that, if it is in one plain allocation of a GPU's. Otherwise returns `None`.
///
/// # Safety
///
/// As for [`Backend::register`].
#[cold]
pub(super) unsafe fn register<B: Backend>(
    core: &Arc<Core<B>>,
    range: &Range<usize>,
    access: Access,
) -> Option<Result<Reference<Pinned<B>>>> {
    let may_cache =
        core.monitor().is_some() && (access.remote().is_empty() || core.config.caches_remote_keys);
    let driver = (may_cache && memory::is_device_memory(range.start)).then(Driver::find)??;
    let buffer_id =
        driver.buffer_id(range.start).filter(|_| driver.is_a_plain_allocation(range.start))?;
    // Small allocations share pages.
    let is_within = |it: &Range<usize>| {
        [it.start, it.end - 1].iter().all(|&at| driver.buffer_id(at) == Some(buffer_id))
    };
    let covered =
        [memory::align_out(range, core.page_size)?, range.clone()].into_iter().find(is_within)?;

    if !core.config.has_a_reaper {
        core.gpu.release_freed();
    }
    // SAFETY: Our caller makes the same promise.
    let register = || unsafe { miss(core, range.clone(), access, false) };
    // An adapter can reach only so much of a GPU's memory, and its driver has no one error for that.
    let got =
        register().or_else(|error| if core.gpu.release_idle() { register() } else { Err(error) });
    Some(got.map(|(Got::Made(made) | Got::Found(made))| {
        let (limits, registered) = (&core.config.limits, made.range());
        let range = covered.start.max(registered.start)..covered.end.min(registered.end);
        let entry = GpuEntry { range, buffer_id, driver, used_at: 0, registration: made.clone() };
        // The default budget is for the host's memory.
        let most_bytes = if limits.pool.is_some() { usize::MAX } else { limits.most_bytes };
        core.gpu.add(entry, limits.entries.min(MOST_ENTRIES), most_bytes);
        super::process::expect_evictors(core);
        made
    }))
}

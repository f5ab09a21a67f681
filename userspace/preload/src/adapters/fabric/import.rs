//! The monitor that libfabric sees.

use super::ffi::{self, Fid, MemMonitor, MonitorOps, OpenFn};
use crate::{
    host::{lock, preserving_thread_state},
    pins::{Kind, Subscriptions, Tracker},
};
use std::{
    cell::{Cell, UnsafeCell},
    ffi::{c_int, c_void},
    ops::Range,
    ptr,
    sync::{
        atomic::{AtomicBool, Ordering},
        Mutex, MutexGuard, Once, OnceLock,
    },
};
use ummunotify_report::verdict;

/// A monitor that one copy of libfabric has accepted. It is never freed.
#[repr(C)]
pub(super) struct Import {
    /// It comes first, so that the callbacks can find the rest.
    monitor: UnsafeCell<MemMonitor>,
    /// It is there once a domain has a cache. Without it, every subscription is refused.
    subscriptions: OnceLock<Subscriptions>,
    /// What the verdict calls it, if it may cache at all.
    name: Option<&'static str>,
    is_told_of_evictions: bool,
    /// Whether any domain has a cache now.
    is_started: AtomicBool,
}

// SAFETY: libfabric writes the monitor only while importing it, and `notify` takes its locks.
unsafe impl Sync for Import {}

static IMPORTS: boxcar::Vec<&'static Import> = boxcar::Vec::new();

/// Held while our own thread is inside libfabric, and across `fork`, so that no child starts with
/// libfabric's lock held by that thread. It is true once the process is exiting.
static PURGING: Mutex<bool> = Mutex::new(false);

thread_local! {
    static FORKING: Cell<Option<MutexGuard<'static, bool>>> = const { Cell::new(None) };
}

impl Import {
    /// A failure has an errno value, and the reason.
    pub(super) fn new(
        open: OpenFn,
        name: Option<&'static str>,
        is_told_of_evictions: bool,
    ) -> Result<&'static Self, (c_int, &'static str)> {
        let (null, mut cache) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: "mr_cache" takes no attributes.
        let status =
            unsafe { open(ffi::VERSION, ffi::MR_CACHE.as_ptr(), null, 0, 0, &mut cache, null) };
        if status != 0 {
            return Err((-status, "fi_open(\"mr_cache\") failed"));
        }
        let fid = Fid { class: ffi::CLASS_MEM_MONITOR, context: null, ops: ptr::null() };
        let import = Box::into_raw(Box::new(Self {
            monitor: MemMonitor { fid, export_ops: &OPS, import_ops: ptr::null() }.into(),
            subscriptions: OnceLock::new(),
            name,
            is_told_of_evictions,
            is_started: false.into(),
        }));
        // SAFETY: `fi_open` succeeded, so this is a fid, whose operations are static.
        let ops = unsafe { &*(*cache).ops };
        // SAFETY: This is `fi_import_fid`. The import starts with its fid, and stays if accepted.
        let status = unsafe { (ops.bind)(cache, import.cast(), 0) };
        // SAFETY: We are done with the fid, and closing it leaves the import in place.
        unsafe { (ops.close)(cache) };
        if status != 0 {
            // SAFETY: libfabric has not kept it.
            drop(unsafe { Box::from_raw(import) });
            return Err(match -status {
                libc::EBUSY => {
                    (-status, "a domain is already open, or another monitor was imported first")
                }
                _ => (-status, "fi_import_fid failed"),
            });
        }
        // SAFETY: It is never freed now.
        let import = unsafe { &*import };
        IMPORTS.push(import);
        install_process_handlers();
        Ok(import)
    }

    /// Makes every domain drop the stale ranges. The caller must not hold libfabric's lock.
    fn purge(&self, all: Subscriptions) {
        let monitor = self.monitor.get();
        // SAFETY: The import set `import_ops`, and libfabric only compares the address.
        all.purge(|(start, len)| unsafe {
            ((*(*monitor).import_ops).notify)(monitor, start as *const c_void, len)
        });
    }

    /// The purge lets a range that has just changed be cached again at once.
    pub(super) fn before_pin(
        &self,
        range: Range<usize>,
        is_on_demand: bool,
    ) -> Option<Subscriptions> {
        let all = *self.subscriptions.get()?;
        self.purge(all);
        all.before_pin((range.start, range.len()), is_on_demand);
        Some(all)
    }

    /// # Safety
    ///
    /// `monitor` must be one that we have imported.
    #[inline(always)]
    unsafe fn of(monitor: *mut MemMonitor) -> &'static Self {
        // SAFETY: It is the first field of an import, which is never freed.
        unsafe { &*monitor.cast() }
    }
}

/// The work of our own thread. What it leaves undone at exit stays marked as stale.
fn purge_all() {
    let is_exiting = lock(&PURGING);
    for (_, import) in IMPORTS.iter().filter(|_| !*is_exiting) {
        import.subscriptions.get().inspect(|&&all| import.purge(all));
    }
}

fn install_process_handlers() {
    extern "C" fn before_fork() {
        let _ = FORKING.try_with(|held| held.set(Some(lock(&PURGING))));
    }
    extern "C" fn after_fork() {
        let _ = FORKING.try_with(Cell::take);
    }
    /// libfabric's destructor expects no import. One that a domain still uses must stay, though.
    extern "C" fn at_exit() {
        *lock(&PURGING) = true;
        for (_, import) in
            IMPORTS.iter().filter(|(_, import)| !import.is_started.load(Ordering::Acquire))
        {
            let fid = import.monitor.get().cast::<Fid>();
            // SAFETY: The import set the fid's operations. This is `fi_close`.
            unsafe { ((*(*fid).ops).close)(fid) };
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: The library is never unloaded.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork));
        libc::atexit(at_exit);
    });
}

static OPS: MonitorOps =
    MonitorOps { size: size_of::<MonitorOps>(), start, stop, subscribe, unsubscribe, valid };

// Only libfabric calls these, with our monitor. The last three run under its lock, so they must not
// call `notify`.

/// libfabric never runs two of these at once.
unsafe extern "C" fn start(monitor: *mut MemMonitor) -> c_int {
    // SAFETY: libfabric passes the monitor that we imported.
    let import = unsafe { Import::of(monitor) };
    import.is_started.store(true, Ordering::Release);
    let Import { name: Some(name), is_told_of_evictions, .. } = *import else { return 0 };
    preserving_thread_state(|| {
        let tracker = import
            .subscriptions
            .get()
            .map_or_else(|| Tracker::new(name, Kind::default()), |it| Ok(it.tracker));
        match tracker.map(|tracker| Subscriptions { tracker, is_told_of_evictions }) {
            Ok(all) => import.subscriptions.get_or_init(|| all).start_purging(purge_all),
            Err(error) => verdict::uncached(name, &error.to_string()),
        }
    });
    0
}

unsafe extern "C" fn stop(monitor: *mut MemMonitor) {
    // SAFETY: libfabric passes the monitor that we imported.
    unsafe { Import::of(monitor) }.is_started.store(false, Ordering::Release);
}

unsafe extern "C" fn subscribe(monitor: *mut MemMonitor, start: usize, len: usize) -> c_int {
    // SAFETY: libfabric passes the monitor that we imported.
    match unsafe { Import::of(monitor) }.subscriptions.get() {
        Some(all) if preserving_thread_state(|| all.subscribe((start, len))) => 0,
        _ => -libc::EBUSY,
    }
}

unsafe extern "C" fn unsubscribe(monitor: *mut MemMonitor, start: usize, len: usize) {
    // SAFETY: libfabric passes the monitor that we imported.
    let all = unsafe { Import::of(monitor) }.subscriptions.get();
    all.inspect(|all| preserving_thread_state(|| all.unsubscribe((start, len))));
}

unsafe extern "C" fn valid(monitor: *mut MemMonitor, start: usize, len: usize) -> bool {
    #[cold]
    #[inline(never)]
    extern "C" fn look_up(all: &Subscriptions, start: usize, len: usize) -> bool {
        preserving_thread_state(|| all.is_valid((start, len)))
    }
    // SAFETY: libfabric passes the monitor that we imported.
    let all = unsafe { Import::of(monitor) }.subscriptions.get();
    all.is_some_and(|all| all.tracker.is_current() || look_up(all, start, len))
}

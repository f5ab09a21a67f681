//! The monitor that libfabric sees, and the thread that tells it of freed buffers.

use super::{
    ffi::{self, Fid, MemMonitor, MonitorOps, OpenFn},
    subscriptions::{Cookie, Key, Subscriptions},
};
use crate::guest::{lock, politely, say};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::{
    cell::{Cell, UnsafeCell},
    ffi::{c_int, c_void},
    os::fd::AsFd,
    ptr,
    sync::{
        atomic::{AtomicBool, Ordering},
        Mutex, MutexGuard, Once,
    },
};
use ummunotify::Reaper;

/// Why libfabric keeps its own monitor.
pub(super) struct Refusal {
    pub(super) errno: c_int,
    pub(super) reason: String,
}

impl Refusal {
    pub(super) fn new(errno: c_int, reason: impl Into<String>) -> Self {
        Self { errno, reason: reason.into() }
    }
}

impl From<ummunotify::Error> for Refusal {
    fn from(error: ummunotify::Error) -> Self {
        Self::new(error.errno(), error.to_string())
    }
}

impl From<nix::Error> for Refusal {
    fn from(errno: nix::Error) -> Self {
        Self::new(errno as c_int, format!("cannot create a descriptor: {errno}"))
    }
}

/// A monitor that one copy of libfabric has accepted. It is never freed.
#[repr(C)]
pub(super) struct Import {
    /// It comes first, so that the callbacks can find the rest.
    monitor: UnsafeCell<MemMonitor>,
    pub(super) subscriptions: Subscriptions,
    /// Whether any domain has a cache.
    is_started: AtomicBool,
}

// SAFETY: libfabric writes the monitor only while importing it, and `notify` takes its locks.
unsafe impl Sync for Import {}

pub(super) static IMPORTS: boxcar::Vec<&'static Import> = boxcar::Vec::new();

/// Held while we are inside libfabric's `notify`, and across `fork`, so that no child starts with
/// libfabric's lock held by our thread. It is true once the process is exiting.
static NOTIFYING: Mutex<bool> = Mutex::new(false);

/// A watch from before a pin, which waits for its subscription.
struct Early(&'static Import, Key, Option<Cookie>);

/// Not every pin is for the cache. Such a watch lasts until its thread's next pin, or its end.
impl Drop for Early {
    fn drop(&mut self) {
        self.2.inspect(|&cookie| self.0.subscriptions.abandon(cookie));
    }
}

thread_local! {
    static EARLY: Cell<Option<Early>> = const { Cell::new(None) };
    static FORKING: Cell<Option<MutexGuard<'static, bool>>> = const { Cell::new(None) };
}

impl Import {
    pub(super) fn new(
        open: OpenFn,
        subscriptions: Subscriptions,
    ) -> Result<&'static Self, Refusal> {
        let (name, null, mut cache) = (ffi::MR_CACHE.as_ptr(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: "mr_cache" takes no attributes.
        let status = unsafe { open(ffi::VERSION, name, null, 0, 0, &mut cache, null) };
        if status != 0 {
            return Err(Refusal::new(-status, "fi_open(\"mr_cache\") failed"));
        }
        let fid = Fid { class: ffi::CLASS_MEM_MONITOR, context: null, ops: ptr::null() };
        let monitor = MemMonitor { fid, export_ops: &OPS, import_ops: ptr::null() }.into();
        let import =
            Box::into_raw(Box::new(Self { monitor, subscriptions, is_started: false.into() }));
        // SAFETY: `fi_open` succeeded, so this is a fid, whose operations are static.
        let ops = unsafe { &*(*cache).ops };
        // SAFETY: This is `fi_import_fid`. The import starts with its fid, and stays if accepted.
        let status = unsafe { (ops.bind)(cache, import.cast(), 0) };
        // SAFETY: We are done with the fid, and closing it leaves the import in place.
        unsafe { (ops.close)(cache) };
        if status != 0 {
            // SAFETY: libfabric has not kept it.
            drop(unsafe { Box::from_raw(import) });
            return Err(Refusal::new(
                -status,
                match -status {
                    libc::EBUSY => {
                        "a domain is already open, or another monitor was imported first"
                    }
                    _ => "fi_import_fid failed",
                },
            ));
        }
        // SAFETY: It is never freed now.
        let import = unsafe { &*import };
        IMPORTS.push(import);
        install_process_handlers();
        // From here on the import stands, whatever else fails.
        if let Err(Refusal { reason, .. }) = import.start_purging() {
            say(&format!("libfabric will keep freed buffers pinned for longer: {reason}"));
        }
        Ok(import)
    }

    /// Makes every domain drop the stale ranges. The caller must not hold libfabric's lock.
    fn purge(&self) -> ummunotify::Result<()> {
        self.subscriptions.purge(|(start, len)| {
            let (monitor, is_exiting) = (self.monitor.get(), lock(&NOTIFYING));
            if !*is_exiting {
                // SAFETY: The import set `import_ops`, and libfabric only compares the address.
                unsafe { ((*(*monitor).import_ops).notify)(monitor, start as *const c_void, len) }
            }
        })
    }

    /// `valid` runs only when a range is looked up again, so freed buffers would stay pinned.
    fn start_purging(&'static self) -> Result<(), Refusal> {
        let all = &self.subscriptions;
        let both = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for fd in [all.monitor.as_fd(), all.bell.as_fd()] {
            both.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        let purge = move || {
            let _ = all.bell.read();
            self.purge()
        };
        // It runs until the process ends.
        std::mem::forget(Reaper::spawn(both.0.as_fd(), purge)?);
        Ok(())
    }

    /// Watches `key` before libfabric pins it. The purge lets a range that has just changed be
    /// cached again at once, without waiting for the thread.
    pub(super) fn before_pin(&'static self, key: Key) {
        let _ = self.purge();
        let _ = EARLY
            .try_with(|early| early.set(Some(Early(self, key, self.subscriptions.watch(key)))));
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

fn install_process_handlers() {
    extern "C" fn before_fork() {
        let _ = FORKING.try_with(|held| held.set(Some(lock(&NOTIFYING))));
    }
    extern "C" fn after_fork() {
        let _ = FORKING.try_with(Cell::take);
    }
    /// libfabric's destructor expects no import. One that a domain still uses must stay, though.
    extern "C" fn at_exit() {
        *lock(&NOTIFYING) = true;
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

unsafe extern "C" fn start(monitor: *mut MemMonitor) -> c_int {
    // SAFETY: libfabric passes the monitor that we imported.
    unsafe { Import::of(monitor) }.is_started.store(true, Ordering::Release);
    0
}

unsafe extern "C" fn stop(monitor: *mut MemMonitor) {
    // SAFETY: libfabric passes the monitor that we imported.
    unsafe { Import::of(monitor) }.is_started.store(false, Ordering::Release);
}

unsafe extern "C" fn subscribe(monitor: *mut MemMonitor, start: usize, len: usize) -> c_int {
    // SAFETY: libfabric passes the monitor that we imported.
    let (import, key) = (unsafe { Import::of(monitor) }, (start, len));
    politely(|| {
        let early = EARLY.try_with(Cell::take).ok().flatten();
        let mut early = early.filter(|early| ptr::eq(early.0, import) && early.1 == key);
        let cookie = early.as_mut().and_then(|early| early.2.take());
        if import.subscriptions.subscribe(key, cookie) {
            0
        } else {
            -libc::EBUSY
        }
    })
}

unsafe extern "C" fn unsubscribe(monitor: *mut MemMonitor, start: usize, len: usize) {
    // SAFETY: libfabric passes the monitor that we imported.
    politely(|| unsafe { Import::of(monitor) }.subscriptions.unsubscribe((start, len)));
}

unsafe extern "C" fn valid(monitor: *mut MemMonitor, start: usize, len: usize) -> bool {
    #[cold]
    #[inline(never)]
    extern "C" fn look_up(import: &Import, start: usize, len: usize) -> bool {
        politely(|| import.subscriptions.is_valid((start, len)))
    }
    // SAFETY: libfabric passes the monitor that we imported.
    let import = unsafe { Import::of(monitor) };
    import.subscriptions.is_surely_valid((start, len)) || look_up(import, start, len)
}

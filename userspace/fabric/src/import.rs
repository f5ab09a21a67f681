//! The monitor that libfabric sees, and the thread that tells it of freed buffers.

use crate::{
    ffi::{self, Fid, MemMonitor, MonitorOps},
    libfabric, say,
    subscriptions::Subscriptions,
};
use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
        eventfd::{EfdFlags, EventFd},
    },
};
use std::{
    ffi::{c_int, c_void},
    os::fd::AsFd,
    panic::{catch_unwind, AssertUnwindSafe},
    ptr,
    sync::OnceLock,
};
use ummunotify::{Error, Monitor, Reaper};

/// Why libfabric keeps its own monitor.
pub struct Refusal {
    pub errno: c_int,
    pub reason: String,
}

impl Refusal {
    fn new(errno: c_int, reason: &str) -> Self {
        Self { errno, reason: reason.into() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { errno: error.errno(), reason: error.to_string() }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self { errno: errno as c_int, reason: format!("cannot create a descriptor: {errno}") }
    }
}

static SUBSCRIPTIONS: OnceLock<Subscriptions> = OnceLock::new();

/// Runs a callback's body. If anything is amiss the answer is false, which caches nothing.
#[inline]
fn ask(body: impl FnOnce(&Subscriptions) -> bool) -> bool {
    catch_unwind(AssertUnwindSafe(|| SUBSCRIPTIONS.get().is_some_and(body))).unwrap_or(false)
}

extern "C" fn start(_: *mut MemMonitor) -> c_int {
    0
}

extern "C" fn stop(_: *mut MemMonitor) {}

// These three run under libfabric's lock, so they must not call `notify`.

extern "C" fn subscribe(_: *mut MemMonitor, address: *const c_void, length: usize) -> c_int {
    if ask(|all| all.subscribe((address as usize, length))) {
        0
    } else {
        -libc::EBUSY
    }
}

extern "C" fn unsubscribe(_: *mut MemMonitor, address: *const c_void, length: usize) {
    ask(|all| {
        all.unsubscribe((address as usize, length));
        true
    });
}

extern "C" fn valid(_: *mut MemMonitor, address: *const c_void, length: usize) -> bool {
    ask(|all| all.is_valid((address as usize, length)))
}

static OPS: MonitorOps =
    MonitorOps { size: size_of::<MonitorOps>(), start, stop, subscribe, unsubscribe, valid };

/// A monitor that libfabric has accepted. It is never freed.
struct Import(*mut MemMonitor);

// SAFETY: libfabric writes the monitor only while importing it, and `notify` takes its locks.
unsafe impl Send for Import {}

impl Import {
    fn new() -> Result<Self, Refusal> {
        let open = libfabric::find().and_then(|real| real.open);
        let open = open.ok_or_else(|| Refusal::new(libc::ENOSYS, "it needs libfabric 1.13"))?;
        let (name, null, mut cache) = (ffi::MR_CACHE.as_ptr(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: "mr_cache" takes no attributes.
        let status = unsafe { open(ffi::VERSION, name, null, 0, 0, &mut cache, null) };
        if status != 0 {
            return Err(Refusal::new(-status, "fi_open(\"mr_cache\") failed"));
        }
        let monitor = Box::into_raw(Box::new(MemMonitor {
            fid: Fid { class: ffi::CLASS_MEM_MONITOR, context: null, ops: ptr::null() },
            export_ops: &OPS,
            import_ops: ptr::null(),
        }));
        // SAFETY: `fi_open` succeeded, so this is a fid, whose operations are static.
        let ops = unsafe { &*(*cache).ops };
        // SAFETY: This is `fi_import_fid`. The monitor starts with its fid, and lives for ever.
        let status = unsafe { (ops.bind)(cache, monitor.cast(), 0) };
        // SAFETY: We are done with the fid, and closing it leaves the import in place.
        unsafe { (ops.close)(cache) };
        match -status {
            0 => Ok(Self(monitor)),
            libc::EBUSY => {
                let reason = "a domain is already open, or another monitor was imported first";
                Err(Refusal::new(libc::EBUSY, reason))
            }
            errno => Err(Refusal::new(errno, "fi_import_fid failed")),
        }
    }

    /// Makes every domain drop what overlaps the range. Hold no lock: it calls `unsubscribe`.
    fn notify(&self, address: usize, length: usize) {
        // SAFETY: The import set `import_ops`, and libfabric only compares the address.
        unsafe { ((*(*self.0).import_ops).notify)(self.0, address as *const c_void, length) }
    }
}

/// `valid` runs only when a range is looked up again, so freed buffers would stay pinned.
fn start_purging(all: &'static Subscriptions, import: Import) -> Result<(), Refusal> {
    let both = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    for fd in [all.monitor.as_fd(), all.bell.as_fd()] {
        both.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    }
    let purge = move || {
        all.stale()?.into_iter().for_each(|(address, length)| import.notify(address, length));
        Ok(())
    };
    // It runs until the process ends.
    std::mem::forget(Reaper::spawn(both.0.as_fd(), purge)?);
    Ok(())
}

extern "C" fn print_stats() {
    ask(|all| all.summary().map(|counts| say(&format!("libfabric monitor: {counts}"))).is_ok());
}

/// Call it only once.
pub fn install() -> Result<(), Refusal> {
    // Whether the variable or the import wins depends on when libfabric reads it. Make it certain.
    if std::env::var_os("FI_MR_CACHE_MONITOR").is_some_and(|value| !value.is_empty()) {
        return Err(Refusal::new(libc::EBUSY, "FI_MR_CACHE_MONITOR is set: unset it to use ours"));
    }
    let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    let subscriptions = Subscriptions::new(Monitor::open()?, bell);
    let import = Import::new()?;
    let all = SUBSCRIPTIONS.get_or_init(|| subscriptions);

    // From here on the import stands, whatever else fails.
    if let Err(Refusal { reason, .. }) = start_purging(all, import) {
        say(&format!("libfabric will keep freed buffers pinned for longer: {reason}"));
    }
    match ummunotify::stats_requested() {
        // SAFETY: The library is never unloaded.
        Ok(true) => _ = unsafe { libc::atexit(print_stats) },
        Ok(false) => {}
        Err(error) => say(&error.to_string()),
    }
    Ok(())
}

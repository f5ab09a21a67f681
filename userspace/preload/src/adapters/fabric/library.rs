//! One copy of libfabric, and the fate of its caches. A Python wheel can bring a second.

use super::{
    ffi::{OpenFn, ParamGetFn},
    import::Import,
    on_behalf_of, Client,
};
use crate::{
    claims::{BeforePin, Claim, Fate},
    host::{lock, Object, Scope},
    watch::Watcher,
};
use std::{
    ffi::{c_char, c_int, c_void, CStr},
    path::Path,
    ptr,
    sync::{Mutex, OnceLock},
};
use ummunotify_stacks::{libfabric_version, series_of, Series, LIBFABRIC};

const GPUS: [&str; 3] = ["/dev/nvidiactl", "/dev/kfd", "/dev/dri/renderD128"];

pub(super) struct Libfabric {
    pub(super) object: Object,
    pub(super) name: String,
    /// Its release, or why we cannot watch that.
    series: Result<Series, String>,
    settled: OnceLock<Settled>,
}

pub(super) struct Settled {
    pub(super) fate: Fate,
    pub(super) has_our_monitor: bool,
    /// Why it does not have it, for `ummunotify_fabric_install`.
    errno: c_int,
}

impl Libfabric {
    pub(super) fn within(scope: &Scope) -> Option<&'static Self> {
        Self::at(&Object::holding(scope.any(c"fi_version")?.address())?)
    }

    /// Returns `None` if the object only has a name like libfabric's.
    pub(super) fn at(object: &Object) -> Option<&'static Self> {
        static COPIES: boxcar::Vec<Libfabric> = boxcar::Vec::new();
        static ADDING: Mutex<()> = Mutex::new(());
        let known = || COPIES.iter().map(|(_, it)| it).find(|it| it.object.span == object.span);
        known().or_else(|| {
            let version = object.symbol(c"fi_version").filter(|_| object.defines(c"fi_version"))?;
            // SAFETY: That is its type in `rdma/fabric.h`.
            let version = libfabric_version(unsafe { version.cast::<extern "C" fn() -> u32>() }());
            let (name, series) = (format!("libfabric {version}"), LIBFABRIC.check(&version));
            let new = Self { object: object.clone(), name, series, settled: OnceLock::new() };
            let _alone = lock(&ADDING);
            known().or_else(|| Some(&COPIES[COPIES.push(new)]))
        })
    }

    fn obstacle(&self) -> Option<&str> {
        self.series.as_ref().err().map(String::as_str)
    }

    pub(super) fn would_be_kept(&self) -> bool {
        matches!(Fate::decide(None, self.obstacle()), Fate::Kept(_))
    }

    /// With a GPU, the shm provider fails its domain if the count is 0. So there even a release that
    /// we cannot watch gets a monitor, which refuses everything. Importing can deadlock before 1.14.
    pub(super) fn takes_our_monitor(&self) -> bool {
        let can_import = series_of(self.name.trim_start_matches("libfabric ")) >= Some((1, 14));
        let has_a_gpu = || GPUS.iter().any(|device| Path::new(device).exists());
        (self.series.is_ok() || can_import && has_a_gpu()) && !self.would_be_kept()
    }

    /// The setting that asks for no cache, in the environment or in `libfabric.conf`, if one does.
    pub(super) fn declined_by(&self) -> Option<&'static str> {
        let (mut count, mut monitor) = (1usize, c"".as_ptr());
        let get = self.object.symbol(c"fi_param_get")?;
        let get = |name: &CStr, value: *mut c_void| {
            // SAFETY: That is its type, and each value below has the type of its parameter.
            unsafe { get.cast::<ParamGetFn>()(ptr::null_mut(), name.as_ptr(), value) }
        };
        on_behalf_of(Client::Us, || {
            get(c"mr_cache_max_count", (&raw mut count).cast());
            get(c"mr_cache_monitor", (&raw mut monitor).cast::<*const c_char>().cast());
        });
        // SAFETY: It is our string, or one of libfabric's.
        let monitor = unsafe { CStr::from_ptr(monitor) };
        let is_disabled = ummunotify_stacks::libfabric_monitor_is_off(monitor.to_bytes());
        (count == 0)
            .then_some("FI_MR_CACHE_MAX_COUNT")
            .or(is_disabled.then_some("FI_MR_CACHE_MONITOR"))
    }

    /// Imports our monitor, the first time that it is called. libfabric must have defined its
    /// parameters. `is_asking` says that it is about to be told whether its cache is on.
    pub(super) fn settle(&'static self, is_asking: bool) -> &'static Settled {
        self.settled.get_or_init(|| {
            let declined_by = self.declined_by();
            let mut fate = Fate::decide(declined_by, self.obstacle());
            let may_import =
                if is_asking { self.takes_our_monitor() } else { fate == Fate::Watched };
            let imported = may_import.then(|| self.import(fate == Fate::Watched));
            let mut errno = Watcher::open().err().map_or(libc::ENOSYS, |error| error.errno());
            if let Some(Err((refusal, reason))) = imported {
                (errno, fate) = (refusal, Fate::decide(declined_by, Some(reason)));
            }
            // It is too late to turn its cache off.
            if let (false, Fate::Replaced(why) | Fate::Uncached(why)) = (is_asking, &fate) {
                fate = if declined_by.is_some() { fate } else { Fate::Kept(why.clone()) };
            }

            let mut claim = Claim::new(&LIBFABRIC, &self.object, &self.name, fate.clone());
            let import = imported.and_then(Result::ok);
            claim.before_pin = import.map(|import| -> BeforePin {
                Box::leak(Box::new(|range, is_on_demand| import.before_pin(range, is_on_demand)))
            });
            claim.make();
            Settled { fate, has_our_monitor: import.is_some(), errno }
        })
    }

    fn import(&'static self, may_cache: bool) -> Result<&'static Import, (c_int, &'static str)> {
        let open = self.object.symbol(c"fi_open").ok_or((libc::ENOSYS, "it lacks fi_open"))?;
        let is_told_of_evictions = self.series.as_ref().is_ok_and(|series| *series >= (2, 1));
        // SAFETY: That is its type in `rdma/fabric.h`.
        let open = unsafe { open.cast::<OpenFn>() };
        Import::new(open, may_cache.then_some(&self.name), is_told_of_evictions)
    }

    /// Returns 0 if its registrations will be fresh and cached, or else an errno value.
    pub(super) fn install(&'static self) -> c_int {
        type Get = unsafe extern "C" fn(*mut *mut c_void, *mut c_int) -> c_int;
        // Listing its parameters makes it start. It would otherwise put another monitor over ours.
        let (mut list, mut count) = (ptr::null_mut(), 0);
        let functions = [c"fi_getparams", c"fi_freeparams"].map(|name| self.object.symbol(name));
        if let [Some(get), Some(free)] = functions {
            // SAFETY: These are their types in `rdma/fabric.h`.
            unsafe {
                if get.cast::<Get>()(&mut list, &mut count) == 0 && !list.is_null() {
                    free.cast::<unsafe extern "C" fn(*mut c_void)>()(list);
                }
            }
        }
        let Settled { fate, errno, .. } = self.settle(false);
        if matches!(fate, Fate::Watched | Fate::Replaced(_)) {
            return 0;
        }
        fate.announce(&self.name);
        *errno
    }
}

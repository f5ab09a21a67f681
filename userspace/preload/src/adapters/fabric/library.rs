//! One copy of libfabric, and the mode of its caches. A Python wheel can bring a second.

use super::{
    ffi::{OpenFn, ParamGetFn},
    import::Import,
    on_behalf_of, Client,
};
use crate::{
    host::{lock, Object, Scope},
    instances::{BeforePin, Instance, Mode},
    pins::Watcher,
};
use std::{
    ffi::{c_char, c_int, c_void, CStr},
    ptr,
    sync::{Mutex, OnceLock},
};
use ummunotify_stacks::{libfabric_version, series_of, Series, LIBFABRIC};

pub(super) struct Libfabric {
    pub(super) object: Object,
    pub(super) name: String,
    series: Option<Series>,
    /// Why we cannot watch its release, if we cannot.
    obstacle: Option<String>,
    outcome: OnceLock<Outcome>,
}

pub(super) struct Outcome {
    pub(super) mode: Mode,
    pub(super) has_our_monitor: bool,
    pub(super) is_declined: bool,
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
            let version = object.own_symbol(c"fi_version").inspect(|_| object.keep_loaded())?;
            // SAFETY: That is its type in `rdma/fabric.h`.
            let version = libfabric_version(unsafe { version.cast::<extern "C" fn() -> u32>() }());
            let (name, series, obstacle) =
                (format!("libfabric {version}"), series_of(&version), LIBFABRIC.obstacle(&version));
            let new =
                Self { object: object.clone(), name, series, obstacle, outcome: OnceLock::new() };
            let _alone = lock(&ADDING);
            known().or_else(|| Some(&COPIES[COPIES.push(new)]))
        })
    }

    fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    pub(super) fn would_be_left_on(&self) -> bool {
        matches!(Mode::decide(None, self.obstacle()), Mode::LeftOn(_))
    }

    pub(super) fn has_our_monitor(&self) -> bool {
        self.outcome.get().is_some_and(|outcome| outcome.has_our_monitor)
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
        let value = |name: &str| {
            if name.ends_with("COUNT") {
                count.to_string()
            } else {
                monitor.to_string_lossy().into()
            }
        };
        LIBFABRIC.declined_by(|name| Some(value(name)))
    }

    /// Imports our monitor, the first time that it is called. libfabric must have defined its
    /// parameters. `is_asking` says that it is about to be told whether its cache is on.
    pub(super) fn set_up(&'static self, is_asking: bool) -> &'static Outcome {
        self.outcome.get_or_init(|| {
            let declined_by = self.declined_by();
            let mut mode = Mode::decide(declined_by, self.obstacle());
            // A cache that we cannot watch gets a monitor that refuses everything, and so stays on for GPUs.
            // Importing can deadlock before 1.14.
            let may_refuse = is_asking && declined_by.is_none() && self.series >= Some((1, 14));
            let may_import =
                mode == Mode::Watched || may_refuse && !matches!(mode, Mode::LeftOn(_));
            let imported = may_import.then(|| self.import(mode == Mode::Watched));
            let mut errno = Watcher::open().err().map_or(libc::ENOSYS, |error| error.errno());
            if let Some(Err((refusal, reason))) = imported {
                (errno, mode) = (refusal, Mode::decide(declined_by, Some(reason)).emptied());
            }
            // It is too late to turn its cache off.
            if let (
                false,
                None,
                Mode::Replaced(why)
                | Mode::Uncached(why)
                | Mode::Emptied(why)
                | Mode::OnlyForDevices(why),
            ) = (is_asking, declined_by, &mode)
            {
                mode = Mode::LeftOn(why.clone());
            }

            let mut instance = Instance::new(&LIBFABRIC, &self.object, &self.name, mode.clone());
            let import = imported.and_then(Result::ok);
            instance.before_pin = import.map(|import| -> BeforePin {
                Box::leak(Box::new(|range, is_on_demand| import.before_pin(range, is_on_demand)))
            });
            instance.add();
            Outcome {
                mode,
                has_our_monitor: import.is_some(),
                is_declined: declined_by.is_some(),
                errno,
            }
        })
    }

    fn import(&'static self, may_cache: bool) -> Result<&'static Import, (c_int, &'static str)> {
        let open = self.object.symbol(c"fi_open").ok_or((libc::ENOSYS, "it lacks fi_open"))?;
        let is_told_of_evictions = self.series >= Some((2, 1));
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
        let Outcome { mode, errno, .. } = self.set_up(false);
        if matches!(mode, Mode::Watched | Mode::Replaced(_)) {
            return 0;
        }
        mode.announce(&self.name);
        *errno
    }
}

//! Takes the job's protection into the programs that it starts, whatever a wrapper has done to the
//! environment meanwhile.

mod exec;
mod spawn;

use crate::host::Object;
use std::{
    env,
    ffi::{c_char, CStr, CString},
    os::unix::ffi::OsStringExt,
    sync::OnceLock,
};
use ummunotify_stacks::environment::{
    self, KEEP, LAUNCH, LAUNCHER, OPTIONS, POLICY, QUIET, REPORT, TRACE,
};

/// A list of strings that ends with a null pointer, as `argv` does. It can itself be null.
pub(crate) type Strings = *const *const c_char;

pub(crate) fn environ() -> Strings {
    extern "C" {
        static mut environ: Strings;
    }
    // SAFETY: It is only a pointer, and whoever reads the environment accepts a race with `setenv`.
    unsafe { environ }
}

/// Each of the strings, which a NUL follows.
///
/// # Safety
///
/// The list must be valid for `'a`.
pub(crate) unsafe fn strings<'a>(list: Strings) -> impl Iterator<Item = &'a [u8]> + Clone {
    // SAFETY: We stop at the null pointer.
    let pointers = (0..).map_while(move |at| (!list.is_null()).then(|| unsafe { *list.add(at) }));
    // SAFETY: Our caller promises that they are strings.
    pointers.take_while(|it| !it.is_null()).map(|it| unsafe { CStr::from_ptr(it) }.to_bytes())
}

/// What the launcher gave this process. The program may empty its environment later.
struct Job {
    preload: CString,
    launcher: Option<CString>,
    /// The entries for [`OPTIONS`].
    options: Vec<CString>,
}

/// It stays empty where we were preloaded or linked without the launcher.
static JOB: OnceLock<Job> = OnceLock::new();

pub(crate) fn prepare() {
    exec::prepare();
    let value = |name: &str| env::var_os(name).map(OsStringExt::into_vec);
    if let (Some(_), Some(ours)) = (value(LAUNCH), Object::ours()) {
        let entry = |name: &str| CString::new([name.as_bytes(), b"=", &value(name)?].concat()).ok();
        let _ = JOB.set(Job {
            preload: ours.name().into(),
            launcher: value(LAUNCHER).and_then(|path| CString::new(path).ok()),
            options: OPTIONS.into_iter().filter_map(entry).collect(),
        });
    }
}

impl Job {
    fn options(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.options.iter().map(|entry| entry.to_bytes())
    }

    /// The launcher's arguments for a program that is to be launched as this process was, up to
    /// and excluding the `--`.
    fn arguments(&self) -> Vec<CString> {
        let value = |name: &str| environment::find(self.options(), name.as_bytes());
        let is_on = |name| value(name).is_some_and(ummunotify::is_on);
        let is_required =
            value(POLICY).and_then(ummunotify::Policy::parse) == Some(ummunotify::Policy::Required);
        let flags = [
            (true, c"run"),
            (is_required, c"--require"),
            (is_on(QUIET), c"--quiet"),
            (is_on(TRACE), c"--trace"),
            (is_on(KEEP), c"--keep-caches"),
        ];
        let report = value(REPORT).filter(|path| !path.is_empty());
        let report = report.and_then(|path| CString::new([b"--report=", path].concat()).ok());
        flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1.into()).chain(report).collect()
    }
}

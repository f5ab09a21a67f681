//! Takes the job's protection into the programs that it starts, whatever a wrapper has done to the
//! environment meanwhile.

mod exec;
mod plan;
mod spawn;

use std::{
    cell::UnsafeCell,
    ffi::{c_char, CStr},
    sync::atomic::{AtomicUsize, Ordering},
};
use ummunotify::Policy;
use ummunotify_launch::{
    environment::{self, PRELOADS},
    options::{self, LAUNCH, POLICY, REPORT},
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

/// What the launcher gave this process, which the program may overwrite later: the preload's path, and then
/// the entry of each option. A NUL follows each.
#[derive(Clone, Copy)]
struct Job(&'static [u8]);

struct Text {
    /// It stays 0 where we were preloaded or linked without the launcher.
    len: AtomicUsize,
    /// There is room for four paths.
    bytes: UnsafeCell<[u8; 5 * libc::PATH_MAX as usize]>,
}

// SAFETY: Only the constructor writes the bytes, and nobody reads them before it has set `len`.
unsafe impl Sync for Text {}

static TEXT: Text =
    Text { len: AtomicUsize::new(0), bytes: UnsafeCell::new([0; 5 * libc::PATH_MAX as usize]) };

/// Only the constructor may call it. It allocates nothing, and makes no system call.
pub(crate) fn remember_the_job() {
    // SAFETY: No other thread is reading the text yet, or changing the environment.
    let (entries, room) = unsafe { (strings(environ()), &mut *TEXT.bytes.get()) };
    let preloads = environment::find(entries.clone(), PRELOADS).unwrap_or_default();
    let Some(preload) = environment::paths(preloads).find(|it| environment::is_a_preload(it))
    else {
        return;
    };
    let is_an_option = |entry: &&[u8]| {
        entry.starts_with(b"UMMUNOTIFY_")
            && options::ALL.iter().any(|it| it.as_bytes() == environment::split(entry).0)
    };
    let mut len = 0;
    for string in [preload].into_iter().chain(entries.filter(is_an_option)) {
        if let Some((_nul, place)) =
            room.get_mut(len..=len + string.len()).and_then(<[u8]>::split_last_mut)
        {
            place.copy_from_slice(string);
            len += string.len() + 1;
        }
    }
    if Job(&room[..len]).option(LAUNCH).is_some() {
        TEXT.len.store(len, Ordering::Release);
    }
}

/// Whether the user wants to hear of the launched process even if it loads no transport.
pub(crate) fn wants_a_verdict() -> bool {
    Job::get().is_some_and(|job| job.is_required() || job.option(REPORT).is_some())
}

impl Job {
    fn get() -> Option<Self> {
        let len = TEXT.len.load(Ordering::Acquire);
        // SAFETY: The constructor has finished with it.
        (len != 0).then(|| Self(unsafe { &(&*TEXT.bytes.get())[..len] }))
    }

    fn strings(self) -> impl Iterator<Item = &'static CStr> + Clone {
        self.0.split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul)
    }

    fn preload(self) -> &'static CStr {
        self.strings().next().unwrap_or_default()
    }

    /// The entries, as an environment has them.
    fn options(self) -> impl Iterator<Item = &'static [u8]> + Clone {
        self.strings().skip(1).map(CStr::to_bytes)
    }

    fn option(self, name: &str) -> Option<&'static CStr> {
        let value = |entry: &'static CStr| {
            entry.to_bytes_with_nul().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
        };
        self.strings().skip(1).find_map(value).and_then(|it| CStr::from_bytes_with_nul(it).ok())
    }

    fn is_required(self) -> bool {
        self.option(POLICY).and_then(|it| Policy::parse(it.to_bytes())) == Some(Policy::Required)
    }

    /// The launcher's arguments for a program that is to get this process's options, up to and excluding
    /// the `--`.
    fn arguments(self) -> impl Iterator<Item = &'static CStr> {
        [c"run"].into_iter().chain(self.strings().skip(1).flat_map(|entry| [c"--set", entry]))
    }
}

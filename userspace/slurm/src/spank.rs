//! Slurm's calls, behind a safe type. `entry.c` is the other side.

use crate::settings::Site;
use std::{
    ffi::{c_char, c_int, c_void, CStr, CString, OsStr},
    os::unix::ffi::OsStrExt,
    panic::{catch_unwind, AssertUnwindSafe},
    path::PathBuf,
};
use ummunotify_launch::environment;
use ummunotify_report::verdict::escape_controls;

extern "C" {
    fn spank_setenv(
        spank: *mut c_void,
        name: *const c_char,
        value: *const c_char,
        replaces: c_int,
    ) -> c_int;
    fn spank_unsetenv(spank: *mut c_void, name: *const c_char) -> c_int;
    fn spank_prepend_task_argv(
        spank: *mut c_void,
        count: c_int,
        words: *const *const c_char,
    ) -> c_int;
    fn slurm_spank_log(format: *const c_char, ...);
}

/// As in `entry.c`.
#[repr(C)]
struct Items {
    command: *const c_char,
    preload: *const c_char,
    environment: *const *const c_char,
    arguments: *const *const c_char,
    argument_count: c_int,
    number: c_int,
    node: u32,
}

/// A task that is about to start. It has copies of Slurm's lists, since a change to the environment moves that.
pub struct Task {
    spank: *mut c_void,
    /// The files that were installed with the plugin.
    pub command: PathBuf,
    pub preload: PathBuf,
    pub environment: Vec<Vec<u8>>,
    pub program: Vec<u8>,
    pub is_first_on_its_node: bool,
    pub is_on_the_first_node: bool,
}

/// # Safety
///
/// `list` must be null, or hold strings up to a null pointer or to `most`.
unsafe fn strings(list: *const *const c_char, most: c_int) -> Vec<Vec<u8>> {
    let most = if list.is_null() { 0 } else { most };
    // SAFETY: Our caller promises that.
    let pointers = (0..most).map(|at| unsafe { *list.add(at as _) });
    // SAFETY: As above.
    let copy = |string| unsafe { CStr::from_ptr(string) }.to_bytes().into();
    pointers.take_while(|it| !it.is_null()).map(copy).collect()
}

/// # Safety
///
/// `arguments` must hold `count` strings.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_check_arguments(count: c_int, arguments: *const *const c_char) {
    // SAFETY: Our caller promises that.
    Site::new(&unsafe { strings(arguments, count) }).complaints.iter().for_each(|it| say(it));
}

/// # Safety
///
/// The same. `spank` must be the present hook's handle, and `items` what Slurm has given for it.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_start_task(
    spank: *mut c_void,
    count: c_int,
    arguments: *const *const c_char,
    items: &Items,
) {
    // SAFETY: Our caller promises that.
    let (site, task) = unsafe {
        let path = |path| OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).into();
        let task = Task {
            spank,
            command: path(items.command),
            preload: path(items.preload),
            environment: strings(items.environment, c_int::MAX),
            program: strings(items.arguments, items.argument_count.min(1)).concat(),
            is_first_on_its_node: items.number == 0,
            is_on_the_first_node: items.node == 0,
        };
        (Site::new(&strings(arguments, count)), task)
    };
    let _ = catch_unwind(AssertUnwindSafe(|| crate::start(&task, &site)));
}

/// # Safety
///
/// `value` must be a string.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_choose(value: *const c_char) -> bool {
    // SAFETY: Our caller promises that.
    crate::settings::choose(unsafe { CStr::from_ptr(value) }.to_bytes())
}

impl Task {
    /// One of the job's variables, as it was when the call began.
    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        environment::find(self.environment.iter().map(Vec::as_slice), name.as_bytes())
    }

    /// Sets or unsets one of the task's variables.
    pub fn set(&self, name: &[u8], value: Option<&[u8]>) {
        let (Ok(name), Ok(value)) = (CString::new(name), value.map(CString::new).transpose())
        else {
            return;
        };
        // SAFETY: The handle is this call's, and Slurm copies the strings.
        unsafe {
            match value {
                Some(value) => spank_setenv(self.spank, name.as_ptr(), value.as_ptr(), 1),
                None => spank_unsetenv(self.spank, name.as_ptr()),
            }
        };
    }

    /// Puts `words` in front of the task's command. Returns whether Slurm has let it.
    pub fn prepend(&self, words: &[&[u8]]) -> bool {
        let words = Vec::from_iter(words.iter().flat_map(|&word| CString::new(word)));
        let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()));
        // SAFETY: The handle is this call's, and Slurm copies the strings.
        unsafe { spank_prepend_task_argv(self.spank, pointers.len() as _, pointers.as_ptr()) == 0 }
    }
}

/// Gives the user a line.
pub fn say(message: &str) {
    let message = CString::new(escape_controls(message)).unwrap_or_default();
    // SAFETY: The format takes one string.
    unsafe { slurm_spank_log(c"ummunotify: %s".as_ptr(), message.as_ptr()) };
}

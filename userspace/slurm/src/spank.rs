//! One call from Slurm, behind a safe type. `entry.c` is the other side.

use std::{
    ffi::{c_char, c_int, c_void, CStr, CString, OsStr},
    os::unix::ffi::OsStrExt,
    panic::{catch_unwind, AssertUnwindSafe},
    path::PathBuf,
};
use ummunotify_stacks::{environment, verdict::tame};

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

#[repr(C)]
#[allow(dead_code)] // Only `entry.c` makes them.
pub enum Hook {
    Prepare,
    Launch,
    StartTask,
    EndTask,
    End,
}

#[repr(C)]
pub struct Items {
    command: *const c_char,
    arguments: *const *const c_char,
    environment: *const *const c_char,
    task_arguments: *const *const c_char,
    groups: *const libc::gid_t,
    argument_count: c_int,
    task_argument_count: c_int,
    group_count: c_int,
    /// Its number on this node.
    pub task: c_int,
    pub job: u32,
    pub step: u32,
    pub node: u32,
    pub local_tasks: u32,
    pub user: libc::uid_t,
    pub group: libc::gid_t,
    /// Whether this is a node's `slurmstepd`, or a task that it has forked.
    pub is_remote: bool,
    pub is_batch: bool,
    pub is_extern: bool,
}

/// It has copies of Slurm's lists, since a change to the environment moves that.
pub struct Call<'a> {
    spank: *mut c_void,
    pub items: &'a Items,
    /// The `ummunotify` command that was installed with the plugin.
    pub command: PathBuf,
    /// Those of the plugin's line in `plugstack.conf`.
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
    pub program: Vec<u8>,
    pub groups: Vec<libc::gid_t>,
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
/// `spank` must be the present hook's handle, and `items` what Slurm has given for it.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_hook(hook: Hook, spank: *mut c_void, items: &Items) {
    // SAFETY: Our caller promises that.
    let call = unsafe {
        Call {
            spank,
            items,
            command: OsStr::from_bytes(CStr::from_ptr(items.command).to_bytes()).into(),
            arguments: strings(items.arguments, items.argument_count),
            environment: strings(items.environment, c_int::MAX),
            program: strings(items.task_arguments, items.task_argument_count.min(1)).concat(),
            groups: (0..items.group_count).map(|at| *items.groups.add(at as _)).collect(),
        }
    };
    let _ = catch_unwind(AssertUnwindSafe(|| crate::obey(hook, &call)));
}

/// # Safety
///
/// `value` must be a string.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_choose(value: *const c_char) -> bool {
    // SAFETY: Our caller promises that.
    crate::settings::choose(unsafe { CStr::from_ptr(value) }.to_bytes())
}

impl Call<'_> {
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
    let message = CString::new(tame(message)).unwrap_or_default();
    // SAFETY: The format takes one string.
    unsafe { slurm_spank_log(c"ummunotify: %s".as_ptr(), message.as_ptr()) };
}

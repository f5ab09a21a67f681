//! State that the whole guest shares. Tests that change it are `#[serial]`.

use crate::process::sh;
use nix::{
    errno::Errno,
    kmod::{delete_module, finit_module, DeleteModuleFlags, ModuleInitFlags},
};
use std::{ffi::CString, fs, sync::Once};

#[track_caller]
pub fn write(path: &str, value: &str) {
    fs::write(path, value).unwrap_or_else(|error| panic!("cannot write {path}: {error}"));
}

/// The first number after `key` in a file such as `/proc/meminfo`.
#[track_caller]
pub fn number(path: &str, key: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(key)).expect(key);
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Sets a knob until it is dropped.
pub struct Knob(&'static str, String);

impl Knob {
    pub fn set(path: &'static str, value: &str) -> Self {
        let old = fs::read_to_string(path).unwrap();
        write(path, value);
        Self(path, old)
    }
}

impl Drop for Knob {
    fn drop(&mut self) {
        write(self.0, &self.1);
    }
}

/// Raises this process's limit on open files.
pub fn allow_descriptors(count: u64) {
    use nix::sys::resource::{setrlimit, Resource};
    setrlimit(Resource::RLIMIT_NOFILE, count, count).unwrap();
}

pub fn provide_huge_pages() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| write("/proc/sys/vm/nr_hugepages", "16"));
}

pub fn provide_swap() {
    if !fs::read_to_string("/proc/swaps").unwrap().contains("ram0") {
        sh("{ test -e /dev/ram0 || modprobe brd; } && mkswap /dev/ram0 && swapon /dev/ram0");
    }
}

pub fn rmmod() -> nix::Result<()> {
    delete_module(c"ummunotify", DeleteModuleFlags::O_NONBLOCK)
}

pub fn insmod(parameters: &str) -> nix::Result<()> {
    load("UMMUNOTIFY_KO", parameters)
}

fn load(variable: &str, parameters: &str) -> nix::Result<()> {
    // Only the harness's guest sets these, so no test can load the module anywhere else.
    let file = fs::File::open(std::env::var(variable).expect("not in the test VM")).unwrap();
    finit_module(file, &CString::new(parameters).unwrap(), ModuleInitFlags::empty())
}

/// The module, unloaded or with other parameters, until this is dropped.
pub struct Module(());

impl Module {
    pub fn unloaded() -> Self {
        unload();
        Self(())
    }

    pub fn with(parameters: &str) -> Self {
        let module = Self::unloaded();
        insmod(parameters).unwrap();
        module
    }

    /// One that reports only unmaps.
    pub fn with_a_broken_filter() -> Self {
        let module = Self::unloaded();
        load("BROKEN_KO", "").unwrap();
        module
    }

    /// With a device that only root may open.
    pub fn restricted() -> Self {
        let module = Self::with("");
        // The device manager may still be setting the new node's mode.
        sh("udevadm settle; chmod 600 /dev/ummunotify");
        module
    }
}

/// A dead process's files can be closed a moment after it is reaped.
pub fn unload() {
    assert!(std::env::var_os("UMMUNOTIFY_KO").is_some(), "not in the test VM");
    crate::eventually("rmmod works", || matches!(rmmod(), Ok(()) | Err(Errno::ENOENT)));
}

impl Drop for Module {
    fn drop(&mut self) {
        unload();
        insmod("").unwrap();
    }
}

/// A memory cgroup.
pub struct Cgroup(String);

impl Cgroup {
    pub fn new(name: &str, memory_max: usize) -> Self {
        let path = format!("/sys/fs/cgroup/{name}");
        fs::create_dir_all(&path).unwrap();
        write(&format!("{path}/../cgroup.subtree_control"), "+memory");
        write(&format!("{path}/memory.max"), &memory_max.to_string());
        write(&format!("{path}/memory.swap.max"), "0");
        Self(path)
    }

    pub fn join(&self) {
        write(&format!("{}/cgroup.procs", self.0), "0");
    }

    pub fn number(&self, file: &str, key: &str) -> u64 {
        number(&format!("{}/{file}", self.0), key)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

/// What the kernel logged during `body`.
pub fn kernel_log_of(body: impl FnOnce()) -> Vec<String> {
    use std::{
        io::{Read, Seek, SeekFrom},
        os::unix::fs::OpenOptionsExt,
    };
    let mut options = fs::File::options();
    let mut log = options.read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").unwrap();
    log.seek(SeekFrom::End(0)).unwrap();
    body();
    let mut record = [0; 8192];
    let next = || log.read(&mut record).ok().map(|n| String::from_utf8_lossy(&record[..n]).into());
    std::iter::from_fn(next).collect()
}

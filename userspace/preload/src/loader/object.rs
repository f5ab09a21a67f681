//! The program and its libraries, as they are mapped.

use super::Handle;
use std::{
    ffi::{c_int, c_void, CStr, CString, OsStr},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// The program, or one shared library.
#[derive(Clone)]
pub(crate) struct Object {
    /// The name that the loader knows it by, which is empty for the program.
    name: CString,
    /// From the start of its first segment to the end of its last.
    pub(crate) span: Range<usize>,
}

/// Calls `visit` for each loaded object. None can be unloaded meanwhile.
pub(super) fn each(mut visit: &mut dyn FnMut(&libc::dl_phdr_info, &[libc::Elf64_Phdr])) {
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info, &[libc::Elf64_Phdr]);
        // SAFETY: The loader lends us a description with that many headers, and our own pointer.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (*visit.cast::<Visit<'_>>())(&*info, headers);
        }
        0
    }
    // SAFETY: `call` takes the pointer for what it is.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

impl Object {
    pub(super) fn new(info: &libc::dl_phdr_info, headers: &[libc::Elf64_Phdr]) -> Self {
        let segments = || headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = segments().map(|segment| segment.p_vaddr).min().unwrap_or(0);
        let end = segments().map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0);
        let at = |offset: u64| info.dlpi_addr.wrapping_add(offset) as usize;
        // SAFETY: The loader gives each object a name.
        Self { name: unsafe { CStr::from_ptr(info.dlpi_name) }.into(), span: at(start)..at(end) }
    }

    pub(crate) fn all() -> Vec<Self> {
        let mut all = Vec::new();
        each(&mut |info, headers| all.push(Self::new(info, headers)));
        all
    }

    pub(crate) fn holding(address: usize) -> Option<Self> {
        Self::all().into_iter().find(|object| object.span.contains(&address))
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.span.contains(&(each as *const () as usize))
    }

    /// Keeps it loaded from now on.
    pub(crate) fn open(&self) -> Option<Handle> {
        Handle::open(&self.name, false)
    }

    pub(crate) fn path(&self) -> PathBuf {
        match self.name.to_bytes() {
            [] => std::env::current_exe().unwrap_or_default(),
            name => OsStr::from_bytes(name).into(),
        }
    }

    /// Whether its file's name starts with `prefix`. A Python wheel adds a hash to that name.
    pub(crate) fn is_called(&self, prefix: &str) -> bool {
        let name = Path::new(OsStr::from_bytes(self.name.to_bytes())).file_name();
        name.is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
    }
}

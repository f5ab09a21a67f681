//! The program and its libraries, as they are mapped.

use super::{Handle, Symbol};
use elf::{
    endian::NativeEndian,
    file::Class,
    note::{Note, NoteIterator},
};
use std::{
    ffi::{c_int, c_void, CStr, CString, OsStr},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    slice,
};

/// The program, or one shared library.
#[derive(Clone)]
pub(crate) struct Object {
    /// The name that the loader knows it by, which is empty for the program.
    name: CString,
    /// From the start of its first segment to the end of its last.
    pub(crate) span: Range<usize>,
    /// What the loader has added to the addresses in its file.
    pub(crate) base: usize,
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
            let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (*visit.cast::<Visit<'_>>())(&*info, headers);
        }
        0
    }
    // SAFETY: `call` takes the pointer for what it is.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

fn segments<'a>(
    info: &'a libc::dl_phdr_info,
    headers: &'a [libc::Elf64_Phdr],
) -> impl Iterator<Item = (Range<usize>, u32)> + 'a {
    let at = |offset: u64| info.dlpi_addr.wrapping_add(offset) as usize;
    let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
    loaded.map(move |it| (at(it.p_vaddr)..at(it.p_vaddr + it.p_memsz), it.p_flags))
}

pub(super) fn span(info: &libc::dl_phdr_info, headers: &[libc::Elf64_Phdr]) -> Range<usize> {
    let ranges = segments(info, headers).map(|(range, _)| range);
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

impl Object {
    pub(super) fn new(info: &libc::dl_phdr_info, headers: &[libc::Elf64_Phdr]) -> Self {
        // SAFETY: The loader gives each object a name.
        let name = unsafe { CStr::from_ptr(info.dlpi_name) }.into();
        Self { name, span: span(info, headers), base: info.dlpi_addr as usize }
    }

    pub(crate) fn all() -> Vec<Self> {
        let mut all = Vec::new();
        each(&mut |info, headers| all.push(Self::new(info, headers)));
        all
    }

    pub(crate) fn holding(address: usize) -> Option<Self> {
        let mut found = None;
        each(&mut |info, headers| {
            if span(info, headers).contains(&address) {
                found = Some(Self::new(info, headers));
            }
        });
        found
    }

    /// Whether any object's path holds one of `parts`. It copies nothing.
    pub(crate) fn any_mentions(parts: &[&str]) -> bool {
        let mut found = false;
        each(&mut |info, _| {
            // SAFETY: The loader gives each object a name.
            let name = unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes();
            let holds = |part: &&str| name.windows(part.len()).any(|it| it == part.as_bytes());
            found |= parts.iter().any(holds);
        });
        found
    }

    pub(crate) fn ours() -> Option<Self> {
        Self::holding(each as *const () as usize)
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.span.contains(&(each as *const () as usize))
    }

    /// Whether it was loaded after us, and so comes after us in every search for a symbol.
    pub(crate) fn is_behind_us(&self) -> bool {
        Self::all().iter().skip_while(|it| !it.is_ours()).skip(1).any(|it| it.span == self.span)
    }

    /// Whether its code or its constants hold `text`.
    pub(crate) fn holds(&self, text: &str) -> bool {
        let mut found = false;
        each(&mut |info, headers| {
            let is_constant = |flags: u32| flags & (libc::PF_R | libc::PF_W) == libc::PF_R;
            found |= span(info, headers) == self.span
                && segments(info, headers).filter(|it| is_constant(it.1)).any(|(range, _)| {
                    // SAFETY: The segment is mapped, and readable, and nobody writes to it.
                    let bytes = unsafe { slice::from_raw_parts(range.start as _, range.len()) };
                    memchr::memmem::find(bytes, text.as_bytes()).is_some()
                });
        });
        found
    }

    /// In hexadecimal, if it has one.
    pub(crate) fn build_id(&self) -> Option<String> {
        let mut found = None;
        each(&mut |info, headers| {
            let notes = headers.iter().filter(|header| header.p_type == libc::PT_NOTE);
            for header in notes.filter(|_| span(info, headers) == self.span) {
                let start = self.base.wrapping_add(header.p_vaddr as usize);
                // SAFETY: The notes are within a segment that is mapped, and that nobody writes to.
                let bytes = unsafe { slice::from_raw_parts(start as _, header.p_memsz as usize) };
                let all = NoteIterator::new(NativeEndian, Class::ELF64, header.p_align as _, bytes);
                for note in all {
                    if let Note::GnuBuildId(id) = note {
                        found = Some(hex::encode(id.0));
                    }
                }
            }
        });
        found
    }

    /// Looks in it, and then in what it needs. It stays loaded from now on.
    pub(crate) fn symbol(&self, name: &CStr) -> Option<Symbol> {
        self.open()?.symbol(name)
    }

    /// Whether it, or what it needs, has that version of a symbol.
    pub(crate) fn has_version(&self, name: &CStr, version: &CStr) -> bool {
        self.open().is_some_and(|handle| handle.versioned(name, version).is_some())
    }

    pub(crate) fn is_the_program(&self) -> bool {
        self.name.is_empty()
    }

    /// Whether it has a symbol of that name itself.
    pub(crate) fn defines(&self, name: &CStr) -> bool {
        self.symbol(name).is_some_and(|symbol| self.span.contains(&symbol.address()))
    }

    pub(crate) fn name(&self) -> &CStr {
        &self.name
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

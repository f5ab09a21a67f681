//! The program and its libraries, as they are mapped.

use super::{dynamic::Dynamic, holding_off_forks, Handle, Symbol};
use elf::{
    endian::NativeEndian,
    file::Class,
    note::{Note, NoteIterator},
};
use std::{
    ffi::{c_int, c_void, CStr, CString, OsStr},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    slice,
};
use ummunotify_launch::program::file_name;

/// The program, or one shared library.
#[derive(Clone, PartialEq)]
pub(crate) struct Object {
    /// The name that the loader knows it by, which is empty for the program.
    name: CString,
    /// From its start to the end of its code. Whole libraries can lie between the code and the data of an old
    /// glibc's loader.
    pub(crate) span: Range<usize>,
    /// What the loader has added to the addresses in its file.
    pub(crate) base: usize,
}

/// An object that cannot be unloaded for the moment.
pub(super) struct Loaded<'a> {
    info: &'a libc::dl_phdr_info,
    headers: &'a [libc::Elf64_Phdr],
}

/// Calls `visit` for each loaded object, in order.
pub(super) fn each(mut visit: &mut dyn FnMut(&Loaded<'_>)) {
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: The loader lends us a description with that many headers, and our own pointer.
        unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (*visit.cast::<&mut dyn FnMut(&Loaded<'_>)>())(&Loaded { info, headers });
        }
        0
    }
    // SAFETY: `call` takes the pointer for what it is.
    holding_off_forks(|| unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) });
}

/// How many objects have been unloaded so far.
pub(crate) fn unloads() -> u64 {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: It is the pointer from below.
        unsafe { *count.cast() = (*info).dlpi_subs };
        1
    }
    let mut count = 0u64;
    // SAFETY: `note` takes the pointer for what it is.
    holding_off_forks(|| unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut count).cast()) });
    count
}

impl Loaded<'_> {
    /// The addresses and the header of each segment of that kind.
    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, &libc::Elf64_Phdr)> {
        let at = |offset: u64| self.info.dlpi_addr.wrapping_add(offset) as usize;
        let headers = self.headers.iter().filter(move |header| header.p_type == kind);
        headers.map(move |it| (at(it.p_vaddr)..at(it.p_vaddr + it.p_memsz), it))
    }

    fn span(&self) -> Range<usize> {
        let first = self.segments(libc::PT_LOAD).next().map(|it| it.0).unwrap_or_default();
        let code = self.segments(libc::PT_LOAD).filter(|it| it.1.p_flags & libc::PF_X != 0);
        first.start..code.last().map_or(first.end, |it| it.0.end)
    }

    pub(super) fn object(&self) -> Object {
        // SAFETY: The loader gives each object a name.
        let name = unsafe { CStr::from_ptr(self.info.dlpi_name) }.into();
        Object { name, span: self.span(), base: self.info.dlpi_addr as usize }
    }

    pub(super) fn dynamic(&self) -> Option<Dynamic<'_>> {
        let (section, _) = self.segments(libc::PT_DYNAMIC).next()?;
        // SAFETY: The object is loaded, and this is where its dynamic section is mapped.
        Some(unsafe { Dynamic::new(self.info.dlpi_addr as usize, section.start) })
    }
}

/// What `read` gives for the object that holds `address`.
fn with_object<T>(address: usize, read: impl Fn(&Loaded<'_>) -> Option<T>) -> Option<T> {
    let mut found = None;
    each(&mut |loaded| {
        if loaded.segments(libc::PT_LOAD).any(|it| it.0.contains(&address)) {
            found = read(loaded);
        }
    });
    found
}

fn our_address() -> usize {
    each as *const () as usize
}

impl Object {
    pub(crate) fn all() -> Vec<Self> {
        let mut all = Vec::new();
        each(&mut |loaded| all.push(loaded.object()));
        all
    }

    pub(crate) fn holding(address: usize) -> Option<Self> {
        with_object(address, |loaded| Some(loaded.object()))
    }

    /// The rest of the segment that holds `address`, if that has all of `flags`.
    pub(crate) fn segment_from(address: usize, flags: u32) -> Option<Range<usize>> {
        with_object(address, |loaded| {
            let mut segments = loaded.segments(libc::PT_LOAD);
            let (range, header) = segments.find(|(range, _)| range.contains(&address))?;
            (header.p_flags & flags == flags).then_some(address..range.end)
        })
    }

    /// Each object's own symbol `name`, in the loader's order, and whether that object comes after us.
    pub(crate) fn definitions(name: &CStr, version: Option<&CStr>) -> Vec<(Symbol, bool)> {
        let (mut found, mut is_behind_us) = (Vec::new(), false);
        each(&mut |loaded| {
            let symbol = loaded.dynamic().and_then(|it| Symbol::at(it.find(name, version)?));
            found.extend(symbol.map(|symbol| (symbol, is_behind_us)));
            is_behind_us |= loaded.span().contains(&our_address());
        });
        found
    }

    /// Whether `address` is in a function that has one of these names.
    pub(crate) fn is_in_one_of(address: usize, names: &[&CStr]) -> bool {
        let find = |loaded: &Loaded<'_>| {
            let dynamic = loaded.dynamic()?;
            names
                .iter()
                .filter_map(|name| dynamic.extent(name, None))
                .find(|it| it.contains(&address))
        };
        with_object(address, find).is_some()
    }

    pub(crate) fn ours() -> Option<Self> {
        Self::holding(our_address())
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.span.contains(&our_address())
    }

    /// Whether it was loaded after us, and so comes after us in every search for a symbol.
    pub(crate) fn is_behind_us(&self) -> bool {
        Self::all().iter().skip_while(|it| !it.is_ours()).skip(1).any(|it| it.span == self.span)
    }

    /// Whether its code or its constants hold `text`.
    pub(crate) fn holds(&self, text: &str) -> bool {
        let search = |loaded: &Loaded<'_>| {
            let segments = loaded.segments(libc::PT_LOAD);
            let mut constants =
                segments.filter(|it| it.1.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R);
            constants.find_map(|(range, _)| {
                // SAFETY: The segment is mapped, and readable, and nobody writes to it.
                let bytes = unsafe { slice::from_raw_parts(range.start as _, range.len()) };
                memchr::memmem::find(bytes, text.as_bytes())
            })
        };
        with_object(self.span.start, search).is_some()
    }

    /// In hexadecimal, if it has one.
    pub(crate) fn build_id(&self) -> Option<String> {
        with_object(self.span.start, |loaded| {
            loaded.segments(libc::PT_NOTE).find_map(|(range, header)| {
                // SAFETY: The notes are within a segment that is mapped, and that nobody writes to.
                let bytes = unsafe { slice::from_raw_parts(range.start as _, range.len()) };
                let mut notes =
                    NoteIterator::new(NativeEndian, Class::ELF64, header.p_align as _, bytes);
                notes.find_map(|note| {
                    if let Note::GnuBuildId(id) = note {
                        Some(hex::encode(id.0))
                    } else {
                        None
                    }
                })
            })
        })
    }

    /// Looks only in the object itself, and does not wait for the loader.
    pub(crate) fn own_symbol(&self, name: &CStr) -> Option<Symbol> {
        with_object(self.span.start, |loaded| Symbol::at(loaded.dynamic()?.find(name, None)?))
    }

    /// Looks in it, and then in what it needs. It stays loaded from now on.
    pub(crate) fn symbol(&self, name: &CStr) -> Option<Symbol> {
        self.own_symbol(name)
            .inspect(|_| self.keep_loaded())
            .or_else(|| Handle::of(self)?.symbol(name))
    }

    /// Only the first call for an object waits for the loader.
    pub(crate) fn keep_loaded(&self) {
        static KEPT: boxcar::Vec<usize> = boxcar::Vec::new();
        if KEPT.iter().all(|(_, kept)| *kept != self.span.start) && Handle::of(self).is_some() {
            KEPT.push(self.span.start);
        }
    }

    pub(crate) fn is_the_program(&self) -> bool {
        self.name.is_empty()
    }

    pub(crate) fn name(&self) -> &CStr {
        &self.name
    }

    pub(crate) fn path(&self) -> PathBuf {
        match self.name.to_bytes() {
            [] => std::env::current_exe().unwrap_or_default(),
            name => OsStr::from_bytes(name).into(),
        }
    }

    /// Whether its file's name starts with `prefix`. A Python wheel adds a hash to that name.
    pub(crate) fn is_called(&self, prefix: &str) -> bool {
        file_name(&self.name).starts_with(prefix.as_bytes())
    }
}

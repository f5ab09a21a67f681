//! Reads what a loaded object defines, and where its references are bound.
//!
//! `dlsym` would wait for the loader's lock, which a constructor holds while it may be waiting for us. It
//! would also clear the program's `dlerror`, and is not safe after `vfork`.

use super::{object::each, Object};
use elf::abi::*;
use libc::{Elf64_Rela, Elf64_Sym};
use std::{
    ffi::{c_char, CStr},
    iter::successors,
    ops::Range,
};

/// `struct link_map`
#[repr(C)]
pub(crate) struct Link {
    base: usize,
    name: *const c_char,
    dynamic: usize,
    next: *const Link,
}

impl Link {
    /// The loaded objects, in order, with no lock taken.
    ///
    /// # Safety
    ///
    /// None that the caller comes to may be unloaded meanwhile. Those that were loaded with the program
    /// never are.
    pub(crate) unsafe fn all<'a>() -> impl Iterator<Item = &'a Self> + Clone {
        extern "C" {
            fn ummunotify_first_object() -> *const Link;
        }
        // SAFETY: Our caller promises that.
        unsafe { successors(ummunotify_first_object().as_ref(), |link| link.next.as_ref()) }
    }

    pub(crate) fn name(&self) -> &CStr {
        // SAFETY: The loader gives each object a name.
        unsafe { CStr::from_ptr(self.name) }
    }

    pub(super) fn is_ours(&self) -> bool {
        extern "C" {
            static _DYNAMIC: u8;
        }
        self.dynamic == (&raw const _DYNAMIC).addr()
    }

    pub(super) fn dynamic(&self) -> Dynamic<'_> {
        // SAFETY: The object is loaded for as long as its link is.
        unsafe { Dynamic::new(self.base, self.dynamic) }
    }
}

/// An object's dynamic section.
#[derive(Clone, Copy)]
pub(super) struct Dynamic<'a> {
    base: usize,
    first: &'a [usize; 2],
}

/// `Elf64_Verdef`
#[repr(C)]
struct Version {
    format_and_flags: [u16; 2],
    index: u16,
    count: u16,
    hash: u32,
    names: u32,
    next: u32,
}

impl<'a> Dynamic<'a> {
    /// # Safety
    ///
    /// An object must be loaded at `base`, with its dynamic section at `address`, during `'a`.
    pub(super) unsafe fn new(base: usize, address: usize) -> Self {
        // SAFETY: Our caller promises that.
        Self { base, first: unsafe { &*(address as *const _) } }
    }

    fn value(self, tag: i64) -> Option<usize> {
        // SAFETY: The section is a list of pairs, which ends at `DT_NULL`.
        let entries = (0..).map(|at| unsafe { std::ptr::from_ref(self.first).add(at).read() });
        let mut entries = entries.take_while(|entry| entry[0] != DT_NULL as usize);
        entries.find(|entry| entry[0] == tag as usize).map(|entry| entry[1])
    }

    /// The loader makes most of these absolute, unless the section is read-only.
    fn table<T>(self, tag: i64) -> Option<*const T> {
        self.value(tag).map(|value| if value < self.base { self.base + value } else { value } as _)
    }

    /// The positions in the symbol table at which `name` may be.
    fn candidates(self, name: &CStr) -> Option<Range<usize>> {
        // SAFETY: These are the layouts of the two kinds of hash table.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return Some(0..*self.table::<u32>(DT_HASH)?.add(1) as usize);
            };
            let [buckets, skipped, filter_words] = [0, 1, 2].map(|at| *table.add(at) as usize);
            let (hash, first_bucket) =
                (elf::hash::gnu_hash(name.to_bytes()) as usize, 4 + 2 * filter_words);
            let first = *table.add(first_bucket + hash.checked_rem(buckets)?) as usize;
            let chain = table
                .add(first_bucket + buckets + first.checked_sub(skipped).filter(|_| first != 0)?);
            Some(first..first + 1 + (0..).position(|at| *chain.add(at) & 1 != 0)?)
        }
    }

    /// The address of its own symbol `name`. That must have `version` or none, or with `None` be the default.
    pub(super) fn find(self, name: &CStr, version: Option<&CStr>) -> Option<usize> {
        self.extent(name, version).map(|extent| extent.start)
    }

    /// The same, with its end.
    pub(super) fn extent(self, name: &CStr, version: Option<&CStr>) -> Option<Range<usize>> {
        let (mut candidates, strings) = (self.candidates(name)?, self.table::<c_char>(DT_STRTAB)?);
        let (symbols, versions) =
            (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<u16>(DT_VERSYM));
        // SAFETY: Each position is in both tables, and each offset is one that the loader follows too.
        unsafe {
            let string = |offset: u32| CStr::from_ptr(strings.add(offset as usize));
            let name_of = |index: u16| {
                let next = |it: &*const Version| {
                    ((**it).next != 0).then(|| it.byte_add((**it).next as usize))
                };
                let it =
                    successors(self.table(DT_VERDEF), next).find(|it| (**it).index == index)?;
                Some(string(*it.byte_add((*it).names as usize).cast()))
            };
            let has_version =
                |at: usize| match (versions.map_or(VER_NDX_GLOBAL, |all| *all.add(at)), version) {
                    (VER_NDX_GLOBAL, _) => true,
                    (index, None) => index & VER_NDX_HIDDEN == 0,
                    (index, _) => name_of(index & VER_NDX_VERSION) == version,
                };
            let is_it = |&at: &usize| {
                let symbol = &*symbols.add(at);
                symbol.st_shndx != SHN_UNDEF && string(symbol.st_name) == name && has_version(at)
            };
            let symbol = &*symbols.add(candidates.find(is_it)?);
            let start = self.base.wrapping_add(symbol.st_value as usize);
            Some(start..start + symbol.st_size as usize)
        }
    }

    /// The name and the present target of each relocation against an undefined symbol.
    fn imports(self) -> impl Iterator<Item = (&'a CStr, usize)> {
        let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter();
        let relocations = tables.filter_map(move |(start, size)| {
            let count = self.value(size)? / size_of::<Elf64_Rela>();
            // SAFETY: The dynamic section says that the table is there, and this long.
            Some(unsafe { std::slice::from_raw_parts(self.table::<Elf64_Rela>(start)?, count) })
        });
        let (symbols, strings) =
            (self.table::<Elf64_Sym>(DT_SYMTAB), self.table::<c_char>(DT_STRTAB));
        relocations.flatten().filter_map(move |relocation| {
            let index = Some((relocation.r_info >> 32) as usize).filter(|&index| index != 0)?;
            // SAFETY: The loader has itself used this index, the symbol's name, and the place.
            unsafe {
                let symbol = &*symbols?.add(index);
                let name = strings?.add(symbol.st_name as usize);
                let place = self.base.wrapping_add(relocation.r_offset as usize) as *const usize;
                (symbol.st_shndx == SHN_UNDEF)
                    .then(|| (CStr::from_ptr(name), place.read_unaligned()))
            }
        })
    }
}

/// One object's reference to a function of another.
pub(crate) struct Binding {
    pub(crate) importer: Object,
    pub(crate) name: &'static CStr,
    /// Where its calls go. Until the first, a lazy reference leads into the importer itself.
    pub(crate) target: usize,
}

impl Binding {
    /// Whether its calls are sure to pass us by.
    pub(crate) fn passes_us_by(&self) -> bool {
        !self.importer.span.contains(&self.target)
            && Object::holding(self.target).is_some_and(|it| it.is_behind_us())
    }
}

/// Every reference to one of `names`, from the objects that are `wanted`.
pub(crate) fn bindings(names: &[&'static CStr], wanted: impl Fn(&Object) -> bool) -> Vec<Binding> {
    let mut found = Vec::new();
    each(&mut |loaded| {
        let importer = loaded.object();
        for (import, target) in
            loaded.dynamic().filter(|_| wanted(&importer)).into_iter().flat_map(Dynamic::imports)
        {
            if let Some(name) = names.iter().find(|name| **name == import) {
                found.push(Binding { importer: importer.clone(), name, target });
            }
        }
    });
    found
}

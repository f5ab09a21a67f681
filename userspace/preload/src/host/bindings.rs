//! Reads where the loader has bound each object's calls, which shows those that pass us by.

use super::{object::each, Object};
use std::ffi::CStr;

const DT_NULL: usize = 0;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// One object's reference to a function of another.
pub(crate) struct Binding {
    pub(crate) importer: Object,
    pub(crate) name: &'static CStr,
    /// Where its calls go. Until the first, a lazy reference leads into the importer itself.
    pub(crate) target: usize,
}

/// Every reference to one of `names`, from the objects that are `wanted`.
pub(crate) fn to(names: &[&'static CStr], wanted: impl Fn(&Object) -> bool) -> Vec<Binding> {
    let mut found = Vec::new();
    each(&mut |info, headers| {
        let Some(dynamic) = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC) else {
            return;
        };
        let (base, importer) = (info.dlpi_addr as usize, Object::new(info, headers));
        if !wanted(&importer) {
            return;
        }
        // SAFETY: The object is loaded, and this is where its dynamic section is mapped.
        let imports = unsafe { imports(base, base.wrapping_add(dynamic.p_vaddr as usize)) };
        for (import, target) in imports {
            if let Some(name) = names.iter().find(|name| **name == import) {
                found.push(Binding { importer: importer.clone(), name, target });
            }
        }
    });
    found
}

/// The name and the present target of each relocation against an undefined symbol.
///
/// # Safety
///
/// An object must be loaded at `base`, with its dynamic section at `dynamic`, during `'a`.
unsafe fn imports<'a>(base: usize, dynamic: usize) -> impl Iterator<Item = (&'a CStr, usize)> {
    // SAFETY: The section is a list of pairs, which ends at `DT_NULL`.
    let entry = move |index| unsafe { (dynamic as *const [usize; 2]).add(index).read() };
    let entries = move || (0..).map(entry).take_while(|[tag, _]| *tag != DT_NULL);
    let value = move |wanted| entries().find(|[tag, _]| *tag == wanted).map(|[_, value]| value);
    // The loader makes these absolute, unless the section is read-only.
    let address =
        move |tag| value(tag).map(|value| if value < base { base + value } else { value });
    let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter();
    let relocations = tables.filter_map(move |(start, size)| {
        let count = value(size)? / size_of::<libc::Elf64_Rela>();
        // SAFETY: The dynamic section says that the table is there, and this long.
        Some(unsafe {
            std::slice::from_raw_parts(address(start)? as *const libc::Elf64_Rela, count)
        })
    });
    let (symbols, strings) = (address(DT_SYMTAB), address(DT_STRTAB));
    relocations.flatten().filter_map(move |relocation| {
        let index = Some((relocation.r_info >> 32) as usize).filter(|&index| index != 0)?;
        // SAFETY: The loader has itself used this index, the symbol's name, and the place.
        unsafe {
            let symbol = &*(symbols? as *const libc::Elf64_Sym).add(index);
            let name = (strings? + symbol.st_name as usize) as *const _;
            let place = base.wrapping_add(relocation.r_offset as usize) as *const usize;
            (symbol.st_shndx == 0).then(|| (CStr::from_ptr(name), place.read_unaligned()))
        }
    })
}

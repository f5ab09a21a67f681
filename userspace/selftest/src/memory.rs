//! Each kind of memory that a transport pins.

use crate::calls::*;
use nix::{
    fcntl::{fallocate, FallocateFlags},
    sys::memfd::{memfd_create, MFdFlags},
};
use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::OpenOptionsExt,
};

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)] // See `name`.
pub enum Kind {
    Anonymous,
    Thp,
    Hugetlb,
    HugetlbFile,
    Memfd,
    Tmpfs,
    PrivateFile,
    SystemV,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 8] = [
        Self::Anonymous,
        Self::Thp,
        Self::Hugetlb,
        Self::HugetlbFile,
        Self::Memfd,
        Self::Tmpfs,
        Self::PrivateFile,
        Self::SystemV,
    ];

    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Anonymous => "anonymous",
            Self::Thp => "thp",
            Self::Hugetlb => "hugetlb",
            Self::HugetlbFile => "hugetlbfs",
            Self::Memfd => "memfd",
            Self::Tmpfs => "tmpfs",
            Self::PrivateFile => "private-file",
            Self::SystemV => "system-v",
        }
    }

    /// Whether it comes from the administrator's pool of huge pages.
    pub fn is_hugetlb(self) -> bool {
        matches!(self, Self::Hugetlb | Self::HugetlbFile)
    }
}

/// A huge-page-aligned mapping, with a reserved gap on both sides so that it has no neighbours.
pub struct Mapping {
    /// Its first address.
    pub start: usize,
    /// Its length in bytes.
    pub len: usize,
    /// What it maps, for the kinds that have a file.
    pub file: Option<File>,
    reserved: Range<usize>,
}

impl Mapping {
    /// Address space with nothing usable in it.
    pub fn reserve(len: usize, alignment: usize) -> io::Result<Self> {
        let size = len + 2 * alignment;
        let base = map(0..size, libc::PROT_NONE, ANONYMOUS | libc::MAP_NORESERVE, None)?;
        let start = (base + 1).next_multiple_of(alignment);
        Ok(Self { start, len, file: None, reserved: base..base + size })
    }

    /// Untouched memory of the given kind.
    pub fn new(kind: Kind, len: usize) -> io::Result<Self> {
        let mut mapping = Self::reserve(len, huge_size())?;
        let range = mapping.range();
        // The default size may be far larger.
        let huge_bits = huge_size().ilog2() << libc::MAP_HUGE_SHIFT;
        mapping.file = match kind {
            Kind::Memfd | Kind::PrivateFile => Some(memfd(len, 0)?),
            Kind::HugetlbFile => Some(memfd(len, libc::MFD_HUGETLB | huge_bits)?),
            Kind::Tmpfs => Some(tmpfs_file(len)?),
            _ => None,
        };
        let flags = match kind {
            Kind::Anonymous | Kind::Thp | Kind::SystemV => ANONYMOUS,
            Kind::Hugetlb => ANONYMOUS | libc::MAP_HUGETLB | huge_bits as i32,
            Kind::HugetlbFile | Kind::Memfd | Kind::Tmpfs => libc::MAP_SHARED,
            Kind::PrivateFile => libc::MAP_PRIVATE,
        };
        match map(range.clone(), READ_WRITE, flags | libc::MAP_FIXED, mapping.file.as_ref()) {
            Err(nix::Error::ENOMEM) if kind.is_hugetlb() => {
                return Err(io::Error::other("no huge page is free (vm.nr_hugepages)"));
            }
            mapped => mapped?,
        };
        match kind {
            // This fails only where there are no huge pages to avoid.
            Kind::Anonymous => _ = advise(range, libc::MADV_NOHUGEPAGE),
            Kind::Thp => ask_for_huge_pages(range)?,
            Kind::SystemV => attach_segment(range)?,
            _ => {}
        }
        Ok(mapping)
    }

    /// All of its addresses.
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The addresses of the pages with these numbers.
    pub fn span(&self, pages: Range<usize>) -> Range<usize> {
        self.start + pages.start * page_size()..self.start + pages.end * page_size()
    }

    /// The addresses of one page.
    pub fn page(&self, number: usize) -> Range<usize> {
        self.span(number..number + 1)
    }

    /// Writes zero to each page.
    pub fn populate(&self) {
        self.range().step_by(page_size()).for_each(|page| store(page, 0));
    }

    fn file(&self) -> io::Result<&File> {
        self.file.as_ref().ok_or_else(|| io::Error::other("this kind of memory has no file"))
    }

    /// Cuts the file to nothing, and gives it its length back.
    pub fn truncate_and_regrow(&self) -> io::Result<()> {
        self.file()?.set_len(0)?;
        self.file()?.set_len(self.len as u64)
    }

    /// Punches out all of the file.
    pub fn punch(&self) -> io::Result<()> {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(self.file()?, flags, 0, self.len as i64)?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _ = unmap(self.reserved.clone());
    }
}

fn ask_for_huge_pages(range: Range<usize>) -> io::Result<()> {
    advise(range, libc::MADV_HUGEPAGE)?;
    if fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")?.contains("[never]") {
        return Err(io::Error::other("transparent huge pages are turned off"));
    }
    Ok(())
}

/// A file of `len` bytes from `memfd_create`.
pub fn memfd(len: usize, flags: u32) -> io::Result<File> {
    let flags = MFdFlags::from_bits_retain(flags) | MFdFlags::MFD_CLOEXEC;
    let file = File::from(memfd_create(c"ummunotify-selftest", flags)?);
    file.set_len(len as u64).map(|()| file)
}

fn tmpfs_file(len: usize) -> io::Result<File> {
    let file =
        File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open("/dev/shm")?;
    file.set_len(len as u64).map(|()| file)
}

//! What a program would do with the preload.
//!
//! The preload asks this on the way to `exec`, so nothing here allocates.

use elf::{
    abi::{EI_NIDENT, PT_INTERP},
    endian::AnyEndian,
    file::{parse_ident, Class, FileHeader},
    section::{SectionHeader, SectionHeaderTable},
    segment::SegmentTable,
};
use memchr::memmem;
use nix::{
    fcntl::{fcntl, open, FcntlArg, OFlag},
    sys::{
        stat::{stat, Mode},
        uio::pread,
    },
    unistd::{getgid, getuid},
};
use std::{
    ffi::CStr,
    io::Write,
    mem::ManuallyDrop,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
};

/// The kernel follows no more scripts to their interpreters.
const MOST_SCRIPTS: usize = 5;

const MACHINE: u16 =
    if cfg!(target_arch = "aarch64") { elf::abi::EM_AARCH64 } else { elf::abi::EM_X86_64 };

/// What becomes of the preload in a program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reception {
    /// It is loaded, or the program cannot start anyway.
    Loads,
    /// It is passed over in silence. This says why, and what to do about it.
    Ignores(&'static str),
    /// The loader would complain, or refuse to start the program. This says why, and what to do.
    Refuses(&'static str),
    /// It starts a container, and would hand the preload's path to an image that lacks the file.
    PassesOn,
}

impl Reception {
    /// What the program at `path` would do.
    pub fn of(path: &CStr) -> Self {
        if starts_containers(path) {
            return Self::PassesOn;
        }
        let mut name = [0; 256];
        let mut path = path;
        for _ in 0..MOST_SCRIPTS {
            let mut head = [0; 256];
            let file = open_to_read(path);
            let head = file.as_ref().map_or(&[][..], |file| read_at(file, 0, &mut head));
            let Some(line) = head.strip_prefix(b"#!") else {
                let is_loader =
                    file_name(path).starts_with(b"ld") && file_name(path).contains(&b'.');
                let of_file = file.and_then(|file| of_elf(&file, head, is_loader));
                return of_file.or_else(|| gains_privilege(path)).unwrap_or(Self::Loads);
            };
            let word = line.split(u8::is_ascii_whitespace).find(|word| !word.is_empty());
            let word = word.unwrap_or_default();
            name.fill(0);
            name[..word.len()].copy_from_slice(word);
            path = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        }
        Self::Loads
    }

    /// Why the preload is not loaded, if it is not.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self::Loads | Self::PassesOn => None,
            Self::Ignores(reason) | Self::Refuses(reason) => Some(reason),
        }
    }

    /// Whether the program may have the preload in its environment.
    pub fn is_harmless(self) -> bool {
        matches!(self, Self::Loads | Self::Ignores(_))
    }
}

/// Whether it is Apptainer or Charliecloud, by its name.
pub fn starts_containers(path: &CStr) -> bool {
    matches!(file_name(path), b"apptainer" | b"singularity" | b"ch-run")
}

/// The last part of `path`.
pub fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// A file that is open for reading.
struct File(ManuallyDrop<OwnedFd>);

impl Drop for File {
    /// Closing any descriptor of a file would end this process's `fcntl` locks on it. So that of a locked
    /// file stays open until `exec`.
    fn drop(&mut self) {
        let l_type = libc::F_WRLCK as _;
        let mut lock = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        let _ = fcntl(&*self.0, FcntlArg::F_OFD_GETLK(&mut lock));
        if lock.l_pid <= 0 {
            // SAFETY: It is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

/// A path may name a pipe, on which neither call may wait.
fn open_to_read(path: &CStr) -> Option<File> {
    let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    open(path, flags, Mode::empty()).ok().map(|fd| File(ManuallyDrop::new(fd)))
}

fn read_at<'a>(file: &File, offset: u64, buffer: &'a mut [u8]) -> &'a [u8] {
    let len = pread(&*file.0, buffer, offset as i64).unwrap_or(0);
    &buffer[..len]
}

fn gains_privilege(path: &CStr) -> Option<Reception> {
    let about = stat(path).ok()?;
    let gains_user = about.st_mode & libc::S_ISUID != 0 && about.st_uid != getuid().as_raw();
    let gains_group = about.st_mode & libc::S_ISGID != 0 && about.st_gid != getgid().as_raw();
    if gains_user || gains_group {
        return Some(Reception::Ignores(
            "it is set-user-ID or set-group-ID, so the loader ignores preloads: run a copy without \
             that bit",
        ));
    }
    let attribute = c"security.capability".as_ptr();
    // SAFETY: Both are strings, and with a size of 0 it only returns the length.
    let has_capability = || unsafe { libc::getxattr(path.as_ptr(), attribute, ptr::null_mut(), 0) };
    (!getuid().is_root() && has_capability() > 0).then_some(Reception::Ignores(
        "it has a file capability, so the loader ignores preloads: remove that with `setcap -r`, \
         and raise the memlock limit instead",
    ))
}

/// The header of the program that starts with `head`, and its loader if it names one.
fn parse(
    file: &File,
    head: &[u8],
    buffer: &mut [u8],
) -> Option<(FileHeader<AnyEndian>, Option<File>)> {
    let ident = parse_ident::<AnyEndian>(head.get(..EI_NIDENT)?).ok()?;
    let header = FileHeader::parse_tail(ident, &head[EI_NIDENT..]).ok()?;
    let table = read_at(file, header.e_phoff, buffer);
    let segments = SegmentTable::new(header.endianness, header.class, table);
    let loader = segments.iter().take(header.e_phnum.into()).find(|it| it.p_type == PT_INTERP);
    let Some(loader) = loader else { return Some((header, None)) };
    let path = CStr::from_bytes_until_nul(read_at(file, loader.p_offset, buffer));
    Some((header, Some(open_to_read(path.ok()?)?)))
}

/// Returns `None` if nothing in the file stands in the way.
fn of_elf(file: &File, head: &[u8], is_loader: bool) -> Option<Reception> {
    let mut buffer = [0; 2048];
    let (header, loader) = parse(file, head, &mut buffer)?;
    let Some(loader) = loader.as_ref().or(is_loader.then_some(file)) else {
        return Some(Reception::Ignores(
            "it is linked statically, so nothing can be preloaded: link it dynamically",
        ));
    };
    if header.class != Class::ELF64 || header.e_machine != MACHINE {
        return Some(Reception::Refuses(
            "it is a 32-bit program, or one for another processor: build it for this one",
        ));
    }
    (!can_load_us(loader, &mut buffer)).then_some(Reception::Refuses(
        "its C library is not glibc, or is older than the one that the preload was built for: use a newer one",
    ))
}

/// The packages are built for glibc 2.28, and say so in this variable.
const IS_BUILT_FOR_OLD_GLIBC: bool = option_env!("UMMUNOTIFY_OLD_GLIBC").is_some();

/// Its first bytes hold its build ID.
fn has_loaded_this_process(loader: &File, buffer: &mut [u8; 2048]) -> bool {
    // SAFETY: It is null, or the address of the loader's first page.
    let ours = unsafe { (libc::getauxval(libc::AT_BASE) as *const [u8; 1024]).as_ref() };
    ours.is_some_and(|ours| read_at(loader, 0, buffer).starts_with(ours))
}

/// From 2.34, glibc's loader names that version in its first pages. Before, its file is `ld-2.N.so`,
/// unless an image has copied it.
fn can_load_us(loader: &File, buffer: &mut [u8; 2048]) -> bool {
    let mut mentions =
        |step: u64| memmem::find(read_at(loader, step * 2000, buffer), b"GLIBC_2.34\0").is_some();
    if (0..8).any(&mut mentions) || has_loaded_this_process(loader, buffer) {
        return true;
    }
    // SAFETY: It returns a static string.
    let ours = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    let ours = ours.to_str().ok().and_then(ummunotify_stacks::series_of);
    let oldest = if IS_BUILT_FOR_OLD_GLIBC { Some((2, 28)) } else { ours };
    let mut link = [0; 32];
    let _ = write!(&mut link[..31], "/proc/self/fd/{}", loader.0.as_raw_fd());
    // SAFETY: The link's name ends with a NUL, and the buffer has that length.
    let len =
        unsafe { libc::readlink(link.as_ptr().cast(), buffer.as_mut_ptr().cast(), buffer.len()) };
    let path = std::str::from_utf8(&buffer[..len.max(0) as usize]).unwrap_or_default();
    path.rsplit_once("/ld-").and_then(|(_, version)| ummunotify_stacks::series_of(version))
        >= oldest
}

/// Whether the program at `path` names MPI or a transport, as one does that links against either.
///
/// It searches the names of the program's imports, and the end of its constants, where the linker puts
/// those of libraries. So a large file takes no longer than a small one.
pub fn may_use_a_transport(path: &CStr) -> bool {
    const NAMES: [&str; 6] = ["MPI_Init", "libmpi", "libucp", "ucp_rcache", "libfabric", "ibverbs"];
    const MOST_BYTES: u64 = 1 << 20;
    const STEP: usize = 8176;
    let Some(file) = open_to_read(path) else { return false };
    let (mut table, mut buffer) = ([0; 8192], [0; STEP + 16]);
    let Some((header, _)) = parse(&file, read_at(&file, 0, &mut [0; 64]), &mut buffer) else {
        return false;
    };
    let table = read_at(&file, header.e_shoff, &mut table);
    let sections = SectionHeaderTable::new(header.endianness, header.class, table);
    let names = sections.get(header.e_shstrndx.into()).map_or(0, |names| names.sh_offset);
    let has_strings = |section: &SectionHeader| {
        let at = names.saturating_add(section.sh_name.into());
        matches!(read_at(&file, at, &mut [0; 8]), b".rodata\0" | b".dynstr\0")
    };
    let mut holds_one = |offset| {
        let bytes = read_at(&file, offset, &mut buffer);
        NAMES.iter().any(|name| memmem::find(bytes, name.as_bytes()).is_some())
    };
    sections.iter().take(header.e_shnum.into()).filter(has_strings).any(|section| {
        let end = section.sh_offset.saturating_add(section.sh_size);
        (end - section.sh_size.min(MOST_BYTES)..end).step_by(STEP).any(&mut holds_one)
    })
}

// SPDX-License-Identifier: GPL-2.0

//! A misc device with a mode, `poll`, `fasync` and a fault handler, which `MiscDevice` lacks.
//!
//! C headers: `include/linux/miscdevice.h`, `include/linux/fs.h`

use super::{notifier::wait_for_subscriptions, Arc};
use crate::{
    quota::Quotas,
    sys::{self, opened::Opened, user::Writer},
};
use kernel::{
    bindings, container_of,
    error::to_result,
    ffi::{c_char, c_int, c_long, c_uint, c_ulong},
    fs::file::flags,
    mm::virt::{VmaNew, VmaRef},
    page::PAGE_SHIFT,
    prelude::*,
    seq_file::SeqFile,
    seq_print,
    types::Opaque,
};

#[allow(improper_ctypes)] // Only its address is used.
extern "C" {
    // The `kernel` crate's constant way to name this differs between Linux 7.2 and 7.3.
    static __this_module: Opaque<bindings::module>;
}

/// Keeps `/dev/NAME` registered.
///
/// # Invariants
///
/// `misc` is registered.
#[pin_data(PinnedDrop)]
pub(super) struct Registration {
    /// It comes first, since `open` can run as soon as `misc` is registered.
    quotas: Arc<Quotas>,
    #[pin]
    misc: Opaque<bindings::miscdevice>,
}

// SAFETY: Any thread may deregister a misc device.
unsafe impl Send for Registration {}
// SAFETY: A shared reference offers no operations.
unsafe impl Sync for Registration {}

impl Registration {
    pub(super) fn new(
        name: &'static CStr,
        mode: u16,
        quotas: Arc<Quotas>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            quotas,
            misc <- Opaque::try_ffi_init(move |slot: *mut bindings::miscdevice| {
                let misc = bindings::miscdevice {
                    minor: bindings::MISC_DYNAMIC_MINOR as c_int,
                    name: name.as_char_ptr(),
                    fops: Operations::FILE,
                    mode,
                    ..pin_init::zeroed()
                };
                // SAFETY: `slot` is valid for writes.
                unsafe { slot.write(misc) };
                // SAFETY: It is initialised and pinned, and our destructor deregisters it.
                to_result(unsafe { bindings::misc_register(slot) })
            }),
        })
    }
}

#[pinned_drop]
impl PinnedDrop for Registration {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { bindings::misc_deregister(self.misc.get()) };
        wait_for_subscriptions();
    }
}

/// The C entry points. Only the VFS calls them, and it keeps each argument valid during the call.
/// Every one but `open` gets a file that our `open` accepted, and that has not been released.
struct Operations;

#[allow(clippy::missing_safety_doc)] // The type says who may call them.
impl Operations {
    const FILE: &'static bindings::file_operations = &bindings::file_operations {
        owner: (&raw const __this_module).cast_mut().cast(),
        open: Some(Self::open),
        flush: Some(Self::flush),
        release: Some(Self::release),
        unlocked_ioctl: Some(Self::ioctl),
        #[cfg(CONFIG_COMPAT)]
        compat_ioctl: bindings::compat_ptr_ioctl,
        read: Some(Self::read),
        poll: Some(Self::poll),
        fasync: Some(Self::fasync),
        mmap: Some(Self::mmap),
        show_fdinfo: Some(Self::show_fdinfo),
        ..pin_init::zeroed()
    };

    const MAPPING: &'static bindings::vm_operations_struct = &bindings::vm_operations_struct {
        fault: Some(Self::fault),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// `file` must come from our `open`, and not be released during `'a`.
    unsafe fn opened<'a>(file: *mut bindings::file) -> &'a Opened {
        // SAFETY: `open` stored a boxed `Opened` there, and only `release` frees it.
        unsafe { &*(*file).private_data.cast() }
    }

    /// # Safety
    ///
    /// `file` must be valid.
    unsafe fn flags(file: *mut bindings::file) -> u32 {
        // SAFETY: `file` is valid, and the reference does not outlive this call.
        unsafe { kernel::fs::LocalFile::from_raw_file(file) }.flags()
    }

    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: The VFS keeps `file` valid.
        let is_read_only = unsafe { Self::flags(file) } & flags::O_ACCMODE == flags::O_RDONLY;
        // SAFETY: `misc_open` has stored our `miscdevice` there, and keeps it registered meanwhile.
        let quotas = unsafe {
            let misc = Opaque::<bindings::miscdevice>::cast_from((*file).private_data.cast());
            &(*container_of!(misc, Registration, misc)).quotas
        };
        let opened = Opened::new(quotas, is_read_only).map(|opened| {
            // SAFETY: The VFS keeps `file` valid, and nobody else has it yet.
            unsafe { (*file).private_data = KBox::into_raw(opened).cast() };
            // SAFETY: The VFS keeps both valid. The call always succeeds.
            unsafe { bindings::stream_open(inode, file) };
            0
        });
        sys::Error::status(opened) as c_int
    }

    unsafe extern "C" fn flush(file: *mut bindings::file, _owner: bindings::fl_owner_t) -> c_int {
        // SAFETY: The file is ours, and the VFS holds it open.
        unsafe { Self::opened(file) }.file.flush();
        0
    }

    unsafe extern "C" fn release(_inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `open` stored a boxed `Opened` there, and this is the file's last use.
        drop(unsafe { KBox::<Opened>::from_raw((*file).private_data.cast()) });
        0
    }

    unsafe extern "C" fn ioctl(file: *mut bindings::file, command: c_uint, arg: c_ulong) -> c_long {
        // SAFETY: The file is ours, and the VFS holds it open.
        let opened = unsafe { Self::opened(file) };
        sys::Error::status(opened.file.ioctl(command, arg).map(|()| 0))
    }

    unsafe extern "C" fn read(
        file: *mut bindings::file,
        buffer: *mut c_char,
        len: usize,
        _position: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: The file is ours, and the VFS holds it open.
        let (opened, flags) = unsafe { (Self::opened(file), Self::flags(file)) };
        let out = Writer::new(buffer.addr(), len);
        sys::Error::status(opened.file.read(out, flags & flags::O_NONBLOCK == 0))
    }

    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        table: *mut bindings::poll_table_struct,
    ) -> bindings::__poll_t {
        // SAFETY: The file is ours, and the VFS holds it open.
        let opened = unsafe { Self::opened(file) };
        // SAFETY: `opened` holds the queue until `release`, and pollers leave it before that.
        unsafe { bindings::poll_wait(file, opened.counter.readers.raw(), table) };
        if opened.file.is_readable() {
            bindings::POLLIN | bindings::POLLRDNORM
        } else {
            0
        }
    }

    unsafe extern "C" fn fasync(fd: c_int, file: *mut bindings::file, on: c_int) -> c_int {
        // SAFETY: The file is ours, and the VFS holds it open.
        let list = unsafe { Self::opened(file) }.counter.fasync.get();
        // SAFETY: `list` is a fasync list, and the VFS takes the file off it before `release`.
        unsafe { bindings::fasync_helper(fd, file, on, list) }
    }

    unsafe extern "C" fn mmap(
        file: *mut bindings::file,
        raw: *mut bindings::vm_area_struct,
    ) -> c_int {
        // SAFETY: The file is ours, and the VMA is still being set up, so it is ours too.
        let (opened, vma, offset) =
            unsafe { (Self::opened(file), VmaNew::from_raw(raw), (*raw).vm_pgoff) };
        let pages = vma.end().wrapping_sub(vma.start()) >> PAGE_SHIFT;
        // For a read-only file, `MAP_SHARED` sets only this. In Linux 7.2 the `kernel` crate's
        // `MAYSHARE` has the value of `VM_MAYEXEC`.
        let is_shared = vma.flags() & (1 << bindings::VMA_MAYSHARE_BIT) != 0;
        let allowed = opened.file.check_mmap(offset, pages, is_shared);
        let mapped = allowed.and_then(|()| {
            vma.try_clear_maywrite().or(Err(sys::Error::EINVAL))?;
            vma.set_dontexpand();
            vma.set_mixedmap();
            // SAFETY: `raw` is valid, and ours until we return.
            unsafe { (*raw).vm_ops = Self::MAPPING };
            Ok(0)
        });
        sys::Error::status(mapped) as c_int
    }

    /// Mapping the page on demand is what lets it survive `MADV_DONTNEED`.
    unsafe extern "C" fn fault(fault: *mut bindings::vm_fault) -> bindings::vm_fault_t {
        // SAFETY: The kernel keeps `fault` valid.
        let raw = unsafe { (*fault).__bindgen_anon_1.vma };
        // SAFETY: A fault holds its VMA's lock, and the VMA holds the file that `mmap` saw.
        let (opened, vma) = unsafe { (Self::opened((*raw).vm_file), VmaRef::from_raw(raw)) };
        let Some(vma) = vma.as_mixedmap_vma() else {
            return bindings::vm_fault_reason_VM_FAULT_SIGBUS;
        };
        match vma.vm_insert_page(vma.start(), &opened.counter.page) {
            Err(error) if error == ENOMEM => bindings::vm_fault_reason_VM_FAULT_OOM,
            // `EBUSY` means that another thread's fault mapped it first.
            Err(error) if error != EBUSY => bindings::vm_fault_reason_VM_FAULT_SIGBUS,
            _ => bindings::vm_fault_reason_VM_FAULT_NOPAGE,
        }
    }

    unsafe extern "C" fn show_fdinfo(out: *mut bindings::seq_file, file: *mut bindings::file) {
        // SAFETY: The file is ours, and procfs holds it open and lends us `out`.
        let (opened, out) = unsafe { (Self::opened(file), SeqFile::from_raw(out)) };
        let show = |key: &CStr, value| seq_print!(out, "ummunotify-{}:\t{}\n", key, value);
        opened.file.fdinfo(show);
    }
}

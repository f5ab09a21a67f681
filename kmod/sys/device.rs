// SPDX-License-Identifier: GPL-2.0

//! A misc device with a mode, `poll`, `fasync` and a fault handler, which `MiscDevice` lacks.
//!
//! C headers: `include/linux/miscdevice.h`, `include/linux/fs.h`

use super::{
    counter::CounterPage,
    wait::{Sleep, WaitQueue},
};
use core::{marker::PhantomData, ptr};
use kernel::{
    bindings,
    error::{from_result, to_result},
    ffi::{c_char, c_int, c_long, c_uint, c_ulong},
    mm::virt::{VmaNew, VmaRef},
    prelude::*,
    seq_file::SeqFile,
    types::{ForeignOwnable, Opaque},
    uaccess::{UserPtr, UserSlice, UserSliceWriter},
};

#[allow(improper_ctypes)] // Only its address is used.
extern "C" {
    // The `kernel` crate's constant way to name this differs between Linux 7.2 and 7.3.
    static __this_module: Opaque<bindings::module>;
}

/// One open file of the device. It is dropped when its last descriptor and mapping have gone.
pub(crate) trait Device: Send + Sync + Sized + 'static {
    fn open(flags: u32) -> Result<Pin<KBox<Self>>>;
    /// 32-bit callers come here too, so arguments must be pointers to data of one layout.
    fn ioctl(&self, command: u32, arg: UserPtr) -> Result;
    fn read(&self, out: UserSliceWriter, flags: u32) -> Result<usize>;
    /// Allows or refuses a read-only mapping of [`Self::counter`].
    fn check_mmap(&self, vma: &VmaNew, page_offset: usize) -> Result;
    fn counter(&self) -> &CounterPage;
    fn readers(&self) -> &Readers;
    fn is_readable(&self) -> bool;
    fn show_fdinfo(&self, out: &SeqFile);
}

/// Those who wait for a file to become readable: in `read`, in `poll`, or for SIGIO.
///
/// # Invariants
///
/// `fasync` is a list head that only `fasync_helper` changes.
#[pin_data]
pub(crate) struct Readers {
    #[pin]
    queue: WaitQueue,
    #[pin]
    fasync: Opaque<*mut bindings::fasync_struct>,
}

// SAFETY: The fasync list belongs to no thread.
unsafe impl Send for Readers {}
// SAFETY: The fasync functions do their own locking.
unsafe impl Sync for Readers {}

impl Readers {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            queue <- WaitQueue::new(c"ummunotify readers", kernel::static_lock_class!()),
            fasync: Opaque::new(ptr::null_mut()),
        })
    }

    /// Sleeps, interruptibly, until `readable` returns true.
    pub(crate) fn wait_until(&self, readable: impl Fn() -> bool) -> Result {
        self.queue.wait_until(Sleep::Interruptible, readable)
    }

    /// Wakes those in `read` and `poll`. Never sleeps.
    #[inline]
    pub(crate) fn wake_waiters(&self) {
        self.queue.wake_all();
    }

    /// Wakes those, and sends SIGIO. Never sleeps.
    #[inline]
    pub(crate) fn wake(&self) {
        self.wake_waiters();
        let (signal, band) = (bindings::SIGIO as c_int, bindings::POLL_IN as c_int);
        // SAFETY: It is a fasync list, by the type invariant.
        unsafe { bindings::kill_fasync(self.fasync.get(), signal, band) };
    }
}

/// Keeps `/dev/NAME` registered.
///
/// # Invariants
///
/// `misc` is registered.
#[pin_data(PinnedDrop)]
pub(crate) struct Registration<T> {
    #[pin]
    misc: Opaque<bindings::miscdevice>,
    device: PhantomData<T>,
}

// SAFETY: Any thread may deregister a misc device.
unsafe impl<T> Send for Registration<T> {}
// SAFETY: A shared reference offers no operations.
unsafe impl<T> Sync for Registration<T> {}

impl<T: Device> Registration<T> {
    pub(crate) fn new(name: &'static CStr, mode: u16) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            misc <- Opaque::try_ffi_init(move |slot: *mut bindings::miscdevice| {
                let misc = bindings::miscdevice {
                    minor: bindings::MISC_DYNAMIC_MINOR as c_int,
                    name: name.as_char_ptr(),
                    fops: Operations::<T>::FILE,
                    mode,
                    ..pin_init::zeroed()
                };
                // SAFETY: `slot` is valid for writes.
                unsafe { slot.write(misc) };
                // SAFETY: It is initialised and pinned, and our destructor deregisters it.
                to_result(unsafe { bindings::misc_register(slot) })
            }),
            device: PhantomData,
        })
    }
}

#[pinned_drop]
impl<T> PinnedDrop for Registration<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { bindings::misc_deregister(self.misc.get()) };
    }
}

/// The C entry points. Only the kernel calls them, with valid arguments and a file that our
/// `open` accepted: each block below rests on that contract.
struct Operations<T>(PhantomData<T>);

#[allow(clippy::missing_safety_doc)] // The type states the one contract.
impl<T: Device> Operations<T> {
    const FILE: &'static bindings::file_operations = &bindings::file_operations {
        owner: (&raw const __this_module).cast_mut().cast(),
        open: Some(Self::open),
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
    unsafe fn device<'a>(file: *mut bindings::file) -> &'a T {
        // SAFETY: `open` stored a boxed `T` there, and only `release` frees it.
        unsafe { Pin::<KBox<T>>::borrow((*file).private_data) }.get_ref()
    }

    /// # Safety
    ///
    /// `file` must be valid.
    unsafe fn flags(file: *mut bindings::file) -> u32 {
        // SAFETY: `file` is valid, and the reference does not outlive this call.
        unsafe { kernel::fs::LocalFile::from_raw_file(file) }.flags()
    }

    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        from_result(|| {
            // SAFETY: By the contract.
            let device = T::open(unsafe { Self::flags(file) })?;
            // SAFETY: By the contract, and nobody else has the file yet.
            unsafe { (*file).private_data = device.into_foreign() };
            // SAFETY: By the contract. It always succeeds.
            Ok(unsafe { bindings::stream_open(inode, file) })
        })
    }

    unsafe extern "C" fn release(_inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `open` stored a boxed `T` there, and this is the file's last use.
        drop(unsafe { Pin::<KBox<T>>::from_foreign((*file).private_data) });
        0
    }

    unsafe extern "C" fn ioctl(file: *mut bindings::file, command: c_uint, arg: c_ulong) -> c_long {
        // SAFETY: By the contract.
        let device = unsafe { Self::device(file) };
        from_result(|| device.ioctl(command, UserPtr::from_addr(arg)).map(|()| 0))
    }

    unsafe extern "C" fn read(
        file: *mut bindings::file,
        buffer: *mut c_char,
        len: usize,
        _position: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: By the contract.
        let (device, flags) = unsafe { (Self::device(file), Self::flags(file)) };
        let out = UserSlice::new(UserPtr::from_ptr(buffer.cast()), len).writer();
        // The VFS caps `len`, and so the result, below `isize::MAX`.
        from_result(|| device.read(out, flags).map(|copied| copied as isize))
    }

    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        table: *mut bindings::poll_table_struct,
    ) -> bindings::__poll_t {
        // SAFETY: By the contract.
        let device = unsafe { Self::device(file) };
        // SAFETY: By the contract. The queue lives as long as the device, and pollers leave it
        // before the file is released.
        unsafe { bindings::poll_wait(file, device.readers().queue.raw(), table) };
        if device.is_readable() {
            bindings::POLLIN | bindings::POLLRDNORM
        } else {
            0
        }
    }

    unsafe extern "C" fn fasync(fd: c_int, file: *mut bindings::file, on: c_int) -> c_int {
        // SAFETY: By the contract.
        let list = unsafe { Self::device(file) }.readers().fasync.get();
        // SAFETY: `list` is a fasync list, and the VFS takes the file off it before `release`.
        unsafe { bindings::fasync_helper(fd, file, on, list) }
    }

    unsafe extern "C" fn mmap(
        file: *mut bindings::file,
        raw: *mut bindings::vm_area_struct,
    ) -> c_int {
        // SAFETY: By the contract, which gives `mmap` a VMA that is still being set up.
        let (device, vma) = unsafe { (Self::device(file), VmaNew::from_raw(raw)) };
        from_result(|| {
            // SAFETY: `raw` is valid, and ours until we return.
            device.check_mmap(vma, unsafe { (*raw).vm_pgoff })?;
            vma.try_clear_maywrite()?;
            vma.set_dontexpand();
            vma.set_mixedmap();
            // SAFETY: `raw` is valid, and ours until we return.
            unsafe { (*raw).vm_ops = Self::MAPPING };
            Ok(0)
        })
    }

    /// Mapping the page on demand is what lets it survive `MADV_DONTNEED`.
    unsafe extern "C" fn fault(fault: *mut bindings::vm_fault) -> bindings::vm_fault_t {
        // SAFETY: By the contract.
        let raw = unsafe { (*fault).__bindgen_anon_1.vma };
        // SAFETY: A fault holds its VMA's lock, and the VMA holds the file that `mmap` saw.
        let (device, vma) = unsafe { (Self::device((*raw).vm_file), VmaRef::from_raw(raw)) };
        let Some(vma) = vma.as_mixedmap_vma() else {
            return bindings::vm_fault_reason_VM_FAULT_SIGBUS;
        };
        match vma.vm_insert_page(vma.start(), device.counter().page()) {
            Err(error) if error == ENOMEM => bindings::vm_fault_reason_VM_FAULT_OOM,
            // `EBUSY` means that another thread's fault mapped it first.
            Err(error) if error != EBUSY => bindings::vm_fault_reason_VM_FAULT_SIGBUS,
            _ => bindings::vm_fault_reason_VM_FAULT_NOPAGE,
        }
    }

    unsafe extern "C" fn show_fdinfo(out: *mut bindings::seq_file, file: *mut bindings::file) {
        // SAFETY: By the contract.
        let (device, out) = unsafe { (Self::device(file), SeqFile::from_raw(out)) };
        device.show_fdinfo(out);
    }
}

//! The calls of `/dev/ummunotify`, one for one.

use crate::{
    descriptor::Descriptor,
    memory::Mapped,
    sync::atomic::{AtomicU64, Ordering::*},
    Error, Result,
};
use nix::errno::Errno;
use std::{
    fs::File,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
        unix::fs::OpenOptionsExt,
    },
};
use ummunotify_uapi as uapi;

/// Where the module serves its device.
pub const DEVICE_PATH: &str = "/dev/ummunotify";

/// What a monitor needs.
const FEATURES: u32 = uapi::FEATURE_REASONS
    | uapi::FEATURE_ONE_SHOT
    | uapi::FEATURE_ORDINARY
    | uapi::FEATURE_REPLACE
    | uapi::FEATURE_CLOSES
    | uapi::FEATURE_CERTAIN
    | uapi::FEATURE_CAUSE
    | uapi::FEATURE_SIGNAL
    | uapi::FEATURE_IDENTIFY
    | uapi::FEATURE_PRIVATE_FRAMES;

/// What a call gives if the descriptor is no longer the device's.
pub(super) const LOST: Errno = Errno::ESTALE;

/// What a monitor needs of the device.
///
/// # Safety
///
/// The counter must stay at one address, and valid, until the value is dropped.
pub(crate) unsafe trait Device: AsFd + Send + Sync {
    fn counter(&self) -> &AtomicU64;
    fn is_simulated(&self) -> bool;
    /// Whether other code has closed its descriptor.
    fn is_lost(&self) -> bool {
        false
    }
    /// Takes a new file in place of that one. The counter stays where it is, and starts again.
    fn reopen(&self) -> Result<()> {
        Err(Error::DescriptorLost)
    }
    fn register(&self, region: uapi::RegisterIoctl) -> nix::Result<()>;
    fn replace(&self, both: uapi::ReplaceIoctl) -> nix::Result<()>;
    fn unregister(&self, cookie: u64) -> nix::Result<()>;
    /// Fills in the ids of at most 512 pages.
    fn identify(&self, start: usize, ids: &mut [u32]) -> nix::Result<()>;
    /// Returns how many events it filled in, or `EAGAIN`.
    fn read(&self, events: &mut [uapi::Event]) -> nix::Result<usize>;
}

mod ioctl {
    use ummunotify_uapi as uapi;

    ioctl_sys::ioctl!(bad read exchange_features with uapi::EXCHANGE_FEATURES; u32);
    ioctl_sys::ioctl!(bad write register with uapi::REGISTER_REGION; uapi::RegisterIoctl);
    ioctl_sys::ioctl!(bad write replace with uapi::REPLACE_REGION; uapi::ReplaceIoctl);
    ioctl_sys::ioctl!(bad write unregister with uapi::UNREGISTER_REGION; u64);
    ioctl_sys::ioctl!(bad write identify with uapi::IDENTIFY_PAGES; uapi::IdentifyIoctl);
}

/// The real device.
pub(super) struct Kernel {
    file: Descriptor,
    /// The counter, and how many of the file's descriptors have been closed.
    page: Mapped<[AtomicU64; 2]>,
    /// The count of closes at which `file` was last found to be ours.
    checked_at: AtomicU64,
}

impl Kernel {
    fn open_file() -> Result<File> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(DEVICE_PATH);
        let file = file.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => Error::NotLoaded,
            Some(libc::EACCES) if is_mounted_nodev() => Error::MountedNodev,
            Some(libc::EACCES | libc::EPERM) => Error::PermissionDenied,
            Some(libc::ENOSPC) => Error::TooManyMonitors,
            _ => Error::os("open /dev/ummunotify", error),
        })?;
        let mut features = FEATURES;
        // SAFETY: The ioctl reads and writes one `u32`.
        Errno::result(unsafe { ioctl::exchange_features(file.as_raw_fd(), &mut features) })
            .map_err(|errno| Error::os("exchange features with /dev/ummunotify", errno))?;
        if features != FEATURES {
            return Err(Error::OldDriver);
        }
        Ok(file)
    }

    pub(super) fn open() -> Result<Self> {
        let file = Self::open_file()?;
        let page = Mapped::device_page(file.as_fd())?;
        Ok(Self { file: Descriptor::new(file.into())?, page, checked_at: AtomicU64::new(0) })
    }

    fn closes(&self) -> u64 {
        self.page[1].load(Relaxed)
    }

    /// The descriptor, unless the program has closed it.
    #[inline]
    fn fd(&self) -> nix::Result<RawFd> {
        let is_ours = self.closes() == self.checked_at.load(Acquire) || self.is_still_ours(); // Loom cannot reach this.
        is_ours.then(|| self.file.as_fd().as_raw_fd()).ok_or(LOST)
    }

    /// Every file of the device has the same inode. Only closing a copy of ours moves our count.
    #[cold]
    fn is_still_ours(&self) -> bool {
        if !self.file.has_its_inode() {
            return false;
        }
        let before = self.closes();
        // With no descriptor to spare we cannot tell, and will look again.
        let Ok(copy) = self.file.as_fd().try_clone_to_owned() else { return true };
        drop(Descriptor::new(copy));
        let after = self.closes();
        if after != before {
            self.checked_at.store(after, Relaxed);
        }
        after != before
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if self.fd().is_err() {
            self.file.give_up();
        }
    }
}

impl AsFd for Kernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

// SAFETY: The counter is in a mapping that `self` owns.
unsafe impl Device for Kernel {
    fn counter(&self) -> &AtomicU64 {
        &self.page[0]
    }

    fn is_simulated(&self) -> bool {
        false
    }

    fn is_lost(&self) -> bool {
        self.fd().is_err()
    }

    /// Until the last step, other threads find it lost.
    fn reopen(&self) -> Result<()> {
        self.checked_at.store(u64::MAX, SeqCst);
        let file = Self::open_file()?;
        self.page.replace(file.as_fd())?;
        self.file.replace(file.into());
        self.checked_at.store(0, SeqCst);
        Ok(())
    }

    fn register(&self, region: uapi::RegisterIoctl) -> nix::Result<()> {
        // SAFETY: The ioctl reads one such structure.
        Errno::result(unsafe { ioctl::register(self.fd()?, &region) }).map(drop)
    }

    fn replace(&self, both: uapi::ReplaceIoctl) -> nix::Result<()> {
        // SAFETY: The ioctl reads one such structure.
        Errno::result(unsafe { ioctl::replace(self.fd()?, &both) }).map(drop)
    }

    fn unregister(&self, cookie: u64) -> nix::Result<()> {
        // SAFETY: The ioctl reads one `u64`.
        Errno::result(unsafe { ioctl::unregister(self.fd()?, &cookie) }).map(drop)
    }

    fn identify(&self, start: usize, ids: &mut [u32]) -> nix::Result<()> {
        let (start, pages, ids) = (start as u64, ids.len() as u64, ids.as_mut_ptr() as u64);
        let request = uapi::IdentifyIoctl { start, pages, ids };
        // SAFETY: The ioctl reads one such structure, and writes that many ids.
        Errno::result(unsafe { ioctl::identify(self.fd()?, &request) }).map(drop)
    }

    fn read(&self, events: &mut [uapi::Event]) -> nix::Result<usize> {
        let (fd, size) = (self.fd()?, size_of_val(events));
        // SAFETY: The buffer has `size` bytes, and any bytes are a valid event.
        let bytes = Errno::result(unsafe { libc::read(fd, events.as_mut_ptr().cast(), size) })?;
        Ok(bytes as usize / size_of::<uapi::Event>())
    }
}

fn is_mounted_nodev() -> bool {
    use nix::sys::statvfs::{statvfs, FsFlags};
    statvfs(crate::DEVICE_PATH).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NODEV))
}

//! The calls of `/dev/ummunotify`, one for one.

use crate::{memory::MappedWord, sync::atomic::AtomicU64, Error, Result};
use nix::errno::Errno;
use std::{
    fs::File,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
};
use ummunotify_uapi as uapi;

/// Where the module serves its device.
pub const DEVICE_PATH: &str = "/dev/ummunotify";

/// What a monitor asks for.
pub(crate) const FEATURES: u32 =
    uapi::FEATURE_REASONS | uapi::FEATURE_ONE_SHOT | uapi::FEATURE_ORDINARY | uapi::FEATURE_REPLACE;

/// What a monitor needs of the device.
///
/// # Safety
///
/// The counter must stay at one address, and valid, until the value is dropped.
pub(crate) unsafe trait Device: AsFd + Send + Sync {
    fn counter(&self) -> &AtomicU64;
    /// The `FEATURE_` bits that it has granted.
    fn features(&self) -> u32;
    fn register(&self, region: uapi::RegisterIoctl) -> nix::Result<()>;
    fn replace(&self, both: uapi::ReplaceIoctl) -> nix::Result<()>;
    fn unregister(&self, cookie: u64) -> nix::Result<()>;
    /// Returns how many events it filled in, or `EAGAIN`.
    fn read(&self, events: &mut [uapi::Event]) -> nix::Result<usize>;
}

mod ioctl {
    use ummunotify_uapi as uapi;

    ioctl_sys::ioctl!(bad read exchange_features with uapi::EXCHANGE_FEATURES; u32);
    ioctl_sys::ioctl!(bad write register with uapi::REGISTER_REGION; uapi::RegisterIoctl);
    ioctl_sys::ioctl!(bad write replace with uapi::REPLACE_REGION; uapi::ReplaceIoctl);
    ioctl_sys::ioctl!(bad write unregister with uapi::UNREGISTER_REGION; u64);
}

/// The real device.
pub(super) struct Kernel {
    file: File,
    counter: MappedWord,
    features: u32,
}

impl Kernel {
    pub(super) fn open() -> Result<Self> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(DEVICE_PATH);
        let file = file.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => Error::NotLoaded,
            Some(libc::EACCES | libc::EPERM) => Error::PermissionDenied,
            Some(libc::ENOSPC) => Error::TooManyMonitors,
            _ => Error::os("open /dev/ummunotify", error),
        })?;
        let mut features = FEATURES;
        // SAFETY: The ioctl reads and writes one `u32`.
        Errno::result(unsafe { ioctl::exchange_features(file.as_raw_fd(), &mut features) })
            .map_err(|errno| Error::os("exchange features with /dev/ummunotify", errno))?;
        // Every module that gives the ordering guarantee has this feature.
        if features & uapi::FEATURE_REASONS == 0 {
            return Err(Error::OldDriver);
        }
        let counter = MappedWord::counter(file.as_fd())?;
        Ok(Self { file, counter, features })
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
        &self.counter
    }

    fn features(&self) -> u32 {
        self.features
    }

    fn register(&self, region: uapi::RegisterIoctl) -> nix::Result<()> {
        // SAFETY: The ioctl reads one such structure.
        Errno::result(unsafe { ioctl::register(self.file.as_raw_fd(), &region) }).map(drop)
    }

    fn replace(&self, both: uapi::ReplaceIoctl) -> nix::Result<()> {
        // SAFETY: The ioctl reads one such structure.
        Errno::result(unsafe { ioctl::replace(self.file.as_raw_fd(), &both) }).map(drop)
    }

    fn unregister(&self, cookie: u64) -> nix::Result<()> {
        // SAFETY: The ioctl reads one `u64`.
        Errno::result(unsafe { ioctl::unregister(self.file.as_raw_fd(), &cookie) }).map(drop)
    }

    fn read(&self, events: &mut [uapi::Event]) -> nix::Result<usize> {
        let (fd, size) = (self.file.as_raw_fd(), size_of_val(events));
        // SAFETY: The buffer has `size` bytes, and any bytes are a valid event.
        let bytes = Errno::result(unsafe { libc::read(fd, events.as_mut_ptr().cast(), size) })?;
        Ok(bytes as usize / size_of::<uapi::Event>())
    }
}

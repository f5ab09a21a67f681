//! The device's system calls, with nothing in between.

use nix::{
    errno::Errno,
    poll::{poll, PollFd, PollFlags, PollTimeout},
    Result,
};
use std::{
    fs::File,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
};
use ummunotify::DEVICE_PATH;
pub use ummunotify_uapi::*;

/// An address that is never mapped.
pub const BAD_POINTER: usize = 8;

pub const ALL_FEATURES: u32 = FEATURE_REASONS
    | FEATURE_ONE_SHOT
    | FEATURE_ORDINARY
    | FEATURE_REPLACE
    | FEATURE_CLOSES
    | FEATURE_CERTAIN
    | FEATURE_CAUSE
    | FEATURE_SIGNAL
    | FEATURE_IDENTIFY
    | FEATURE_PRIVATE_FRAMES;

pub struct Dev {
    pub file: File,
    pub page: Counter,
}

impl Dev {
    /// Opens it without blocking, and with no features.
    pub fn open() -> Self {
        Self::with_flags(libc::O_NONBLOCK).expect("cannot open /dev/ummunotify")
    }

    pub fn with_reasons() -> Self {
        let dev = Self::open();
        assert_eq!(dev.exchange(FEATURE_REASONS), Ok(FEATURE_REASONS));
        dev
    }

    pub fn with_features() -> Self {
        let dev = Self::open();
        assert_eq!(dev.exchange(ALL_FEATURES), Ok(ALL_FEATURES));
        dev
    }

    pub fn with_flags(flags: i32) -> Result<Self> {
        let file = File::options().read(true).custom_flags(flags).open(DEVICE_PATH);
        let file = file.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap()))?;
        let page = Counter::map(&file, 8, libc::PROT_READ, libc::MAP_SHARED, 0)?;
        Ok(Self { file, page })
    }

    /// `arg` must be a bad address, or that of what the command takes.
    #[inline]
    pub fn ioctl(&self, command: u32, arg: usize) -> Result<()> {
        // SAFETY: The kernel checks the pointer, and writes only for an exchange.
        Errno::result(unsafe { libc::ioctl(self.file.as_raw_fd(), command.into(), arg) }).map(drop)
    }

    pub fn exchange(&self, mut features: u32) -> Result<u32> {
        self.ioctl(EXCHANGE_FEATURES, &raw mut features as usize)?;
        Ok(features)
    }

    #[inline]
    pub fn request(&self, request: RegisterIoctl) -> Result<()> {
        self.ioctl(REGISTER_REGION, &raw const request as usize)
    }

    #[inline]
    pub fn register(&self, range: Range<usize>, user_cookie: u64) -> Result<()> {
        self.request(request(range, user_cookie, 0))
    }

    #[inline]
    pub fn replace(&self, old_cookie: u64, region: RegisterIoctl) -> Result<()> {
        let both = ReplaceIoctl { region, old_cookie };
        self.ioctl(REPLACE_REGION, &raw const both as usize)
    }

    #[inline]
    pub fn unregister(&self, cookie: u64) -> Result<()> {
        self.ioctl(UNREGISTER_REGION, &raw const cookie as usize)
    }

    /// `address` must be bad, or that of a buffer that nothing borrows.
    #[inline]
    pub fn read_at(&self, address: usize, bytes: usize) -> Result<usize> {
        // SAFETY: The kernel checks the pointer.
        let result = unsafe { libc::read(self.file.as_raw_fd(), address as *mut _, bytes) };
        Errno::result(result).map(|bytes| bytes as usize)
    }

    /// One `read`, with room for `count` events.
    pub fn read(&self, count: usize) -> Result<Vec<Event>> {
        let mut events = vec![Event::default(); count];
        let bytes = self.read_at(events.as_mut_ptr() as usize, count * 32)?;
        assert!(bytes > 0 && bytes % 32 == 0, "read returned {bytes}");
        events.truncate(bytes / 32);
        Ok(events)
    }

    /// The INVAL events up to the next LAST.
    pub fn drain(&self) -> Vec<Event> {
        let mut events = Vec::new();
        loop {
            match self.read(256) {
                Err(Errno::EAGAIN) => return events,
                batch => events.extend(batch.unwrap()),
            }
            if events.last().unwrap().kind == EVENT_TYPE_LAST {
                events.pop();
                return events;
            }
        }
    }

    /// `ids` must be a bad address, or that of room for `pages` of them.
    pub fn identify_into(&self, start: usize, pages: u64, ids: usize) -> Result<()> {
        let request = IdentifyIoctl { start: start as u64, pages, ids: ids as u64 };
        self.ioctl(IDENTIFY_PAGES, &raw const request as usize)
    }

    /// The ids of `N` pages.
    pub fn ids<const N: usize>(&self, start: usize) -> [u32; N] {
        let mut ids = [0; N];
        self.identify_into(start, N as u64, ids.as_mut_ptr() as usize).unwrap();
        ids
    }

    pub fn cookies(&self) -> Vec<u64> {
        self.drain().iter().map(|event| event.user_cookie_counter).collect()
    }

    pub fn counter(&self) -> u64 {
        self.page.get()
    }

    pub fn is_readable(&self) -> bool {
        is_readable(self.file.as_fd())
    }

    pub fn info(&self, key: &str) -> u64 {
        let path = format!("/proc/self/fdinfo/{}", self.file.as_raw_fd());
        let text = std::fs::read_to_string(path).unwrap();
        let prefix = format!("ummunotify-{key}:\t");
        text.lines().find_map(|line| line.strip_prefix(&prefix)).expect(key).parse().unwrap()
    }
}

pub fn wait_until_readable(fd: BorrowedFd<'_>) {
    poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
}

pub fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

#[inline]
pub fn request(range: Range<usize>, user_cookie: u64, flags: u32) -> RegisterIoctl {
    let (start, end) = (range.start as u64, range.end as u64);
    RegisterIoctl { start, end, user_cookie, flags, reserved: 0 }
}

pub fn inval(cookie: u64, range: Range<usize>, flags: u32) -> Event {
    let (hint_start, hint_end) = (range.start as u64, range.end as u64);
    Event { kind: EVENT_TYPE_INVAL, flags, hint_start, hint_end, user_cookie_counter: cookie }
}

/// A mapping of the counter page.
#[derive(Debug, PartialEq)]
pub struct Counter(pub usize);

impl Counter {
    pub fn map(file: &File, len: usize, protection: i32, flags: i32, offset: i64) -> Result<Self> {
        let (anywhere, fd) = (std::ptr::null_mut(), file.as_raw_fd());
        // SAFETY: A new mapping, at an address that the kernel chooses, disturbs nothing.
        let page = unsafe { libc::mmap(anywhere, len, protection, flags, fd, offset) };
        Errno::result(page).map(|page| Self(page as usize))
    }

    pub fn get(&self) -> u64 {
        crate::memory::load(self.0)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        crate::memory::unmap(self.0..self.0 + crate::page_size());
    }
}

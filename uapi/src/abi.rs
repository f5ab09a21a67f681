// SPDX-License-Identifier: GPL-2.0 OR MIT OR Apache-2.0

//! The structures, constants and ioctl numbers of the device.

/// The argument of [`REGISTER_REGION`]: `struct ummunotify_register_ioctl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterIoctl {
    /// The first address watched.
    pub start: u64,
    /// The first address not watched. If it equals `start`, that one byte is watched.
    pub end: u64,
    /// Names the region; unique on this open file.
    pub user_cookie: u64,
    /// `REGISTER_FLAG_` bits. It is ignored while no feature is on.
    pub flags: u32,
    /// Must be 0 once any feature is on.
    pub reserved: u32,
}

/// The argument of [`REPLACE_REGION`]: `struct ummunotify_replace_ioctl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplaceIoctl {
    /// The region to add.
    pub region: RegisterIoctl,
    /// The region to drop first, if there is one.
    pub old_cookie: u64,
}

/// What `read` returns: `struct ummunotify_event`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// [`EVENT_TYPE_INVAL`] or [`EVENT_TYPE_LAST`]. The C field is `type`.
    pub kind: u32,
    /// `EVENT_FLAG_` bits.
    pub flags: u32,
    /// The first address affected.
    pub hint_start: u64,
    /// The first address not affected.
    pub hint_end: u64,
    /// The cookie of an INVAL, or the counter of a LAST.
    pub user_cookie_counter: u64,
}

impl Event {
    /// The LAST event that carries `counter`.
    pub const fn last(counter: u64) -> Self {
        Self {
            kind: EVENT_TYPE_LAST,
            flags: 0,
            hint_start: 0,
            hint_end: 0,
            user_cookie_counter: counter,
        }
    }
}

/// Pages of a region changed.
pub const EVENT_TYPE_INVAL: u32 = 0;
/// The queue was empty when the counter had this value.
pub const EVENT_TYPE_LAST: u32 = 1;

/// The range is the part that changed. Without this flag it is the whole region.
pub const EVENT_FLAG_HINT: u32 = 1 << 0;
/// A mapping was removed. Needs [`FEATURE_REASONS`].
pub const EVENT_FLAG_UNMAPPED: u32 = 1 << 1;
/// Pages changed in any other way. Needs [`FEATURE_REASONS`].
pub const EVENT_FLAG_REPLACED: u32 = 1 << 2;
/// The region was one-shot, and has gone.
pub const EVENT_FLAG_ENDED: u32 = 1 << 3;
/// The region has the pages that it had before it was hit, and stays.
pub const EVENT_FLAG_KEPT: u32 = 1 << 4;
/// It surely has not.
pub const EVENT_FLAG_CHANGED: u32 = 1 << 5;

/// Events say why they fired.
pub const FEATURE_REASONS: u32 = 1 << 0;
/// Allows [`REGISTER_FLAG_ONE_SHOT`].
pub const FEATURE_ONE_SHOT: u32 = 1 << 1;
/// Allows [`REGISTER_FLAG_ORDINARY`].
pub const FEATURE_ORDINARY: u32 = 1 << 2;
/// Allows [`REPLACE_REGION`].
pub const FEATURE_REPLACE: u32 = 1 << 3;
/// The word after the counter counts how many of the file's descriptors have been closed.
pub const FEATURE_CLOSES: u32 = 1 << 4;
/// Allows [`REGISTER_FLAG_CERTAIN`].
pub const FEATURE_CERTAIN: u32 = 1 << 5;

/// The region leaves as its event is read, and that `read` does not wait.
pub const REGISTER_FLAG_ONE_SHOT: u32 = FEATURE_ONE_SHOT;
/// Fail with `ENXIO` unless `start` is in ordinary memory.
pub const REGISTER_FLAG_ORDINARY: u32 = FEATURE_ORDINARY;
/// Its events have [`EVENT_FLAG_KEPT`] or [`EVENT_FLAG_CHANGED`], where either can be proved.
pub const REGISTER_FLAG_CERTAIN: u32 = FEATURE_CERTAIN;

/// The type byte of the ioctl numbers.
pub const MAGIC: u8 = b'U';

/// Takes a pointer to the wanted feature bits, and leaves the granted ones there.
pub const EXCHANGE_FEATURES: u32 = ioctl::<u32>(READ | WRITE, 1);
/// Takes a pointer to a [`RegisterIoctl`].
pub const REGISTER_REGION: u32 = ioctl::<RegisterIoctl>(WRITE, 2);
/// Takes a pointer to the cookie.
pub const UNREGISTER_REGION: u32 = ioctl::<u64>(WRITE, 3);
/// Takes a pointer to a [`ReplaceIoctl`].
pub const REPLACE_REGION: u32 = ioctl::<ReplaceIoctl>(WRITE, 4);

// PowerPC, MIPS and SPARC encode the direction differently from <asm-generic/ioctl.h>.
const GENERIC: bool = !cfg!(any(
    target_arch = "powerpc",
    target_arch = "powerpc64",
    target_arch = "mips",
    target_arch = "mips64",
    target_arch = "sparc64"
));
const READ: u32 = if GENERIC { 2 << 30 } else { 2 << 29 };
const WRITE: u32 = if GENERIC { 1 << 30 } else { 4 << 29 };

const fn ioctl<T>(direction: u32, number: u32) -> u32 {
    direction | ((core::mem::size_of::<T>() as u32) << 16) | ((MAGIC as u32) << 8) | number
}

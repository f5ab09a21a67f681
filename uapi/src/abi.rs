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

/// The argument of [`IDENTIFY_PAGES`]: `struct ummunotify_identify_ioctl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IdentifyIoctl {
    /// The address of the first page.
    pub start: u64,
    /// How many pages: at most 512.
    pub pages: u64,
    /// The address of that many `u32`s, to fill in.
    pub ids: u64,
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
/// The region has the pages that it had before it was invalidated, and stays.
pub const EVENT_FLAG_KEPT: u32 = 1 << 4;
/// It surely has not.
pub const EVENT_FLAG_CHANGED: u32 = 1 << 5;

/// Where an event's flags have its `CAUSE_` value, or 0.
pub const EVENT_CAUSE_SHIFT: u32 = 6;
/// The bits of that value, after the shift.
pub const EVENT_CAUSE_MASK: u32 = 15;
/// Where they have the id of the thread that was signalled, or 0.
pub const EVENT_THREAD_SHIFT: u32 = 10;

/// There were several causes, or the invalidation was large.
pub const CAUSE_UNKNOWN: u32 = 1;
/// Reclaim, compaction, or a thread of the kernel's.
pub const CAUSE_KERNEL: u32 = 2;
/// A task of another address space.
pub const CAUSE_OTHER_PROCESS: u32 = 3;
/// A page fault of the owner's, as for copy-on-write.
pub const CAUSE_FAULT: u32 = 4;
/// The owner gave it up: munmap, brk, shmdt, mremap away, or `PROT_NONE` over it.
pub const CAUSE_RELEASE: u32 = 5;
/// The owner's madvise.
pub const CAUSE_DISCARD: u32 = 6;
/// The owner put another mapping there: `MAP_FIXED`, `SHM_REMAP` or `remap_file_pages`.
pub const CAUSE_MAPPED_OVER: u32 = 7;
/// The owner moved another mapping there with mremap.
pub const CAUSE_MOVED_OVER: u32 = 8;
/// The owner truncated the file, or punched a hole in it.
pub const CAUSE_FILE: u32 = 9;
/// Any other system call of the owner's, such as one that pins.
pub const CAUSE_OTHER_CALL: u32 = 10;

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
/// Allows [`REGISTER_FLAG_CAUSE`].
pub const FEATURE_CAUSE: u32 = 1 << 6;
/// Allows [`REGISTER_FLAG_SIGNAL`].
pub const FEATURE_SIGNAL: u32 = 1 << 7;
/// Allows [`IDENTIFY_PAGES`].
pub const FEATURE_IDENTIFY: u32 = 1 << 8;
/// It changes nothing. A module that grants it reveals nothing of frames, and says that a page has
/// changed only on proof.
pub const FEATURE_PRIVATE_FRAMES: u32 = 1 << 9;

/// The id of an address that surely has no ordinary page.
pub const PAGE_ID_NONE: u32 = 0;
/// The id of a page that has no entry now, and may still be the same. It proves nothing.
pub const PAGE_ID_UNKNOWN: u32 = 1;

/// The region leaves as its event is read, and that `read` does not wait.
pub const REGISTER_FLAG_ONE_SHOT: u32 = FEATURE_ONE_SHOT;
/// Fail with `ENXIO` unless `start` is in ordinary memory.
pub const REGISTER_FLAG_ORDINARY: u32 = FEATURE_ORDINARY;
/// Its events have [`EVENT_FLAG_KEPT`] or [`EVENT_FLAG_CHANGED`], where either can be proved.
pub const REGISTER_FLAG_CERTAIN: u32 = FEATURE_CERTAIN;
/// Its events say what caused them.
pub const REGISTER_FLAG_CAUSE: u32 = FEATURE_CAUSE;
/// They do, and a thread of the owner's that causes one gets `SIGURG`.
pub const REGISTER_FLAG_SIGNAL: u32 = FEATURE_SIGNAL;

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
/// Takes a pointer to an [`IdentifyIoctl`].
pub const IDENTIFY_PAGES: u32 = ioctl::<IdentifyIoctl>(WRITE, 5);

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

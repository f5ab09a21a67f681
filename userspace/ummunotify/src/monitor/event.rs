//! What a drain hands out.

use std::ops::Range;
use ummunotify_uapi as uapi;

/// Says that pages of a registered range may have changed.
///
/// An event for pages that stayed put is possible. A change without an event is not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The cookie that the range was registered under.
    pub cookie: u64,
    /// The part that changed, or the whole range if `exact` is false.
    pub range: Range<usize>,
    /// Whether there was just one change, which `range` describes.
    pub exact: bool,
    /// Whether a mapping was removed.
    pub unmapped: bool,
    /// Whether pages changed in any other way.
    pub replaced: bool,
    /// Whether the watch was made with [`once`](crate::WatchOptions::once), and ends with this event.
    pub ended: bool,
    /// Whether a [`certain`](crate::WatchOptions::certain) range has the same pages as before. Its
    /// watch goes on.
    ///
    /// A pin may stay only if [`changed`](crate::Monitor::changed) has been false since it was made.
    pub kept: bool,
    /// Whether such a range is known to have other pages now. With neither, assume that it has.
    pub changed: bool,
    flags: u32,
}

/// What made an [`Event`] happen. From [`Cause::Fault`] on, this process did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The watch did not ask, the module cannot tell, or there were several causes.
    Unknown,
    /// Reclaim, compaction, or a thread of the kernel's.
    Kernel,
    /// Another process, as by truncating a shared file.
    OtherProcess,
    /// A page fault, as for copy-on-write.
    Fault,
    /// `munmap`, `brk`, `shmdt`, `mremap` to elsewhere, or a `PROT_NONE` mapping in its place.
    Release,
    /// `madvise`.
    Discard,
    /// `MAP_FIXED`, `SHM_REMAP` or `remap_file_pages`.
    MappedOver,
    /// `mremap` of another mapping to there.
    MovedOver,
    /// A truncation of the file, or a hole punch.
    File,
    /// Any other system call, such as one that pins.
    OtherCall,
}

impl Event {
    #[inline]
    pub(super) fn new(raw: uapi::Event) -> Self {
        Self {
            cookie: raw.user_cookie_counter,
            range: raw.hint_start as usize..raw.hint_end as usize,
            exact: raw.flags & uapi::EVENT_FLAG_HINT != 0,
            unmapped: raw.flags & uapi::EVENT_FLAG_UNMAPPED != 0,
            replaced: raw.flags & uapi::EVENT_FLAG_REPLACED != 0,
            ended: raw.flags & uapi::EVENT_FLAG_ENDED != 0,
            kept: raw.flags & uapi::EVENT_FLAG_KEPT != 0,
            changed: raw.flags & uapi::EVENT_FLAG_CHANGED != 0,
            flags: raw.flags,
        }
    }

    /// What caused it, for a watch [`with_cause`](crate::WatchOptions::with_cause).
    #[inline]
    pub fn cause(&self) -> Cause {
        match (self.flags >> uapi::EVENT_CAUSE_SHIFT) & uapi::EVENT_CAUSE_MASK {
            uapi::CAUSE_KERNEL => Cause::Kernel,
            uapi::CAUSE_OTHER_PROCESS => Cause::OtherProcess,
            uapi::CAUSE_FAULT => Cause::Fault,
            uapi::CAUSE_RELEASE => Cause::Release,
            uapi::CAUSE_DISCARD => Cause::Discard,
            uapi::CAUSE_MAPPED_OVER => Cause::MappedOver,
            uapi::CAUSE_MOVED_OVER => Cause::MovedOver,
            uapi::CAUSE_FILE => Cause::File,
            uapi::CAUSE_OTHER_CALL => Cause::OtherCall,
            _ => Cause::Unknown,
        }
    }

    /// Whether it has a [`cause`](Self::cause) at all. A call that only splits a mapping nearby gives none.
    #[inline]
    pub fn has_cause(&self) -> bool {
        (self.flags >> uapi::EVENT_CAUSE_SHIFT) & uapi::EVENT_CAUSE_MASK != 0
    }

    /// The id of the thread that a [`signalling`](crate::WatchOptions::signalling) watch signalled.
    pub fn thread(&self) -> Option<u32> {
        Some(self.flags >> uapi::EVENT_THREAD_SHIFT).filter(|&thread| thread != 0)
    }
}

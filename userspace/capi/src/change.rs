//! An event, as callbacks see it.

use std::ffi::c_void;
use ummunotify::Event;

/// There was just one change, and the range describes it. Otherwise the range is the whole watch.
pub const UMMUNOTIFY_CHANGE_EXACT: u32 = 1;
/// A mapping was removed.
pub const UMMUNOTIFY_CHANGE_UNMAPPED: u32 = 2;
/// Pages changed in another way.
pub const UMMUNOTIFY_CHANGE_REPLACED: u32 = 4;

/// Says that pages of a watched range may have changed.
#[repr(C)]
pub struct Change {
    /// The cookie of the range. For hooks, it is the id of the watch.
    pub cookie: u64,
    /// The start of the part that changed.
    pub address: *mut c_void,
    /// Its length in bytes.
    pub length: usize,
    /// `UMMUNOTIFY_CHANGE_*` bits.
    pub flags: u32,
}

/// Receives a change, which is valid only during the call.
pub type Callback = Option<extern "C" fn(change: &Change, context: *mut c_void)>;

impl From<&Event> for Change {
    fn from(event: &Event) -> Self {
        Self {
            cookie: event.cookie,
            address: event.range.start as *mut c_void,
            length: event.range.len(),
            flags: (u32::from(event.exact) * UMMUNOTIFY_CHANGE_EXACT)
                | (u32::from(event.unmapped) * UMMUNOTIFY_CHANGE_UNMAPPED)
                | (u32::from(event.replaced) * UMMUNOTIFY_CHANGE_REPLACED),
        }
    }
}

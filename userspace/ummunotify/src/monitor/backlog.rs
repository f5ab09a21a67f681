//! Events that have left the device, and whose callbacks have not yet returned.

use super::device::Device;
use nix::errno::Errno;
use ummunotify_uapi as uapi;

/// Marks an event whose cookie has been deregistered.
const CANCELLED: u32 = u32::MAX;

/// One read's worth of events. It never allocates, so a drain cannot re-enter an allocator.
pub(super) struct Backlog {
    events: [uapi::Event; 64],
    next: usize,
    len: usize,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self { events: [uapi::Event::default(); 64], next: 0, len: 0 }
    }

    /// Replaces the backlog, which must be empty. Returns false if the device had nothing.
    pub(super) fn refill(&mut self, device: &dyn Device) -> nix::Result<bool> {
        match device.read(&mut self.events) {
            Ok(len) => (self.next, self.len) = (0, len),
            Err(Errno::EAGAIN) => return Ok(false),
            Err(errno) => return Err(errno),
        }
        Ok(true)
    }

    /// The oldest event. It stays until [`Self::advance`], so that a panic cannot lose it.
    pub(super) fn peek(&self) -> Option<uapi::Event> {
        self.events[self.next..self.len].first().copied()
    }

    pub(super) fn advance(&mut self) {
        self.next += 1;
    }

    /// Returns whether one of the cookie's events had ended its watch.
    pub(super) fn cancel(&mut self, cookie: u64) -> bool {
        let mut had_ended = false;
        for event in &mut self.events[self.next..self.len] {
            if event.kind == uapi::EVENT_TYPE_INVAL && event.user_cookie_counter == cookie {
                event.kind = CANCELLED;
                had_ended |= event.flags & uapi::EVENT_FLAG_ENDED != 0;
            }
        }
        had_ended
    }
}

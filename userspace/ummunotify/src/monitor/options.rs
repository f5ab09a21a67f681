//! The ways in which a range can be watched.

use ummunotify_uapi as uapi;

/// What [`Monitor::register_with`](super::Monitor::register_with) should do differently.
///
/// ```
/// let options = ummunotify::WatchOptions::new().once().replacing(7);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchOptions {
    pub(super) flags: u32,
    pub(super) old_cookie: Option<u64>,
}

impl WatchOptions {
    /// The options of [`Monitor::register`](super::Monitor::register).
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the watch with its first event, which saves deregistering it. Reading that event also
    /// does not wait for the change to finish: watch the range again before you pin it again.
    #[must_use]
    pub fn once(self) -> Self {
        Self { flags: self.flags | uapi::REGISTER_FLAG_ONE_SHOT, ..self }
    }

    /// Fails with [`Error::NotOrdinary`](crate::Error::NotOrdinary) unless the range starts in
    /// ordinary memory.
    #[must_use]
    pub fn only_ordinary_memory(self) -> Self {
        Self { flags: self.flags | uapi::REGISTER_FLAG_ORDINARY, ..self }
    }

    /// Has the module compare the range's pages before and after each event, which then says what it
    /// found in [`kept`](crate::Event::kept) and [`changed`](crate::Event::changed). Reading such an
    /// event waits for the change to finish.
    #[must_use]
    pub fn certain(self) -> Self {
        Self { flags: self.flags | uapi::REGISTER_FLAG_CERTAIN, ..self }
    }

    /// Has its events tell their [`cause`](crate::Event::cause).
    #[must_use]
    pub fn with_cause(self) -> Self {
        Self { flags: self.flags | uapi::REGISTER_FLAG_CAUSE, ..self }
    }

    /// The same, and a thread of this process that causes one gets `SIGURG` as its call returns. A
    /// handler can then take a stack trace for the event's [`thread`](crate::Event::thread).
    #[must_use]
    pub fn signalling(self) -> Self {
        Self { flags: self.flags | uapi::REGISTER_FLAG_SIGNAL, ..self }
    }

    /// Also deregisters `cookie`, if it is registered, and whether or not the new watch is made.
    /// That takes one system call for both.
    #[must_use]
    pub fn replacing(self, cookie: u64) -> Self {
        Self { old_cookie: Some(cookie), ..self }
    }
}

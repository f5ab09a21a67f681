// SPDX-License-Identifier: GPL-2.0

//! What all of an address space's files share with its one MMU notifier.
//!
//! With a notifier for each file, a process could multiply the cost of other users' calls by opening
//! many. The notifier can keep the watcher for a moment after the last file has closed.

use crate::{
    budget::{Budget, Budgets},
    counts::Count,
    cpus::Cpus,
    file_state::FileState,
    forest::{Group, Refusal},
    in_flight::{InFlight, Slot, Solo, Ticket},
    region::Region,
    regions::{FileId, Regions},
    request::Request,
    settings::Limits,
    span::Span,
    sys::{
        self, Arc, Caller, CounterPage, Error, Key, Mutex, Result, Sleep, Slice, SpinGuard,
        SpinLock, Subscription, WaitQueue,
    },
};
use core::sync::atomic::AtomicU64;

/// Invalidations that the caller must wait for, after it has dropped its locks.
#[must_use]
pub(crate) struct PendingWait(Option<(Span, Ticket)>);

impl PendingWait {
    pub(crate) const NONE: Self = Self(None);
}

/// Everything under the spinlock.
pub(crate) struct State {
    pub(crate) regions: Regions,
    pub(crate) in_flight: InFlight<Slice<Slot>>,
    /// Made at the first REGISTER: `open` runs under a mutex that all misc devices share.
    subscription: Option<Subscription>,
    /// Whether any file has been granted a feature that needs snapshots or causes.
    pub(crate) wants_details: bool,
}

pub(crate) struct Watcher {
    state: SpinLock<State>,
    /// Held by the file that is making the subscription, and never together with a file's mutex.
    subscribing: Mutex<()>,
    pub(crate) solo: Solo,
    /// Woken when an invalidation ends.
    pub(crate) ended: WaitQueue,
    pub(crate) budgets: Budgets,
    /// For the digests of its frames.
    pub(crate) key: Key,
    /// How many invalidations have been filtered out.
    pub(crate) filtered: AtomicU64,
    /// The CPU that made it.
    home: usize,
}

impl Watcher {
    pub(crate) fn new(limits: Limits, cpus: Arc<Cpus>) -> Result<Arc<Self>> {
        let state = SpinLock::new(State {
            regions: Regions::new()?,
            in_flight: InFlight::new(sys::defaults(limits.in_flight_slots)?),
            subscription: None,
            wants_details: false,
        })?;
        let own = Budget::default();
        sys::shared(Self {
            state,
            subscribing: Mutex::new(())?,
            solo: Solo::new(),
            ended: WaitQueue::new()?,
            budgets: Budgets { limits, cpus, own },
            key: Key::random(),
            filtered: AtomicU64::new(0),
            home: sys::this_cpu(),
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, State> {
        self.state.lock()
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        &self.budgets.limits
    }

    pub(crate) fn add_file(&self, page: Arc<CounterPage>) -> Result<FileId> {
        let mut file = Some(Group::new(FileState::new(page))?);
        loop {
            let mut state = self.lock();
            if let Some(id) = state.regions.forest.add_group(&mut file) {
                return Ok(id);
            }
            let room = state.regions.forest.room_for_groups();
            drop(state);
            let larger = sys::defaults(room.saturating_mul(2))?;
            self.lock().regions.forest.move_groups(larger);
        }
    }

    /// If other files have regions too, it takes this one's out of the tree a few at a time.
    pub(crate) fn remove_file(&self, id: FileId) {
        loop {
            let mut state = self.lock();
            let regions = &mut state.regions;
            for _ in 0..self.limits().searches {
                let file = regions.forest.group(id);
                let Some(cookie) = file.and_then(|mut it| Some(it.any()?.key())) else {
                    break;
                };
                regions.remove(id, cookie);
            }
            if let Some(file) = regions.forest.take_group(id) {
                drop(state);
                return drop(file);
            }
            drop(state);
            sys::reschedule();
        }
    }

    /// Registers the notifier, unless another file has done that.
    #[cold]
    pub(crate) fn subscribe(this: &Arc<Self>, caller: &Caller<'_>) -> Result {
        let _subscribing = this.subscribing.lock()?;
        while this.lock().subscription.is_none() {
            match Subscription::new(caller, this.clone()) {
                // Stops and task work cannot be blocked. `ERESTARTSYS` would depend on `SA_RESTART`.
                Err(Error::EINTR) if caller.has_signal() => return Err(Error::ERESTARTNOINTR),
                // The signal has gone again, so nothing would restart the call for us.
                Err(Error::EINTR) => sys::reschedule(),
                result => {
                    let made = result?;
                    this.lock().subscription = Some(made);
                }
            }
        }
        Ok(())
    }

    /// The last file has closed.
    pub(crate) fn unsubscribe(&self) {
        let subscription = self.lock().subscription.take();
        drop(subscription);
    }

    /// Adds a region. If there is no node for it, this adds nothing and returns `None`.
    #[inline(always)]
    pub(crate) fn add_region(
        &self,
        state: &mut State,
        id: FileId,
        request: &Request,
    ) -> Result<Option<PendingWait>> {
        let mut file = match request.old_cookie {
            Some(old_cookie) => state.regions.file_for_removal(id, old_cookie)?,
            None => state.regions.file(id)?,
        };
        let (span, flags) = request.check(file.data().features)?;
        if let Some(old_cookie) = request.old_cookie {
            file.remove(old_cookie);
        }
        if file.len() >= self.limits().regions && file.get(request.cookie).is_none() {
            return Err(Error::ENOSPC);
        }
        match file.insert(request.cookie, span, Region::quiet(flags)) {
            Ok(()) => Ok(Some(self.pending_wait(state, span))),
            Err(Refusal::KeyInUse) => Err(Error::EINVAL),
            Err(Refusal::NoRoom) => Ok(None),
        }
    }

    /// Call it under the same hold of the spinlock that leaves the region over `span` quiet.
    #[inline(always)]
    pub(crate) fn pending_wait(&self, state: &State, span: Span) -> PendingWait {
        let ticket = state.in_flight.ticket_for(&self.solo, span);
        PendingWait(ticket.map(|ticket| (span, ticket)))
    }

    /// Only a fatal signal cuts the wait short. The caller must hold no lock.
    #[inline(always)]
    pub(crate) fn wait(&self, pending: PendingWait) -> Result {
        let sleep = |(span, ticket)| self.sleep_until_over(span, ticket);
        pending.0.map_or(Ok(()), sleep)
    }

    #[cold]
    fn sleep_until_over(&self, span: Span, ticket: Ticket) -> Result {
        let is_over = || !self.lock().in_flight.blocks(&self.solo, span, ticket);
        self.ended.wait_until(Sleep::Killable, is_over)
    }

    #[inline]
    pub(crate) fn count_for_the_node(&self, kind: Count) {
        self.budgets.cpus.count(self.home, kind);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that its mutex guards: what its owner does that may sleep. The file has
//! one.

use crate::{
    doubt::{Check, Verdict},
    forest::{Block, Swept},
    log::Position,
    quota::Charge,
    region::{Inval, Region},
    regions::Case,
    request::Request,
    sys::{self, user::Writer, Arc, Caller, Error, Result, Subscription},
    uapi,
    watcher::{Debt, State, Watcher},
};
use core::sync::atomic::Ordering::Relaxed;

const FEATURES: u32 = uapi::FEATURE_REASONS
    | uapi::FEATURE_ONE_SHOT
    | uapi::FEATURE_ORDINARY
    | uapi::FEATURE_REPLACE
    | uapi::FEATURE_CLOSES
    | uapi::FEATURE_CERTAIN
    | uapi::FEATURE_CAUSE
    | uapi::FEATURE_SIGNAL
    | uapi::FEATURE_IDENTIFY;

/// A region that is struck during this many comparisons in a row gets its event without one.
const MOST_CHECKS: u8 = 4;

/// How far one `read` has come.
#[derive(Default)]
pub(crate) struct Progress {
    /// How much of the log it must finish.
    goal: Option<Position>,
    /// The comparison that it must make next, with no lock held.
    due: Option<(Case, Check)>,
    /// The one that it has just made.
    made: Option<(Case, Verdict)>,
    /// How many it has begun for the next event.
    checks: u8,
}

impl Progress {
    #[inline]
    pub(crate) fn check(&mut self, caller: &Caller<'_>) -> Result {
        if let Some((case, check)) = &self.due {
            (self.made, self.due) = (Some((*case, check.run(caller)?)), None);
        }
        Ok(())
    }

    /// The verdict on the oldest event, which is in doubt, or else what to wait for before a check.
    #[cold]
    fn judge(
        &mut self,
        watcher: &Watcher,
        state: &mut State,
    ) -> core::result::Result<Verdict, Debt> {
        let made = self.made.take();
        let verdict = made.and_then(|(case, verdict)| state.regions.end_check(case, verdict));
        if verdict.is_none() && self.checks < MOST_CHECKS {
            (self.due, self.checks) = (state.regions.begin_check(), self.checks + 1);
            return Err(self
                .due
                .map_or(Debt::NONE, |(_, check)| watcher.debt(state, check.whole)));
        }
        self.checks = 0;
        Ok(verdict.unwrap_or(Verdict::Unknown))
    }
}

/// What is left to do after [`Owner::deliver`].
pub(crate) struct Delivered {
    pub(crate) debt: Debt,
    /// Whether the read should stop here.
    pub(crate) is_over: bool,
}

pub(crate) const EVENT_SIZE: usize = size_of::<uapi::Event>();

pub(crate) struct Owner {
    watcher: Arc<Watcher>,
    /// Whether the file has ever had a subscription.
    has_subscribed: bool,
    /// What the file and its blocks of regions take of their user's quota.
    charge: Charge,
}

impl Owner {
    pub(crate) fn new(watcher: Arc<Watcher>, charge: Charge) -> Self {
        Self {
            watcher,
            has_subscribed: false,
            charge,
        }
    }

    /// Grants the supported bits of `wanted`, and tells the caller through `reply`.
    pub(crate) fn exchange_features(&mut self, wanted: u32, mut reply: Writer) -> Result {
        if self.watcher.lock().are_features_fixed {
            return Err(Error::EINVAL);
        }
        let granted = wanted & FEATURES;
        reply.write(&granted)?;
        let curious = uapi::FEATURE_CERTAIN | uapi::FEATURE_CAUSE | uapi::FEATURE_SIGNAL;
        let is_curious = granted & curious != 0;
        self.watcher.is_curious.store(is_curious, Relaxed);
        let mut state = self.watcher.lock();
        (state.features, state.are_features_fixed) = (granted, true);
        Ok(())
    }

    pub(crate) fn register(&mut self, caller: &Caller<'_>, request: &Request) -> Result<Debt> {
        if !self.has_subscribed {
            self.subscribe(caller)?;
        }
        loop {
            let mut state = self.watcher.lock();
            state.are_features_fixed = true;
            self.watcher.set_needs_mutex(false);
            if let Some(debt) = self.watcher.add(&mut state, request)? {
                return Ok(debt);
            }
            drop(state);
            self.grow()?;
        }
    }

    #[cold]
    fn subscribe(&mut self, caller: &Caller<'_>) -> Result {
        loop {
            match Subscription::new(caller, self.watcher.clone()) {
                // Stops and task work cannot be blocked. `ERESTARTSYS` would depend on `SA_RESTART`.
                Err(Error::EINTR) if caller.has_signal() => return Err(Error::ERESTARTNOINTR),
                // The signal has gone again, so nothing would restart the call for us.
                Err(Error::EINTR) => sys::reschedule(),
                result => {
                    let (made, mut state) = (result?, self.watcher.lock());
                    (state.subscription, state.is_deaf) = (Some(made), false);
                    self.has_subscribed = true;
                    return Ok(());
                }
            }
        }
    }

    /// The old subscription may have heard starts whose ends it has lost. The new one waits for them.
    #[cold]
    fn subscribe_again(&mut self, caller: &Caller<'_>) -> Result {
        sys::await_notifiers();
        self.watcher.lock().in_flight.clear(&self.watcher.solo);
        self.subscribe(caller)
    }

    #[cold]
    fn grow(&mut self) -> Result {
        let block = Block::new()?;
        self.charge.raise(Block::<Region>::LEN)?;
        self.watcher.lock().regions.grow(block);
        Ok(())
    }

    /// Frees the blocks that hold no region, and gives their quota back.
    #[cold]
    pub(crate) fn shrink(&mut self) {
        loop {
            let swept = self.watcher.lock().regions.sweep();
            match swept {
                Swept::Freed(_block) => self.charge.lower(Block::<Region>::LEN),
                Swept::More => {}
                Swept::All => return,
            }
            sys::reschedule();
        }
    }

    /// Returns whether there was such a region.
    pub(crate) fn unregister(&mut self, cookie: u64) -> bool {
        self.watcher.lock().regions.remove(cookie)
    }

    /// Copies out the next INVAL, and then the LAST if that is due and fits. What cannot be copied
    /// stays pending, or owed. If the log or a comparison comes first, it sees to that instead.
    ///
    /// REGISTER and UNREGISTER wait for the mutex between the dequeue and the copy.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        caller: &Caller<'_>,
        out: &mut Writer,
        progress: &mut Progress,
    ) -> Result<Delivered> {
        let not_yet = |debt| Delivered {
            debt,
            is_over: false,
        };
        let mut state = self.watcher.lock();
        state.are_features_fixed = true;
        let features = state.features;
        let goal = *progress.goal.get_or_insert(state.regions.log_end());
        if let Some(note) = state.regions.due_note(goal) {
            if state.is_deaf {
                drop(state);
                return self.subscribe_again(caller).map(|()| not_yet(Debt::NONE));
            }
            state.regions.mark_from_log(note);
            drop(state);
            sys::reschedule();
            if sys::is_being_killed() {
                return Err(Error::EINTR);
            }
            return Ok(not_yet(Debt::NONE));
        }
        let mut verdict = Verdict::Unknown;
        if state.regions.is_in_doubt() {
            match progress.judge(&self.watcher, &mut state) {
                Ok(found) => verdict = found,
                Err(debt) => return Ok(not_yet(debt)),
            }
        }
        let inval = state.regions.pop(verdict);
        let is_sparse = inval.as_ref().is_some_and(Inval::is_the_last) && state.regions.is_sparse();
        let fits = inval.is_none() || out.len() >= 2 * EVENT_SIZE;
        let last = if fits {
            state.regions.take_last()
        } else {
            None
        };
        // Whoever pins a one-shot region's range again must first REGISTER, and waits then.
        let staying = inval.as_ref().filter(|inval| !inval.is_the_last());
        let debt = staying.map_or(Debt::NONE, |inval| self.watcher.debt(&state, inval.span));
        if inval.is_some() {
            self.watcher.set_needs_mutex(true);
        }
        drop(state);

        if let Some(inval) = &inval {
            let copied = out
                .write(&inval.event(features))
                .inspect_err(|_| self.put_back(Some(inval)));
            self.watcher.set_needs_mutex(false);
            copied?;
        }
        if let Some(Err(error)) = last.map(|counter| out.write(&uapi::Event::last(counter))) {
            self.put_back(None);
            // An INVAL that went out makes the read a success, and its wait is still due.
            if inval.is_none() {
                return Err(error);
            }
        }
        if is_sparse {
            self.shrink();
        }
        Ok(Delivered {
            debt,
            is_over: inval.is_none() || last.is_some(),
        })
    }

    #[cold]
    fn put_back(&self, inval: Option<&Inval>) {
        let mut state = self.watcher.lock();
        if let Some(inval) = inval {
            state.regions.unpop(inval);
        }
        state.regions.owe_last();
        drop(state);
        // The file may have looked empty meanwhile.
        self.watcher.outlet.wake_waiters();
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // The notifier can outlive us, and then lets go of the watcher where nothing may sleep.
        let mut state = self.watcher.lock();
        let taken = (state.subscription.take(), state.regions.take_all());
        drop(state);
        drop(taken);
    }
}

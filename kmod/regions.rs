// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that its mutex guards: whatever may sleep while it changes regions.

use crate::{
    log::Position,
    quota::Charge,
    region::{Inval, Region},
    request::Request,
    sys::{self, forest::Block, user::Writer, Arc, Caller, Error, Result, Subscription},
    uapi,
    watcher::{Debt, Watcher},
};

const FEATURES: u32 = uapi::FEATURE_REASONS
    | uapi::FEATURE_ONE_SHOT
    | uapi::FEATURE_ORDINARY
    | uapi::FEATURE_REPLACE
    | uapi::FEATURE_CLOSES;

/// What is left to do after [`Regions::deliver`].
pub(crate) struct Delivered {
    pub(crate) debt: Debt,
    /// Whether the read should stop here.
    pub(crate) is_over: bool,
}

pub(crate) const EVENT_SIZE: usize = size_of::<uapi::Event>();

pub(crate) struct Regions {
    /// Made at the first REGISTER: `open` runs under a mutex that all misc devices share.
    subscription: Option<Subscription>,
    watcher: Arc<Watcher>,
    /// What the file and its blocks of regions take of their user's quota.
    charge: Charge,
}

impl Regions {
    pub(crate) fn new(watcher: Arc<Watcher>, charge: Charge) -> Self {
        Self {
            subscription: None,
            watcher,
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
        let mut state = self.watcher.lock();
        (state.features, state.are_features_fixed) = (granted, true);
        Ok(())
    }

    pub(crate) fn register(&mut self, caller: &Caller<'_>, request: &Request) -> Result<Debt> {
        if self.subscription.is_none() {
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
                result => return result.map(|made| self.subscription = Some(made)),
            }
        }
    }

    #[cold]
    fn grow(&mut self) -> Result {
        let block = Block::new()?;
        self.charge.raise(Block::<Region>::LEN)?;
        self.watcher.lock().queue.grow(block);
        Ok(())
    }

    /// Returns whether there was such a region.
    pub(crate) fn unregister(&mut self, cookie: u64) -> bool {
        self.watcher.lock().queue.remove(cookie)
    }

    /// Copies out the next INVAL, and then the LAST if that is due and fits. What cannot be copied
    /// stays pending, or owed. If the log comes first, it does a part of that instead. `goal` is
    /// how much of the log this `read` must finish, which its first call finds out.
    ///
    /// REGISTER and UNREGISTER wait for the mutex between the dequeue and the copy.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        out: &mut Writer,
        goal: &mut Option<Position>,
    ) -> Result<Delivered> {
        let mut state = self.watcher.lock();
        state.are_features_fixed = true;
        let features = state.features;
        let goal = *goal.get_or_insert(state.queue.log_end());
        if state.queue.work_on_log(goal) {
            drop(state);
            sys::reschedule();
            if sys::is_being_killed() {
                return Err(Error::EINTR);
            }
            return Ok(Delivered {
                debt: Debt::NONE,
                is_over: false,
            });
        }
        let inval = state.queue.pop();
        let fits = inval.is_none() || out.len() >= 2 * EVENT_SIZE;
        let last = if fits { state.queue.take_last() } else { None };
        // Whoever pins a one-shot region's range again must first REGISTER, and waits then.
        let staying = inval.as_ref().filter(|inval| !inval.region.is_one_shot);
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
        Ok(Delivered {
            debt,
            is_over: inval.is_none() || last.is_some(),
        })
    }

    #[cold]
    fn put_back(&self, inval: Option<&Inval>) {
        let mut state = self.watcher.lock();
        if let Some(inval) = inval {
            state.queue.unpop(inval);
        }
        state.queue.owe_last();
        drop(state);
        // The file may have looked empty meanwhile.
        self.watcher.outlet.wake_waiters();
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        // The notifier can outlive us, and then lets go of the watcher where nothing may sleep.
        let regions = self.watcher.lock().queue.take_all();
        drop(regions);
    }
}

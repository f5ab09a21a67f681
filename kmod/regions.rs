// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that its mutex guards: the calls that add, drop and read regions.

use crate::{
    in_flight::Ticket,
    region::{Hits, Inval},
    span::Span,
    sys::{forest::Detached, user::Writer, Arc, Caller, Error, Result, Subscription},
    uapi,
    watcher::{State, Watcher},
};

/// Invalidations that the caller must wait out, after it has dropped the mutex.
#[must_use]
pub(crate) struct Debt(Option<(Span, Ticket)>);

impl Debt {
    /// Call it under the same hold of the spinlock that leaves the region over `span` quiet.
    #[inline]
    fn note(state: &State, span: Option<Span>) -> Self {
        Self(span.and_then(|span| Some((span, state.in_flight.ticket_for(span)?))))
    }

    #[inline]
    pub(crate) fn settle(self, watcher: &Watcher) -> Result {
        match self.0 {
            Some((span, ticket)) => watcher.wait_out(span, ticket),
            None => Ok(()),
        }
    }
}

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
    /// Kept from the last UNREGISTER, since a full cache follows each with a REGISTER.
    spare: Option<Detached<Hits>>,
}

impl Regions {
    pub(crate) fn new(watcher: Arc<Watcher>) -> Self {
        Self {
            subscription: None,
            watcher,
            spare: None,
        }
    }

    /// Grants the supported bits of `wanted`, and tells the caller through `reply`.
    pub(crate) fn exchange_features(&mut self, wanted: u32, mut reply: Writer) -> Result {
        if self.watcher.lock().features.is_some() {
            return Err(Error::EINVAL);
        }
        let granted = wanted & uapi::FEATURE_REASONS;
        reply.write(&granted)?;
        self.watcher.lock().features = Some(granted);
        Ok(())
    }

    /// Adds a region, unless the file has `limit` already.
    #[inline]
    pub(crate) fn register(
        &mut self,
        caller: &Caller<'_>,
        request: &uapi::RegisterIoctl,
        limit: usize,
    ) -> Result<Debt> {
        if self.subscription.is_none() {
            self.subscription = Some(Subscription::new(caller, self.watcher.clone())?);
        }
        if self.spare.is_none() {
            self.spare = Some(Detached::new()?);
        }
        let span = requested_span(request, caller.address_space_end());

        let mut state = self.watcher.lock();
        // Old Open MPI leaves `flags` uninitialised, and asks for no features.
        if state.fix_features() != 0 && (request.flags != 0 || request.reserved != 0) {
            return Err(Error::EINVAL);
        }
        let span = span.ok_or(Error::EINVAL)?;
        let has_room = state.queue.len() < limit;
        let vacancy = state.queue.vacancy(request.user_cookie);
        let vacancy = vacancy.ok_or(Error::EINVAL)?;
        let node = self.spare.take_if(|_| has_room).ok_or(Error::ENOSPC)?;
        vacancy.fill(node, span);
        Ok(Debt::note(&state, Some(span)))
    }

    #[inline]
    pub(crate) fn unregister(&mut self, cookie: u64) -> Result {
        let node = self.watcher.lock().queue.remove(cookie);
        self.spare = Some(node.ok_or(Error::EINVAL)?);
        Ok(())
    }

    /// Copies out the next INVAL, and then the LAST if that is due and fits. What cannot be copied
    /// stays pending, or owed.
    ///
    /// The mutex keeps UNREGISTER away between the dequeue and the copy.
    #[inline]
    pub(crate) fn deliver(&mut self, out: &mut Writer) -> Result<Delivered> {
        let mut state = self.watcher.lock();
        let features = state.fix_features();
        let inval = state.queue.pop();
        let fits = inval.is_none() || out.len() >= 2 * EVENT_SIZE;
        let last = if fits { state.queue.take_last() } else { None };
        let debt = Debt::note(&state, inval.as_ref().map(|inval| inval.span));
        drop(state);

        if let Some(inval) = &inval {
            out.write(&inval.event(features))
                .inspect_err(|_| self.put_back(Some(inval)))?;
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

fn requested_span(request: &uapi::RegisterIoctl, address_space_end: usize) -> Option<Span> {
    let start = usize::try_from(request.start).ok()?;
    let end = usize::try_from(request.end).ok()?;
    if start >= address_space_end {
        return None;
    }
    // One old client passes an inclusive end.
    Span::new(start, if start == end { start + 1 } else { end })
}

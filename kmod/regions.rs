// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that its mutex guards: regions by cookie, and the notifier.

use crate::{
    in_flight::Ticket,
    queue::{Inval, Region},
    span::Span,
    sys::{
        forest::{Detached, Key},
        notifier::Subscription,
        GFP_CHARGED,
    },
    uapi,
    watcher::{State, Watcher},
};
use kernel::{
    mm::MmWithUser,
    prelude::*,
    rbtree::{Entry, RBTree, RBTreeNodeReservation},
    sync::Arc,
    uaccess::UserSliceWriter,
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

/// The memory for one region.
type Storage = (Detached<Region>, RBTreeNodeReservation<u64, Key<Region>>);

pub(crate) struct Regions {
    watcher: Arc<Watcher>,
    /// Made at the first REGISTER: `open` runs under a mutex that all misc devices share.
    subscription: Option<Subscription<Watcher>>,
    by_cookie: RBTree<u64, Key<Region>>,
    len: usize,
    limit: usize,
    /// Kept from the last UNREGISTER, since a full cache follows each with a REGISTER.
    spare: Option<Storage>,
    /// `None` until an exchange, a REGISTER or a `read` fixes them.
    features: Option<u32>,
}

impl Regions {
    pub(crate) fn new(watcher: Arc<Watcher>) -> Self {
        Self {
            watcher,
            subscription: None,
            by_cookie: RBTree::new(),
            len: 0,
            limit: crate::max_regions(),
            spare: None,
            features: None,
        }
    }

    /// Grants the supported bits of `wanted`, and tells the caller through `reply`.
    pub(crate) fn exchange_features(&mut self, wanted: u32, mut reply: UserSliceWriter) -> Result {
        if self.features.is_some() {
            return Err(EINVAL);
        }
        let granted = wanted & uapi::FEATURE_REASONS;
        reply.write(&granted)?;
        self.features = Some(granted);
        self.watcher.lock().report.features = granted;
        Ok(())
    }

    /// Returns the features, which can no longer change.
    pub(crate) fn fix_features(&mut self) -> u32 {
        *self.features.get_or_insert(0)
    }

    #[inline]
    pub(crate) fn register(&mut self, mm: &MmWithUser, span: Span, cookie: u64) -> Result<Debt> {
        let Entry::Vacant(vacancy) = self.by_cookie.entry(cookie) else {
            return Err(EINVAL);
        };
        if self.len >= self.limit {
            return Err(ENOSPC);
        }
        if self.subscription.is_none() {
            self.subscription = Some(Subscription::new(mm, self.watcher.clone())?);
        }
        let (node, reservation) = match self.spare.take() {
            Some(storage) => storage,
            None => (Detached::new()?, RBTreeNodeReservation::new(GFP_CHARGED)?),
        };

        let mut state = self.watcher.lock();
        let key = state.queue.insert(node, span, cookie);
        let debt = Debt::note(&state, Some(span));
        drop(state);

        vacancy.insert(key, reservation);
        self.len += 1;
        Ok(debt)
    }

    #[inline]
    pub(crate) fn unregister(&mut self, cookie: u64) -> Result {
        let mut map_node = self.by_cookie.find_mut(&cookie).ok_or(EINVAL)?;
        let node = self.watcher.lock().queue.remove(map_node.get_mut().take());
        let reservation = map_node.remove_node().into_reservation();
        self.spare = node.map(|node| (node, reservation));
        self.len -= 1;
        Ok(())
    }

    /// Copies out the next INVAL, and then the LAST if that is due and fits. What cannot be copied
    /// stays pending, or owed.
    ///
    /// The mutex keeps UNREGISTER away between the dequeue and the copy.
    #[inline]
    pub(crate) fn deliver(&mut self, out: &mut UserSliceWriter) -> Result<Delivered> {
        let features = self.fix_features();
        let mut state = self.watcher.lock();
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
        let key = inval.and_then(|inval| self.by_cookie.get(&inval.cookie));
        let mut state = self.watcher.lock();
        if let Some((key, inval)) = key.zip(inval) {
            state.queue.unpop(key, inval);
        }
        state.queue.owe_last();
        drop(state);
        // The file may have looked empty meanwhile.
        self.watcher.readers.wake_waiters();
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        // The notifier goes first. An `end` can be lost here, so nothing below may wait for one.
        self.subscription = None;
        while let Some(cookie) = self
            .by_cookie
            .cursor_front()
            .map(|first| *first.current().0)
        {
            if self.unregister(cookie).is_err() {
                break;
            }
            kernel::task::might_sleep();
        }
    }
}

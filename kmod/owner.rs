// SPDX-License-Identifier: GPL-2.0

//! What an open file does under its mutex: all that may sleep, but for the wait for an invalidation.

use crate::{
    deferred::ScanNumber,
    forest::{Block, Trimmed, BLOCK_NODES},
    frames::{Comparison, Outcome},
    quota::Charge,
    region::Inval,
    regions::{ComparisonId, FileId},
    request::Request,
    sys::{self, user::Writer, Arc, Caller, CounterPage, Error, Key, Result},
    uapi,
    watcher::{PendingWait, State, Watcher},
};
use core::sync::atomic::{AtomicBool, Ordering};

/// The features that need snapshots or causes.
const DETAILS: u32 = uapi::FEATURE_CERTAIN | uapi::FEATURE_CAUSE | uapi::FEATURE_SIGNAL;

const FEATURES: u32 = DETAILS
    | uapi::FEATURE_REASONS
    | uapi::FEATURE_ONE_SHOT
    | uapi::FEATURE_ORDINARY
    | uapi::FEATURE_REPLACE
    | uapi::FEATURE_CLOSES
    | uapi::FEATURE_IDENTIFY
    | uapi::FEATURE_PRIVATE_FRAMES;

/// A region that is invalidated during this many comparisons in a row gets its event without one.
const MOST_COMPARISONS: u8 = 4;

pub(crate) const EVENT_SIZE: usize = size_of::<uapi::Event>();

/// Whether REGISTER and UNREGISTER must take the mutex. They must until the file's first REGISTER, and
/// while a `read` has an event out that it may have to put back.
pub(crate) struct NeedsMutex(AtomicBool);

impl NeedsMutex {
    pub(crate) fn new() -> Self {
        Self(AtomicBool::new(true))
    }

    /// The answer holds for as long as the caller has the spinlock.
    #[inline]
    pub(crate) fn get(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Turning it on needs the spinlock too.
    #[inline]
    fn set(&self, on: bool) {
        self.0.store(on, Ordering::Release);
    }
}

/// How far one `read` has come.
#[derive(Default)]
pub(crate) struct Progress {
    /// The scan that it must see finished.
    goal: Option<ScanNumber>,
    /// The comparison that it must make next, with no lock held.
    due: Option<(ComparisonId, Comparison)>,
    /// The one that it has just made.
    made: Option<(ComparisonId, Outcome)>,
    /// How many it has begun for the next event.
    comparisons: u8,
}

impl Progress {
    /// Makes the comparison that is due, if any is.
    #[inline]
    pub(crate) fn compare(&mut self, caller: &Caller<'_>, key: &Key) -> Result {
        if let Some((id, comparison)) = &self.due {
            (self.made, self.due) = (Some((*id, comparison.run(caller, key)?)), None);
        }
        Ok(())
    }
}

/// What is left to do after [`Owner::deliver`].
pub(crate) struct Delivered {
    pub(crate) wait: PendingWait,
    /// Whether the read should stop here.
    pub(crate) is_over: bool,
}

/// It owns the file's place in the watcher.
pub(crate) struct Owner {
    watcher: Arc<Watcher>,
    pub(crate) id: FileId,
    has_registered: bool,
    /// What the file and its blocks of regions take of their user's quota.
    charge: Charge,
}

impl Owner {
    pub(crate) fn new(
        watcher: Arc<Watcher>,
        page: Arc<CounterPage>,
        charge: Charge,
    ) -> Result<Self> {
        Ok(Self {
            id: watcher.add_file(page)?,
            watcher,
            has_registered: false,
            charge,
        })
    }

    /// Grants the supported bits of `wanted`, and tells the caller through `reply`.
    pub(crate) fn exchange_features(&mut self, wanted: u32, mut reply: Writer) -> Result {
        if self
            .watcher
            .lock()
            .regions
            .file(self.id)?
            .data()
            .are_features_fixed
        {
            return Err(Error::EINVAL);
        }
        let granted = wanted & FEATURES;
        reply.write(&granted)?;
        let mut state = self.watcher.lock();
        state.wants_details |= granted & DETAILS != 0;
        let mut file = state.regions.file(self.id)?;
        (file.data().features, file.data().are_features_fixed) = (granted, true);
        Ok(())
    }

    /// The watcher must have subscribed.
    pub(crate) fn register(
        &mut self,
        request: &Request,
        needs_mutex: &NeedsMutex,
    ) -> Result<PendingWait> {
        if !self.has_registered {
            let mut state = self.watcher.lock();
            state.regions.activate(self.id, self.watcher.limits())?;
            state.regions.file(self.id)?.data().are_features_fixed = true;
            self.has_registered = true;
            needs_mutex.set(false);
        }
        loop {
            let mut state = self.watcher.lock();
            if let Some(wait) = self.watcher.add_region(&mut state, self.id, request)? {
                return Ok(wait);
            }
            drop(state);
            self.grow()?;
        }
    }

    #[cold]
    fn grow(&mut self) -> Result {
        let block = Block::new()?;
        self.charge.raise(BLOCK_NODES)?;
        self.watcher.lock().regions.file(self.id)?.grow(block);
        Ok(())
    }

    /// Frees the blocks that hold no region, and gives their quota back.
    #[cold]
    pub(crate) fn shrink(&mut self) {
        loop {
            let mut state = self.watcher.lock();
            let trimmed = state.regions.file(self.id).map(|mut file| file.trim());
            drop(state);
            match trimmed {
                Ok(Trimmed::Freed(_block)) => self.charge.lower(BLOCK_NODES),
                Ok(Trimmed::More) => {}
                Ok(Trimmed::All) | Err(_) => return,
            }
            sys::reschedule();
        }
    }

    /// Returns whether there was such a region.
    pub(crate) fn unregister(&mut self, cookie: u64) -> bool {
        self.watcher.lock().regions.remove(self.id, cookie)
    }

    /// Copies out the next INVAL, and then the LAST if that is due and fits. What cannot be copied
    /// stays pending, or owed. If a scan or a comparison comes first, it sees to that instead.
    ///
    /// REGISTER and UNREGISTER wait for the mutex between the dequeue and the copy.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        out: &mut Writer,
        progress: &mut Progress,
        needs_mutex: &NeedsMutex,
    ) -> Result<Delivered> {
        let not_yet = |wait| Delivered {
            wait,
            is_over: false,
        };
        let (watcher, id) = (&*self.watcher, self.id);
        let mut state = watcher.lock();
        let regions = &mut state.regions;
        let goal = *progress.goal.get_or_insert(regions.deferred.needed());
        if !regions.deferred.is_empty() && regions.scan_if_due(id, goal, watcher.limits()) {
            drop(state);
            sys::reschedule();
            if sys::is_being_killed() {
                return Err(Error::EINTR);
            }
            return Ok(not_yet(PendingWait::NONE));
        }
        let has_deferred = !regions.deferred.is_empty();
        let mut file = regions.file(id)?;
        file.data().are_features_fixed = true;
        let (features, mut outcome) = (file.data().features, Outcome::Unknown);
        if has_deferred || file.data().expects_deferred || file.needs_comparison() {
            match self.prepare_pop(&mut state, progress) {
                Ok(found) => outcome = found,
                Err(wait) => return Ok(not_yet(wait)),
            }
            file = state.regions.file_for_pop(id)?;
        }
        let inval = file.pop(outcome);
        let fits = inval.is_none() || out.len() >= 2 * EVENT_SIZE;
        let may_end = fits && !has_deferred;
        let is_sparse = inval.as_ref().is_some_and(Inval::ends_region) && file.is_sparse();
        let last = may_end.then(|| file.take_last()).flatten();
        // Whoever pins a one-shot region's range again must first REGISTER, and waits then.
        let staying = inval.as_ref().filter(|inval| !inval.ends_region());
        let wait = staying.map_or(PendingWait::NONE, |it| {
            watcher.pending_wait(&state, it.span)
        });
        if inval.is_some() {
            needs_mutex.set(true);
        }
        drop(state);

        if let Some(inval) = &inval {
            let copied = out.write(&inval.event(features));
            let copied = copied.inspect_err(|_| self.put_back(Some(inval)));
            needs_mutex.set(false);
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
            wait,
            is_over: inval.is_none() || last.is_some(),
        })
    }

    /// The outcome for the oldest event, or else what to wait for before its comparison.
    #[cold]
    fn prepare_pop(
        &self,
        state: &mut State,
        progress: &mut Progress,
    ) -> core::result::Result<Outcome, PendingWait> {
        if self.has_registered {
            state.regions.stop_expecting_deferred(self.id);
        }
        let mut file = state.regions.file(self.id).or(Err(PendingWait::NONE))?;
        if !file.needs_comparison() {
            return Ok(Outcome::Unknown);
        }
        let made = progress.made.take();
        let outcome = made.and_then(|(id, outcome)| file.end_comparison(id, outcome));
        if outcome.is_none() && progress.comparisons < MOST_COMPARISONS {
            progress.due = file.begin_comparison();
            progress.comparisons += 1;
            let wait = |(_, due): (_, Comparison)| self.watcher.pending_wait(state, due.whole);
            return Err(progress.due.map_or(PendingWait::NONE, wait));
        }
        progress.comparisons = 0;
        Ok(outcome.unwrap_or(Outcome::Unknown))
    }

    #[cold]
    fn put_back(&self, inval: Option<&Inval>) {
        if let Ok(mut file) = self.watcher.lock().regions.file(self.id) {
            inval.inspect(|inval| file.unpop(inval));
            file.data().owe_last();
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.watcher.remove_file(self.id);
    }
}

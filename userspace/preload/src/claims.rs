//! What becomes of each cache whose library has asked for its switches, and whose pins are for it.

use crate::{host::Object, watch::Watcher};
use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use ummunotify_stacks::{report::State, verdict, Stack, STACKS};

/// Each reason is for the verdict.
#[derive(Clone, PartialEq)]
pub(crate) enum Fate {
    /// It is on, and we keep it fresh.
    Watched,
    /// It is off, and our cache serves its pins.
    Replaced(String),
    /// It is off.
    Uncached(String),
    /// It is on, though we cannot keep it fresh.
    Kept(String),
    /// It is off by default, or the kernel keeps it fresh.
    Harmless,
}

impl Fate {
    /// The arguments are those of [`ummunotify_stacks::decide`].
    pub(crate) fn decide(declined_by: Option<&str>, obstacle: Option<&str>) -> Self {
        let no_device = || Watcher::open().err().map(|error| error.to_string());
        match ummunotify_stacks::decide(declined_by, no_device, obstacle) {
            (_, None) => Self::Watched,
            (State::Replaced, Some(reason)) => Self::Replaced(reason),
            (State::Uncached, Some(reason)) => Self::Uncached(reason),
            (_, Some(reason)) => Self::Kept(reason),
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        matches!(self, Self::Watched | Self::Kept(_))
    }

    /// Tells the verdict of the cache `name`, where there is no `ibv_reg_mr` to put ours under.
    pub(crate) fn announce(&self, name: &str) {
        match self {
            Self::Watched | Self::Harmless => {}
            Self::Uncached(reason) => verdict::uncached(name, reason),
            Self::Kept(reason) => verdict::unknown(name, reason),
            Self::Replaced(reason) => verdict::uncached(
                name,
                &format!(
                    "{reason}, and our cache cannot go under it: remove that cause, or take the \
                     risk with --keep-caches"
                ),
            ),
        }
    }
}

/// Is told of a pin before it is made, and of whether it is only for on-demand paging.
pub(crate) type BeforePin = &'static (dyn Fn(Range<usize>, bool) + Sync);

/// One copy of a stack, and the fate of its cache.
pub(crate) struct Claim {
    stack: &'static Stack,
    /// Where the object that holds the cache starts.
    object: usize,
    pub(crate) name: String,
    pub(crate) fate: Fate,
    pub(crate) before_pin: Option<BeforePin>,
    is_announced: AtomicBool,
}

static CLAIMS: boxcar::Vec<Claim> = boxcar::Vec::new();

impl Claim {
    pub(crate) fn new(stack: &'static Stack, object: &Object, name: &str, fate: Fate) -> Self {
        // Another object must never take its addresses.
        object.open();
        let (object, name) = (object.span.start, name.into());
        Self { stack, object, name, fate, before_pin: None, is_announced: false.into() }
    }

    /// From now on, it stands for this object's copy of the stack.
    pub(crate) fn make(self) -> &'static Self {
        let old = latest(|old| old.stack == self.stack && old.object == self.object);
        old.filter(|old| old.fate == self.fate).unwrap_or_else(|| &CLAIMS[CLAIMS.push(self)])
    }

    pub(crate) fn of(stack: &Stack, object: &Object) -> Option<&'static Self> {
        latest(|claim| claim.stack == stack && claim.object == object.span.start)
    }

    /// The cache that the pins of `pinner` are for.
    pub(crate) fn on(pinner: &Object) -> Option<&'static Self> {
        let helped = |stack: &&Stack| {
            let helps = stack.helpers.iter().any(|helper| pinner.is_called(helper));
            helps.then(|| latest(|claim| claim.stack == *stack)).flatten()
        };
        let own = STACKS.iter().find_map(|stack| Self::of(stack, pinner));
        own.or_else(|| STACKS.iter().find_map(helped))
    }

    /// As [`Fate::announce`], the first time.
    pub(crate) fn announce(&self) {
        if !self.is_announced.swap(true, Relaxed) {
            self.fate.announce(&self.name);
        }
    }
}

fn latest(wanted: impl Fn(&Claim) -> bool) -> Option<&'static Claim> {
    CLAIMS.iter().map(|(_, claim)| claim).filter(|claim| wanted(claim)).last()
}

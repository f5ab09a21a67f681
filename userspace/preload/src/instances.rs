//! What becomes of each cache whose library has asked for its switches, and whose pins are for it.

use crate::{
    host::{self, Object},
    pins::{Subscriptions, Watcher},
};
use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use ummunotify_report::verdict;
use ummunotify_stacks::{Stack, State, STACKS};

/// Each reason is for the verdict.
#[derive(Clone, PartialEq)]
pub(crate) enum Mode {
    /// It is on, and we keep it fresh.
    Watched,
    /// It is off, and our cache serves its pins.
    Replaced(String),
    /// It is on for a GPU's memory, and we keep it from reusing any other.
    OnlyForDevices(String),
    /// It is emptied before each search, and keeps its last pin until then.
    Emptied(String),
    /// It is off.
    Uncached(String),
    /// It is on, though we cannot keep it fresh.
    LeftOn(String),
    /// It is off by default, or the kernel keeps it fresh.
    Harmless,
}

impl Mode {
    /// The arguments are those of [`ummunotify_stacks::decide`].
    pub(crate) fn decide(declined_by: Option<&str>, obstacle: Option<&str>) -> Self {
        let no_device = || Watcher::open().err().map(|error| error.to_string());
        match ummunotify_stacks::decide(declined_by, no_device, obstacle, host::keeps_caches()) {
            (_, None) => Self::Watched,
            (State::Replaced, Some(reason)) => Self::Replaced(reason),
            (State::Uncached, Some(reason)) if declined_by.or(obstacle).is_none() => {
                Self::OnlyForDevices(reason)
            }
            (State::Uncached, Some(reason)) => Self::Uncached(reason),
            (_, Some(reason)) => Self::LeftOn(reason),
        }
    }

    /// The same for a stack whose switch we have to leave in place, and which that only empties.
    pub(crate) fn emptied(self) -> Self {
        match self {
            Self::Replaced(reason) | Self::Uncached(reason) | Self::OnlyForDevices(reason) => {
                Self::Emptied(reason)
            }
            other => other,
        }
    }

    /// Whether the library is to get the user's own settings.
    pub(crate) fn is_on(&self) -> bool {
        matches!(self, Self::Watched | Self::OnlyForDevices(_) | Self::LeftOn(_))
    }

    /// Tells the verdict of the cache `name`, where there is no `ibv_reg_mr` to put ours under.
    pub(crate) fn announce(&self, name: &str) {
        match self {
            Self::Watched | Self::Harmless => {}
            Self::OnlyForDevices(reason) => {
                verdict::uncached(name, &format!("{reason}. Its cache stays on for GPU memory"))
            }
            Self::Uncached(reason) | Self::Emptied(reason) => verdict::uncached(name, reason),
            Self::LeftOn(reason) => verdict::unknown(name, reason),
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

/// Is told of a pin before it is made, and of whether it is only for on-demand paging. Returns the cache
/// that may subscribe to it, if there is one yet.
pub(crate) type BeforePin = &'static (dyn Fn(Range<usize>, bool) -> Option<Subscriptions> + Sync);

/// One copy of a stack, and the mode of its cache.
pub(crate) struct Instance {
    pub(crate) stack: &'static Stack,
    /// Where the object that holds the cache starts.
    object: usize,
    pub(crate) name: String,
    pub(crate) mode: Mode,
    pub(crate) before_pin: Option<BeforePin>,
    /// Whether we see it create its cache. We tell the verdict then, and wrap the cache's pins.
    pub(crate) has_a_cache: bool,
    is_announced: AtomicBool,
}

static INSTANCES: boxcar::Vec<Instance> = boxcar::Vec::new();

impl Instance {
    pub(crate) fn new(stack: &'static Stack, object: &Object, name: &str, mode: Mode) -> Self {
        // Another object must never take its addresses.
        object.keep_loaded();
        let (object, name) = (object.span.start, name.into());
        Self {
            stack,
            object,
            name,
            mode,
            before_pin: None,
            has_a_cache: false,
            is_announced: false.into(),
        }
    }

    /// From now on, it stands for this object's copy of the stack.
    pub(crate) fn add(self) -> &'static Self {
        let old = latest(|old| old.stack == self.stack && old.object == self.object);
        let is_the_same =
            |old: &&Self| old.mode == self.mode && old.has_a_cache >= self.has_a_cache;
        old.filter(is_the_same).unwrap_or_else(|| &INSTANCES[INSTANCES.push(self)])
    }

    pub(crate) fn of(stack: &Stack, object: &Object) -> Option<&'static Self> {
        latest(|it| it.stack == stack && it.object == object.span.start)
    }

    /// The cache that the pins of `pinner` are for.
    pub(crate) fn on(pinner: &Object) -> Option<&'static Self> {
        let helped = |stack: &&Stack| {
            let helps = stack.helpers.iter().any(|helper| pinner.is_called(helper));
            helps.then(|| latest(|it| it.stack == *stack)).flatten()
        };
        latest(|_| true)?;
        let own = STACKS.iter().find_map(|stack| Self::of(stack, pinner));
        own.or_else(|| STACKS.iter().find_map(helped))
    }

    /// As [`Mode::announce`], the first time.
    pub(crate) fn announce(&self) {
        if !self.is_announced.swap(true, Relaxed) {
            self.mode.announce(&self.name);
        }
    }
}

fn latest(wanted: impl Fn(&Instance) -> bool) -> Option<&'static Instance> {
    INSTANCES.iter().map(|(_, it)| it).filter(|it| wanted(it)).last()
}

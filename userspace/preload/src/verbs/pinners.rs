//! Works out whose cache a pin is for, and tells the verdict if that is slow or unknown.

use super::{ffi::*, Pinning, Request};
use crate::{
    adapters::replaced::Domain,
    diagnose::{programs_monitors, quiet_owner},
    host::{
        self, callers, dynamic::bindings, is_active, preserving_thread_state, Caller, Object,
        PerCaller, Scope,
    },
    instances::{Instance, Mode},
    pins::{Owner, OwnerKind},
    unreached,
};
use once_cell::race::OnceBool;
use procfs_core::process::Status;
use std::{
    ffi::CStr,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};
use ummunotify::read_proc;
use ummunotify_report::verdict;
use ummunotify_stacks::State;

const PINS: [&CStr; 6] = [
    c"ibv_reg_mr",
    c"ibv_reg_mr_iova",
    c"ibv_reg_mr_iova2",
    c"ibv_reg_mr_ex",
    c"ibv_reg_dmabuf_mr",
    c"ibv_rereg_mr",
];
const RELEASE: &CStr = c"ibv_dereg_mr";

static HAS_SEEN_A_PIN: AtomicBool = AtomicBool::new(false);
static HAS_SEEN_A_RELEASE: AtomicBool = AtomicBool::new(false);

static PINNERS: PerCaller<Pinner> = PerCaller::new();

/// An object that calls libibverbs. That library is never unloaded once it has loaded a driver.
pub(crate) struct Pinner {
    pub(crate) verbs: Verbs,
    pub(crate) object: Option<Object>,
    /// How many objects had been unloaded when we last saw that this one was still there.
    unloads: AtomicU64,
    /// Whether it only passes other objects' pins on, as libibverbs and a tracing tool do.
    is_a_go_between: bool,
    /// Whether its own calls of libibverbs are bound to us, or to a tool before us.
    is_bound_to_us: OnceBool,
    /// Whether we have looked for stacks that have passed us by, on its account.
    is_judged: AtomicBool,
    path: String,
    may_be_checked: OnceBool,
}

impl Pinner {
    pub(super) fn of(caller: Caller) -> &'static Self {
        PINNERS.get(caller, |scope: &Scope| {
            let passes_on =
                |object: &Object| PINS.iter().any(|name| object.own_symbol(name).is_some());
            verdict::is_standard_error_intact();
            Self {
                verbs: Verbs::find(scope),
                object: scope.object.clone(),
                unloads: host::unloads().into(),
                is_a_go_between: scope.object.as_ref().is_some_and(passes_on),
                is_bound_to_us: OnceBool::new(),
                is_judged: false.into(),
                path: scope
                    .object
                    .as_ref()
                    .map_or("generated code".into(), |it| it.path().to_string_lossy().into()),
                may_be_checked: OnceBool::new(),
            }
        })
    }

    /// The same, even if another object has had these addresses before.
    fn at_present(caller: Caller) -> &'static Self {
        let (known, unloads) = (Self::of(caller), host::unloads());
        if known.unloads.load(Relaxed) != unloads && Object::holding(caller) != known.object {
            PINNERS.forget(caller);
            return Self::of(caller);
        }
        known.unloads.store(unloads, Relaxed);
        known
    }

    /// The cache that its pins are for, if we know of one.
    fn instance(&self) -> Option<&'static Instance> {
        let object = self.object.as_ref()?;
        if !self.is_judged.load(Relaxed) && Instance::on(object).is_none() {
            unreached::add_instances();
            self.is_judged.store(true, Relaxed);
        }
        Instance::on(object)
    }

    /// Who is to answer for a pin of its own that no cache of ours serves, if that must be checked.
    fn owner(&'static self, instance: Option<&'static Instance>) -> Option<Owner> {
        let Some(instance) = instance else {
            return Some(Owner { name: &self.path, kind: OwnerKind::Program });
        };
        if !instance.has_a_cache {
            instance.announce();
        }
        let kind = match instance.mode {
            Mode::Watched if !instance.has_a_cache => OwnerKind::Held,
            Mode::Uncached(_) | Mode::Replaced(_) | Mode::LeftOn(_) => OwnerKind::Stack,
            // A cache may keep these while they are idle, and will not use them again if they are stale.
            Mode::Watched | Mode::OnlyForDevices(_) | Mode::Emptied(_) | Mode::Harmless => {
                return None
            }
        };
        Some(Owner { name: &instance.name, kind })
    }

    /// Whether its posts may need checks, though it may not have registered anything yet.
    pub(super) fn may_be_checked(&self) -> bool {
        let mode = || Some(&Instance::on(self.object.as_ref()?)?.mode);
        let is_the_program = self.object.as_ref().is_some_and(Object::is_the_program);
        let judge = || {
            is_active()
                && (is_the_program
                    || matches!(mode(), None | Some(Mode::LeftOn(_) | Mode::Uncached(_))))
        };
        self.may_be_checked.get_or_init(|| preserving_thread_state(judge))
    }

    /// Whether what we lend it is sure to come back to us. libibverbs would crash on a proxy.
    /// It is `None` while we cannot yet tell.
    fn gives_back(&self) -> Option<bool> {
        let is_bound_to_us = self.is_bound_to_us.get_or_init(|| {
            let references = bindings(&[PINS[0], PINS[2], PINS[5], RELEASE], |it| {
                Some(it) == self.object.as_ref()
            });
            references.iter().any(|it| it.name == RELEASE)
                && !references.iter().any(|it| it.passes_us_by())
        });
        // A tool before us might go straight to libibverbs.
        let comes_to_us = || {
            let first = Object::definitions(RELEASE, None)
                .first()
                .and_then(|it| Object::holding(it.0.address()));
            first.is_some_and(|first| first.is_ours())
        };
        (!is_bound_to_us || HAS_SEEN_A_RELEASE.load(Relaxed) || comes_to_us())
            .then_some(is_bound_to_us)
    }
}

pub(super) fn note_a_release() {
    if !HAS_SEEN_A_RELEASE.load(Relaxed) {
        HAS_SEEN_A_RELEASE.store(true, Relaxed);
    }
}

/// What is to become of a pin.
pub(super) enum Met {
    /// This cache of ours is to serve it.
    Ours(&'static Domain),
    /// It goes on to libibverbs.
    Passed(Pinning),
}

/// Meets a pin that no tracker has wrapped.
///
/// # Safety
///
/// The request's protection domain must be open.
pub(super) unsafe fn meet(request: &Request, caller: Caller) -> Met {
    HAS_SEEN_A_PIN.store(true, Relaxed);
    let passed =
        |owner: Option<Owner>| Met::Passed(owner.map_or(Pinning::ForACache, Pinning::ToCheck));
    let source_at =
        |frame: Caller| Some((frame, Pinner::at_present(frame))).filter(|it| !it.1.is_a_go_between);
    let Some((source, pinner)) = source_at(caller).or_else(|| callers().find_map(source_at)) else {
        return passed(None);
    };
    let Some(instance) = pinner.instance() else { return passed(pinner.owner(None)) };
    let is_on_demand = request.access & ON_DEMAND != 0;
    if let Some(all) =
        instance.before_pin.and_then(|before_pin| before_pin(request.range(), is_on_demand))
    {
        return Met::Passed(Pinning::ToSubscribe(all));
    }
    match (&instance.mode, matches!(instance.mode, Mode::Replaced(_)).then(|| pinner.gives_back()))
    {
        _ if is_on_demand || request.len == 0 => passed(None),
        (_, Some(None)) => passed(None),
        (Mode::Replaced(reason), Some(Some(true))) => {
            // SAFETY: Our caller promises that.
            let new = || unsafe { Domain::new(pinner, request, instance, reason) };
            let domain =
                Domain::of(source, request).or_else(|| request.can_be_cached().then(new)?);
            domain.map_or_else(
                || passed(Some(Owner { name: &instance.name, kind: OwnerKind::Stack })),
                Met::Ours,
            )
        }
        _ => passed(pinner.owner(Some(instance))),
    }
}

/// Meets a pin that has reached a driver unseen, as through `dlvsym`. Some drivers pin their own queues too,
/// which we know by the lack of a public function of libibverbs's among their callers.
pub(super) fn meet_behind_a_driver(driver: Caller) -> Option<Owner> {
    let is_in_a_pin =
        |frame: &Caller| Pinner::of(*frame).is_a_go_between && Object::is_in_one_of(*frame, &PINS);
    let outer = callers().skip_while(|frame| *frame != driver).skip_while(|it| !is_in_a_pin(it));
    let pinner = outer.map(Pinner::at_present).find(|pinner| !pinner.is_a_go_between)?;
    HAS_SEEN_A_PIN.store(true, Relaxed);
    let instance = pinner.instance();
    // We do not see which of these a cache subscribes to.
    pinner
        .owner(instance)
        .filter(|_| instance.is_none_or(|it| it.before_pin.is_none() || it.mode != Mode::Watched))
}

/// Is for a process that has no findings, before we say that it had nothing to protect.
pub(crate) fn report_unseen_pins() {
    let has_pins = || read_proc::<Status>("/proc/self/status").is_some_and(|it| it.vmpin > Some(0));
    if let Some((name, counts)) = quiet_owner() {
        verdict::protected(name, State::Checked, None, || counts);
    } else if !HAS_SEEN_A_PIN.load(Relaxed) && has_pins() && programs_monitors().next().is_none() {
        let name = std::env::current_exe().unwrap_or_default();
        verdict::unknown(
            &name.to_string_lossy(),
            "it has pinned memory in a way that we cannot see",
        );
    }
}

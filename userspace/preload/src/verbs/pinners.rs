//! Works out whose cache a pin is for, and tells the verdict if that is slow or unknown.

use super::{ffi::*, under::Domain, Request, HAS_SEEN_A_PIN};
use crate::{
    claims::{Claim, Fate},
    host::{bindings, callers, is_active, politely, Caller, Handle, Object, PerCaller, Scope},
    unreached,
    watch::{program_has_a_monitor, Owner, OwnerKind},
};
use std::{
    ffi::{c_void, CStr},
    fs,
    mem::MaybeUninit,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        OnceLock,
    },
};
use ummunotify_stacks::verdict;

const PINS: [&CStr; 5] =
    [c"ibv_reg_mr", c"ibv_reg_mr_iova", c"ibv_reg_mr_iova2", c"ibv_reg_mr_ex", c"ibv_rereg_mr"];
const RELEASE: &CStr = c"ibv_dereg_mr";

static HAS_SEEN_A_RELEASE: AtomicBool = AtomicBool::new(false);

/// An object that calls libibverbs.
pub(super) struct Pinner {
    pub(super) verbs: Verbs,
    pub(super) object: Option<Object>,
    /// Whether it only passes other objects' pins on, as a tracing tool does.
    is_a_go_between: bool,
    /// Whether its own calls of libibverbs are bound to us, or to a tool before us.
    is_bound_to_us: OnceLock<bool>,
    /// Whether we have looked for stacks that have passed us by, on its account.
    is_judged: AtomicBool,
    path: String,
    may_be_checked: OnceLock<bool>,
}

impl Pinner {
    pub(super) fn of(caller: Caller) -> &'static Self {
        static PINNERS: PerCaller<Pinner> = PerCaller::new();
        PINNERS.get(caller, |scope: &Scope| {
            let passes_on = |object: &Object| PINS.iter().any(|name| object.defines(name));
            Self {
                verbs: Verbs::find(scope),
                object: scope.object.clone(),
                is_a_go_between: scope.object.as_ref().is_some_and(passes_on),
                is_bound_to_us: OnceLock::new(),
                is_judged: false.into(),
                path: scope
                    .object
                    .as_ref()
                    .map_or("generated code".into(), |it| it.path().to_string_lossy().into()),
                may_be_checked: OnceLock::new(),
            }
        })
    }

    /// The cache that its pins are for, if we know of one.
    fn claim(&self) -> Option<&'static Claim> {
        let object = self.object.as_ref()?;
        if !self.is_judged.load(Relaxed) && Claim::on(object).is_none() {
            unreached::make_claims();
            self.is_judged.store(true, Relaxed);
        }
        Claim::on(object)
    }

    /// Who is to answer for a pin of its own, if that must be checked.
    fn owner(&'static self, claim: Option<&'static Claim>) -> Option<Owner> {
        let Some(claim) = claim else {
            return Some(Owner { name: &self.path, kind: OwnerKind::Program });
        };
        claim.announce();
        matches!(claim.fate, Fate::Kept(_))
            .then_some(Owner { name: &claim.name, kind: OwnerKind::KeptCache })
    }

    /// Whether its posts may need checks, though it may not have registered anything yet.
    pub(super) fn may_be_checked(&self) -> bool {
        let fate = || Some(&Claim::on(self.object.as_ref()?)?.fate);
        let is_the_program = self.object.as_ref().is_some_and(Object::is_the_program);
        let judge =
            || is_active() && (is_the_program || matches!(fate(), None | Some(Fate::Kept(_))));
        *self.may_be_checked.get_or_init(|| politely(judge))
    }

    /// Whether what we lend it is sure to come back to us. libibverbs would crash on a loan.
    /// It is `None` while we cannot yet tell.
    fn gives_back(&self) -> Option<bool> {
        let is_bound_to_us = self.is_bound_to_us.get_or_init(|| {
            let is_it =
                |other: &Object| self.object.as_ref().is_some_and(|it| it.span == other.span);
            let references = bindings::to(&[&PINS[..], &[RELEASE]].concat(), is_it);
            let passes_us_by = |reference: &bindings::Binding| {
                !reference.importer.span.contains(&reference.target)
                    && Object::holding(reference.target).is_some_and(|it| it.is_behind_us())
            };
            references.iter().any(|it| it.name == RELEASE) && !references.iter().any(passes_us_by)
        });
        // A tool before us might go straight to libibverbs.
        let comes_to_us = || {
            let first = Handle::GLOBAL.symbol(RELEASE).and_then(|it| Object::holding(it.address()));
            first.is_some_and(|first| first.is_ours())
        };
        (!is_bound_to_us || HAS_SEEN_A_RELEASE.load(Relaxed) || comes_to_us())
            .then_some(*is_bound_to_us)
    }
}

pub(super) fn note_a_release() {
    if !HAS_SEEN_A_RELEASE.load(Relaxed) {
        HAS_SEEN_A_RELEASE.store(true, Relaxed);
    }
}

/// What is to become of a pin, besides being passed on.
#[derive(Clone, Copy)]
pub(super) enum Met {
    /// This cache of ours is to serve it.
    Ours(&'static Domain),
    /// We cannot keep it fresh, and so must check it.
    ToCheck(Owner),
}

/// Meets a pin that no guard has wrapped.
pub(super) fn meet(request: &Request, caller: Caller) -> Option<Met> {
    HAS_SEEN_A_PIN.store(true, Relaxed);
    let is_the_source = |frame: &Caller| !Pinner::of(*frame).is_a_go_between;
    let source = Some(caller).filter(is_the_source).or_else(|| callers().find(is_the_source))?;
    let (pinner, is_on_demand) = (Pinner::of(source), request.access & ON_DEMAND != 0);
    let pins_nothing = is_on_demand || request.len == 0;
    let Some(claim) = pinner.claim() else { return pinner.owner(None).map(Met::ToCheck) };
    if let Some(before_pin) = claim.before_pin {
        before_pin(request.range(), is_on_demand);
    }
    match &claim.fate {
        _ if pins_nothing => None,
        Fate::Replaced(reason) if pinner.gives_back()? => {
            let new = || Domain::new(pinner, request, &claim.name, reason);
            Domain::of(source, request)
                .or_else(|| request.can_be_cached().then(new)?)
                .map(Met::Ours)
        }
        _ => pinner.owner(Some(claim)).map(Met::ToCheck),
    }
}

/// Meets a pin that has reached a driver unseen, as through `dlsym` where libibverbs is linked with
/// `-Bsymbolic-functions`. Some drivers pin their own queues that way too.
pub(super) fn meet_behind_a_driver(driver: Caller) -> Option<Owner> {
    let is_in_a_pin = |frame: &Caller| {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: Zeros are valid for it, and any name that it gets is a string.
        unsafe {
            libc::dladdr(*frame as *const c_void, info.as_mut_ptr());
            let name = info.assume_init().dli_sname;
            !name.is_null() && PINS.contains(&CStr::from_ptr(name))
        }
    };
    let outer = callers().skip_while(|frame| *frame != driver).skip_while(|it| !is_in_a_pin(it));
    let pinner = outer.map(Pinner::of).find(|pinner| !pinner.is_a_go_between)?;
    HAS_SEEN_A_PIN.store(true, Relaxed);
    pinner.owner(pinner.claim())
}

/// Before we say that there was nothing to protect, asks the kernel whether anything is pinned.
pub(crate) fn report_unseen_pins() {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let pinned =
        status.lines().find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next());
    if pinned.is_some_and(|kib| kib != "0")
        && !HAS_SEEN_A_PIN.load(Relaxed)
        && !program_has_a_monitor()
    {
        let name = std::env::current_exe().unwrap_or_default();
        verdict::unknown(
            &name.to_string_lossy(),
            "it has pinned memory in a way that we cannot see",
        );
    }
}

//! Works out whose cache a pin is for, and tells the verdict if that is slow or unknown.

use super::{ffi::*, under::Domain, Request, HAS_SEEN_A_PIN};
use crate::{
    claims::{Claim, Fate},
    host::{bindings, callers, is_active, politely, Caller, Handle, Object, PerCaller, Scope},
    unreached,
    watch::Watcher,
};
use std::{
    ffi::{c_void, CStr},
    fs,
    mem::MaybeUninit,
    os::fd::AsRawFd,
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
    is_judged: AtomicBool,
    /// Its path, once it has turned out to be a transport that we do not know.
    stranger: OnceLock<String>,
    may_be_a_stranger: OnceLock<bool>,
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
                stranger: OnceLock::new(),
                may_be_a_stranger: OnceLock::new(),
            }
        })
    }

    /// The claim on its pins. If there is none, the verdict hears of a stranger.
    fn claim(&self) -> Option<&'static Claim> {
        let object = self.object.as_ref()?;
        Claim::on(object).or_else(|| {
            // librdmacm pins only the buffers of its own sockets.
            if self.is_judged.swap(true, Relaxed) || object.is_called("librdmacm") {
                return None;
            }
            unreached::make_claims();
            let claim = Claim::on(object);
            if claim.is_none() && !has_a_monitor_of_its_own() {
                let why = "it pins memory through libibverbs, and we do not know how it caches";
                let name = self.stranger.get_or_init(|| object.path().to_string_lossy().into());
                verdict::unknown(name, why);
            }
            claim
        })
    }

    /// Whether nobody is known to keep its registrations fresh, though it may not have made any yet.
    pub(super) fn may_be_a_stranger(&self) -> bool {
        let fate = || Some(&Claim::on(self.object.as_ref()?)?.fate);
        let judge = || is_active() && matches!(fate(), None | Some(Fate::Kept(_)));
        *self.may_be_a_stranger.get_or_init(|| politely(judge))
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
    /// It belongs to the transport of this name, which we cannot keep fresh.
    Stranger(&'static str),
}

/// Meets a pin that no guard has wrapped.
pub(super) fn meet(request: &Request, caller: Caller) -> Option<Met> {
    HAS_SEEN_A_PIN.store(true, Relaxed);
    let is_the_source = |frame: &Caller| !Pinner::of(*frame).is_a_go_between;
    let source = Some(caller).filter(is_the_source).or_else(|| callers().find(is_the_source))?;
    let (pinner, is_on_demand) = (Pinner::of(source), request.access & ON_DEMAND != 0);
    let pins_nothing = is_on_demand || request.len == 0;
    let claim = if pins_nothing { Claim::on(pinner.object.as_ref()?) } else { pinner.claim() };
    let Some(claim) = claim else {
        return pinner.stranger.get().filter(|_| !pins_nothing).map(|name| Met::Stranger(name));
    };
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
        fate => {
            claim.announce();
            matches!(fate, Fate::Kept(_)).then_some(Met::Stranger(&claim.name))
        }
    }
}

/// Meets a pin that has reached a driver unseen, as through `dlsym` where libibverbs is linked with
/// `-Bsymbolic-functions`. Some drivers pin their own queues that way too.
pub(super) fn meet_behind_a_driver(driver: Caller) {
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
    if let Some(pinner) = outer.map(Pinner::of).find(|pinner| !pinner.is_a_go_between) {
        HAS_SEEN_A_PIN.store(true, Relaxed);
        pinner.claim().inspect(|claim| claim.announce());
    }
}

/// Whether the program has opened the device, as it has if it uses our cache.
fn has_a_monitor_of_its_own() -> bool {
    let mut ours = Domain::descriptors();
    ours.extend(Watcher::get().map(|watcher| watcher.monitor.as_raw_fd()));
    fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().any(|entry| {
        fs::read_link(entry.path()).is_ok_and(|it| it.as_os_str() == ummunotify::DEVICE_PATH)
            && ours.iter().all(|fd| entry.file_name() != *fd.to_string())
    })
}

/// Before we say that there was nothing to protect, asks the kernel whether anything is pinned.
pub(crate) fn report_unseen_pins() {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let pinned =
        status.lines().find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next());
    if pinned.is_some_and(|kib| kib != "0")
        && !HAS_SEEN_A_PIN.load(Relaxed)
        && !has_a_monitor_of_its_own()
    {
        let name = std::env::current_exe().unwrap_or_default();
        verdict::unknown(
            &name.to_string_lossy(),
            "it has pinned memory in a way that we cannot see",
        );
    }
}

//! Meets each new cache. Besides UCP's own, any library can make one, and no switch turns those off.

use super::{cache, cache::Cache, libucs::*};
use crate::{
    claims::{Claim, Fate},
    host::{is_active, politely, uncancelled, Caller, Object},
};
use std::{
    ffi::{c_char, c_int, c_void, CStr},
    slice,
};
use ummunotify_stacks::{verdict, UCX};

struct Creation {
    libucs: Object,
    creator: Object,
    name: String,
    fate: Fate,
    /// If it is to be watched: the parameters to create it with, and the user's operations.
    wrapped: Option<(Vec<usize>, Vec<usize>)>,
}

impl Creation {
    /// Returns `None` for a cache that holds a peer's addresses, or a GPU's.
    ///
    /// # Safety
    ///
    /// `params` must be the first argument of a call of `ucs_rcache_create` in `libucs`.
    unsafe fn plan(
        libucs: Object,
        params: *const usize,
        name: &str,
        creator: Object,
    ) -> Option<Self> {
        let (stack, release) = Release::of(&libucs);
        let is_ucx_itself = UCX.helpers.iter().any(|helper| creator.is_called(helper));
        let is_for_our_memory = match &release {
            // SAFETY: That is the layout of this release's parameters.
            Ok(release) => unsafe {
                params.add(release.layout.events).cast::<c_int>().read() & EVENT_VM_UNMAPPED != 0
            },
            Err(_) => !is_ucx_itself || name == "ucp_rcache",
        };
        if !is_for_our_memory {
            return None;
        }
        let fate = Fate::decide(None, release.as_ref().err().map(String::as_str));
        let wrapped = release.ok().filter(|_| fate == Fate::Watched).map(|release| {
            let Layout { events, params_len, ops_len } = release.layout;
            cache::listen(&release);
            // SAFETY: As above, and that word points to this release's operations.
            let (mut copy, ops) = unsafe {
                let ops = slice::from_raw_parts(*params.add(events + 1) as *const usize, ops_len);
                (slice::from_raw_parts(params, params_len).to_vec(), ops.to_vec())
            };
            copy[events + 1] = cache::wrap(&ops).addr();
            if children_get_pinned_pages() {
                copy[events + 3] &= !FLAG_PURGE_ON_FORK;
            }
            (copy, ops)
        });
        Some(Self { libucs, creator, name: format!("{stack} {name}"), fate, wrapped })
    }

    /// The object whose pins are for this cache.
    fn pinner(&self) -> &Object {
        let is_ucx_itself = UCX.helpers.iter().any(|helper| self.creator.is_called(helper));
        if is_ucx_itself {
            return &self.libucs;
        }
        &self.creator
    }

    fn succeeded(self, rcache: Rcache, functions: Libucs) {
        let vm_munmap = vm_munmap(&self.libucs).filter(|_| !matches!(self.fate, Fate::Kept(_)));
        let Some(vm_munmap) = vm_munmap else {
            let Fate::Kept(reason) = &self.fate else {
                return verdict::unknown(&self.name, "it lacks ucm_vm_munmap");
            };
            return verdict::unknown(&self.name, reason);
        };
        let watched = self.wrapped.as_ref().map(|(_, ops)| (&*self.name, &**ops));
        let (cache, guarded) = Cache::adopt(rcache, functions, vm_munmap, watched);
        let fate = guarded.map_or_else(|it| Fate::Uncached(it.to_string()), |()| self.fate.clone());
        let claim = Claim::new(&UCX, self.pinner(), &self.name, fate).make();
        match claim.fate {
            Fate::Replaced(_) => cache.expect_our_cache_under(claim),
            _ => claim.fate.announce(&self.name),
        }
    }

    /// UCX goes on without a cache that it cannot create, as when its own hooks are turned off.
    fn failed(self) {
        const WHY: &str = "UCX could not create it";
        let fate = match Fate::decide(None, Some(WHY)) {
            Fate::Kept(_) => Fate::Uncached(format!("{WHY}: leave out --keep-caches")),
            fate => fate,
        };
        Claim::new(&UCX, self.pinner(), &self.name, fate).make();
    }
}

/// UCX empties its cache before each `fork`, for two reasons. A later store could copy a pinned page,
/// which the module would report. And libibverbs may keep pinned pages out of the child. From release
/// 51 it never does that on a kernel that copies them.
fn children_get_pinned_pages() -> bool {
    const FORK_UNNEEDED: c_int = 2;
    let copies = |verbs: &Object| {
        let release = ummunotify::backend::raw_verbs::release_of(&verbs.path())?;
        let status = verbs.symbol(c"ibv_is_fork_initialized").filter(|_| release >= 51)?;
        // SAFETY: That is its type in `infiniband/verbs.h`.
        Some(unsafe { status.cast::<extern "C" fn() -> c_int>()() } == FORK_UNNEEDED)
    };
    let mut all = Object::all();
    all.retain(|object| object.is_called("libibverbs"));
    !all.is_empty() && all.iter().all(|verbs| copies(verbs) == Some(true))
}

/// # Safety
///
/// As for UCX's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_rcache_create(
    params: *const usize,
    name: *const c_char,
    stats: *mut c_void,
    out: *mut Rcache,
    caller: Caller,
) -> Status {
    let Some(libucs) = Libucs::of(caller) else { return ERR_UNSUPPORTED };
    // SAFETY: They are the arguments of such a call, and the name is a string.
    let creation = politely(|| unsafe {
        let (name, creator) = (CStr::from_ptr(name).to_string_lossy(), Object::holding(caller)?);
        Creation::plan(libucs.object().filter(|_| is_active())?, params, &name, creator)
    });
    let wrapped = creation.as_ref().and_then(|creation| creation.wrapped.as_ref());
    let params = wrapped.map_or(params, |(copy, _)| copy.as_ptr());
    // SAFETY: We pass on what our caller gave us, or a copy with other operations.
    let status = uncancelled(|| unsafe { (libucs.create)(params, name, stats, out) });
    politely(|| match creation {
        // SAFETY: A creation that succeeds fills it in.
        Some(creation) if status == OK => creation.succeeded(unsafe { *out }, *libucs),
        Some(creation) => creation.failed(),
        None => {}
    });
    status
}

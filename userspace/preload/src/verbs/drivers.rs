//! Sees each pin and each release where no caller can pass us by: at the private functions of libibverbs
//! through which every driver goes. `entry.c` calls us once one of them has succeeded.

use super::{ffi::*, is_for_a_tracker, pinners, posts, Pinning, PINNING};
use crate::{
    diagnose,
    host::{is_active, preserving_thread_state, Caller, Object, PerCaller, Scope},
    pins::{Owner, OwnerKind, Registration, Watcher},
};
use std::ffi::{c_int, c_uint, CStr};
use ummunotify_report::verdict;

/// The releases of the private interface whose arguments we know: rdma-core 25 to 65.
const KNOWN_RELEASES: [&CStr; 7] = [
    c"IBVERBS_PRIVATE_25",
    c"IBVERBS_PRIVATE_33",
    c"IBVERBS_PRIVATE_34",
    c"IBVERBS_PRIVATE_57",
    c"IBVERBS_PRIVATE_59",
    c"IBVERBS_PRIVATE_64",
    c"IBVERBS_PRIVATE_65",
];

/// As in `entry.c`, which alone makes these.
#[allow(dead_code)]
#[derive(Clone, Copy)]
#[repr(C)]
enum Call {
    Register,
    RegisterEx,
    RegisterDmabuf,
    Reregister,
    Deregister,
}

fn is_known(driver: Caller) -> bool {
    static DRIVERS: PerCaller<bool> = PerCaller::new();
    *DRIVERS.get(driver, |scope: &Scope| {
        const NAME: &CStr = c"ibv_cmd_reg_mr";
        let real = scope.real(NAME, None);
        KNOWN_RELEASES
            .iter()
            .flat_map(|release| Object::definitions(NAME, Some(release)))
            .any(|it| Some(it.0) == real)
    })
}

/// # Safety
///
/// `arguments` must be the first seven of that call, which `driver` has just made with success.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_driver_called(
    call: Call,
    arguments: &[usize; 7],
    driver: Caller,
) {
    let (pins, pinning) = (!matches!(call, Call::Deregister), PINNING.get());
    let is_ours_to_record = pins && !matches!(pinning, Pinning::ForACache | Pinning::Recorded);
    if !is_ours_to_record && Watcher::get().is_none_or(|it| pins && !it.summary.has_had_suspects())
    {
        return;
    }
    preserving_thread_state(|| {
        // SAFETY: It is a release whose arguments we know.
        let decoded = is_known(driver).then(|| unsafe { decode(call, arguments) });
        let access = match decoded {
            Some((_, Some(Pinned::Pages { access, .. }), _)) => access,
            _ => 0,
        };
        let purpose = match pinning {
            _ if !is_ours_to_record || !is_active() => Pinning::ForACache,
            Pinning::Unseen if is_for_a_tracker(access) => Pinning::ForACache,
            Pinning::Unseen => {
                pinners::meet_behind_a_driver(driver).map_or(Pinning::ForACache, Pinning::ToCheck)
            }
            purpose => purpose,
        };
        match (decoded, purpose) {
            (None, Pinning::ToCheck(owner)) => report_unchecked(owner),
            (Some((mr, Some(pinned), old_owner)), _) => {
                (!matches!(pinning, Pinning::Unseen)).then(|| PINNING.set(Pinning::Recorded));
                // SAFETY: It is the driver's registration, which starts with an `ibv_mr`.
                unsafe { record(mr, pinned, old_owner.map_or(purpose, Pinning::ToCheck)) };
            }
            _ => {}
        }
    });
}

/// Tells the verdict of a pin that has not come through here in a form that we can read.
pub(super) fn report_unchecked(owner: Owner) {
    if owner.kind == OwnerKind::Program {
        let why = "it pins memory through a libibverbs or a driver whose calls we cannot follow";
        verdict::unknown(owner.name, why);
    }
}

#[derive(Clone, Copy)]
enum Pinned {
    Pages { start: usize, len: usize, iova: usize, access: c_uint },
    DeviceMemory,
}

/// Takes what the call has released out of the table of pins. Returns the address of the `ibv_mr`, what that
/// has pinned now, and its owner if it had one before.
///
/// # Safety
///
/// As for [`ummunotify_rs_driver_called`], in one of the [`KNOWN_RELEASES`].
unsafe fn decode(call: Call, arguments: &[usize; 7]) -> (usize, Option<Pinned>, Option<Owner>) {
    let release = |mr: usize| {
        let (watcher, mut table) = Watcher::get().and_then(|it| Some((it, it.table().ok()?)))?;
        table.release_unwrapped(mr);
        table.release_record(watcher, mr)
    };
    match (call, *arguments) {
        (Call::Deregister, [mr, ..]) => (mr, release(mr).and(None), None),
        (Call::Register, [_, start, len, iova, access, mr, _]) => {
            (mr, Some(Pinned::Pages { start, len, iova, access: access as c_uint }), None)
        }
        (Call::RegisterDmabuf, [.., mr]) => (mr, Some(Pinned::DeviceMemory), None),
        (Call::RegisterEx, [_, mr, attr, ..]) => {
            // SAFETY: libibverbs has just read these fields.
            let MrAttr { len, access, mask, iova, start } =
                unsafe { (attr as *const MrAttr).read() };
            let iova = if mask & MASK_IOVA == 0 { start } else { iova as usize };
            let pages = Pinned::Pages { start, len, iova, access };
            (mr, Some(if mask & MASK_ADDR == 0 { Pinned::DeviceMemory } else { pages }), None)
        }
        (Call::Reregister, [mr, flags, start, len, iova, access, _]) => {
            let (changes, old) = (|flag: c_int| flags as c_int & flag != 0, release(mr));
            // If we were not checking it, it was on demand, a device's, or a cache's.
            let old_access = old.as_ref().map_or(ON_DEMAND, |it| {
                if it.registration.is_remote {
                    REMOTE_READ
                } else {
                    0
                }
            });
            let access = if changes(REREG_CHANGE_ACCESS) { access as c_uint } else { old_access };
            let old_place = old
                .as_ref()
                .map(|it| &it.registration)
                .map(|it| (it.range.start, it.range.len(), it.iova));
            let place = if changes(REREG_CHANGE_TRANSLATION) {
                Some((start, len, iova))
            } else {
                old_place
            };
            (
                mr,
                place.map(|(start, len, iova)| Pinned::Pages { start, len, iova, access }),
                old.map(|it| it.owner),
            )
        }
    }
}

/// # Safety
///
/// `record` must be the address of a live `ibv_mr`.
unsafe fn record(record: usize, pinned: Pinned, purpose: Pinning) {
    // SAFETY: Our caller promises that.
    let mr = unsafe { &*(record as *const Mr) };
    // An old pin may have had the same key.
    if let Some(watcher) = Watcher::get().filter(|it| it.summary.may_be_suspect(mr.key().1)) {
        let _ = watcher.table().map(|mut table| table.release_key(watcher, mr.key()));
    }
    let registration = match pinned {
        // With on-demand paging, the adapter follows the page tables itself.
        Pinned::Pages { start, len, iova, access } if len != 0 && access & ON_DEMAND == 0 => {
            Some(Registration {
                record,
                key: mr.key(),
                range: start..start.saturating_add(len),
                iova: if access & ZERO_BASED == 0 { iova } else { 0 },
                is_remote: access & REMOTE_RIGHTS != 0,
            })
        }
        _ => None,
    };
    match (purpose, registration, pinned) {
        (Pinning::ToSubscribe(all), Some(registration), _) => {
            all.note_pinned(registration, mr.pd.addr())
        }
        (Pinning::ToSubscribe(all), _, Pinned::DeviceMemory) => {
            all.tracker.counts.note_device_memory()
        }
        (Pinning::ToCheck(owner), Some(registration), _) => {
            // SAFETY: A live registration's context is open.
            let context = unsafe { &*mr.context };
            diagnose::check(owner, registration)
                .inspect(|it| posts::look_into_context(it.generation, context));
        }
        (Pinning::ToCheck(owner), _, Pinned::DeviceMemory) => owner.counts().note_device_memory(),
        (Pinning::ToCheck(owner), ..) => _ = owner.counts(),
        _ => {}
    }
}

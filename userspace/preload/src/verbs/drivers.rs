//! Sees each pin and each release where no caller can pass us by: at the private functions of libibverbs
//! through which every driver goes. `entry.c` calls us once one of them has succeeded.

use super::{ffi::*, pinners, posts, Pinning, PINNING};
use crate::{
    host::{is_active, politely, Caller, PerCaller, Scope},
    watch::{self, Owner, OwnerKind, Registration, Watcher},
};
use std::ffi::{c_int, c_uint, CStr};
use ummunotify_stacks::verdict;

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
        let has = |release: &&CStr| {
            scope.object.as_ref().is_some_and(|it| it.has_version(c"ibv_cmd_reg_mr", release))
        };
        KNOWN_RELEASES.iter().any(has)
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
    let pins = !matches!(call, Call::Deregister);
    let pinning = match PINNING.get() {
        Pinning::Unseen if pins && watch::is_for_a_guard(false) => Pinning::ForACache,
        pinning => pinning,
    };
    let is_ours_to_check = pins && !matches!(pinning, Pinning::ForACache | Pinning::Checked);
    if !is_ours_to_check && Watcher::checking().is_none() {
        return;
    }
    politely(|| {
        let owner = match pinning {
            _ if !is_ours_to_check || !is_active() => None,
            Pinning::ToCheck(owner) => Some(owner),
            _ => pinners::meet_behind_a_driver(driver),
        };
        if !is_known(driver) {
            return owner.into_iter().for_each(report_unchecked);
        }
        if matches!(pinning, Pinning::ToCheck(_)) {
            PINNING.set(Pinning::Checked);
        }
        // SAFETY: It is a release whose arguments we know.
        unsafe { follow(call, arguments, owner) };
    });
}

/// Tells the verdict of a pin that has not come through here in a form that we can read.
pub(super) fn report_unchecked(owner: Owner) {
    if owner.kind == OwnerKind::Program {
        let why = "it pins memory through a libibverbs or a driver whose calls we cannot follow";
        verdict::unknown(owner.name, why);
    }
}

/// Brings the table of pins up to date.
///
/// # Safety
///
/// As for [`ummunotify_rs_driver_called`], in one of the [`KNOWN_RELEASES`].
unsafe fn follow(call: Call, arguments: &[usize; 7], owner: Option<Owner>) {
    let release = |mr: usize| Watcher::checking()?.release(mr);
    let (mr, pinned) = match (call, *arguments) {
        (Call::Deregister, [mr, ..]) => {
            release(mr);
            return;
        }
        (Call::Register, [_, start, len, iova, access, mr, _]) => {
            (mr, Pinned::Pages { start, len, iova, access: access as c_uint })
        }
        (Call::RegisterDmabuf, [.., mr]) => (mr, Pinned::DeviceMemory),
        (Call::RegisterEx, [_, mr, attr, ..]) => {
            // SAFETY: libibverbs has just read these fields.
            let MrAttr { len, access, mask, iova, start } =
                unsafe { (attr as *const MrAttr).read() };
            let iova = if mask & MASK_IOVA == 0 { start } else { iova as usize };
            let pages = Pinned::Pages { start, len, iova, access };
            (mr, if mask & MASK_ADDR == 0 { Pinned::DeviceMemory } else { pages })
        }
        (Call::Reregister, [mr, flags, start, len, iova, access, _]) => {
            let (changes, old) = (|flag: c_int| flags as c_int & flag != 0, release(mr));
            // If we were not checking it, it was on demand or a device's.
            let old_access =
                old.as_ref()
                    .map_or(ON_DEMAND, |(_, it)| if it.is_remote { REMOTE_READ } else { 0 });
            let access = if changes(REREG_CHANGE_ACCESS) { access as c_uint } else { old_access };
            let (start, len, iova) = match &old {
                _ if changes(REREG_CHANGE_TRANSLATION) => (start, len, iova),
                Some((_, old)) => (old.range.start, old.range.len(), old.iova),
                None => return,
            };
            // SAFETY: It is the driver's registration, which starts with an `ibv_mr`.
            return unsafe {
                record(mr, Pinned::Pages { start, len, iova, access }, old.map(|it| it.0).or(owner))
            };
        }
    };
    // SAFETY: As above.
    unsafe { record(mr, pinned, owner) }
}

enum Pinned {
    Pages { start: usize, len: usize, iova: usize, access: c_uint },
    DeviceMemory,
}

/// # Safety
///
/// `record` must be the address of a live `ibv_mr`.
unsafe fn record(record: usize, pinned: Pinned, owner: Option<Owner>) {
    // SAFETY: Our caller promises that, and a live registration's context is open.
    let (key, context) =
        unsafe { ((*(record as *const Mr)).key(), &*(*(record as *const Mr)).context) };
    Watcher::checking().inspect(|watcher| watcher.reuse_key(key));
    let Some(owner) = owner else { return };
    match pinned {
        Pinned::Pages { start, len, iova, access } if len != 0 && access & ON_DEMAND == 0 => {
            let registration = Registration {
                record,
                key,
                range: start..start.saturating_add(len),
                iova: if access & ZERO_BASED == 0 { iova } else { 0 },
                is_remote: access & (RIGHTS & !LOCAL_WRITE) != 0,
            };
            watch::check(owner, registration)
                .inspect(|guard| posts::look_into_context(guard.gate, context));
        }
        _ if owner.kind != OwnerKind::Program => {}
        Pinned::DeviceMemory => verdict::checked(owner.name).note_device_memory(),
        // The adapter follows the page tables itself.
        Pinned::Pages { .. } => _ = verdict::checked(owner.name),
    }
}

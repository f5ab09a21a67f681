//! What a region's event gives as its cause.

use crate::{
    device::*,
    sys::{
        helpers::{IS_FOREIGN, IS_HOUSEKEEPING, OWN_CAUSE, SIGNALS, THREAD},
        Kind,
    },
    uapi::*,
};

/// The cause and the thread of the event after `invalidations`, and how many signals they sent.
fn reported(flags: u32, invalidations: &[(u32, Kind)]) -> (u32, u32, u32) {
    let device = Device::open(defaults(), !0);
    device.request(bytes(1..3), 1, flags, None).unwrap();
    for &(cause, kind) in invalidations {
        IS_HOUSEKEEPING.set(cause == CAUSE_KERNEL);
        IS_FOREIGN.set(cause == CAUSE_OTHER_PROCESS);
        OWN_CAUSE.set(cause);
        invalidate(bytes(1..2), kind);
    }
    let flags = device.read(2).unwrap()[0].flags;
    ((flags >> EVENT_CAUSE_SHIFT) & EVENT_CAUSE_MASK, flags >> EVENT_THREAD_SHIFT, SIGNALS.take())
}

const PUNCH: (u32, Kind) = (CAUSE_FILE, Kind::Other);

#[test]
fn only_a_region_that_asks_gets_a_cause_or_a_signal() {
    assert_eq!(reported(CERTAIN_ONCE, &[PUNCH]), (0, 0, 0));
    assert_eq!(reported(REGISTER_FLAG_CAUSE, &[PUNCH]), (CAUSE_FILE, 0, 0));
    assert_eq!(reported(REGISTER_FLAG_SIGNAL, &[PUNCH]), (CAUSE_FILE, THREAD, 1));
}

#[test]
fn no_other_process_and_no_other_call_is_signalled_or_named() {
    for cause in [CAUSE_KERNEL, CAUSE_OTHER_PROCESS, CAUSE_OTHER_CALL] {
        assert_eq!(reported(REGISTER_FLAG_SIGNAL, &[(cause, Kind::Other)]), (cause, 0, 0));
    }
}

#[test]
fn false_alarms_are_no_cause_and_two_causes_are_unknown() {
    let (split, reclaim) = ((CAUSE_RELEASE, Kind::Other), (CAUSE_KERNEL, Kind::Other));
    assert_eq!(
        reported(REGISTER_FLAG_CAUSE, &[split, reclaim, PUNCH, reclaim, split]).0,
        CAUSE_FILE
    );
    assert_eq!(
        reported(REGISTER_FLAG_CAUSE, &[PUNCH, (CAUSE_RELEASE, Kind::Unmap)]).0,
        CAUSE_UNKNOWN
    );
}

#[test]
fn a_call_that_only_splits_a_mapping_gets_no_cause_and_no_signal() {
    assert_eq!(reported(REGISTER_FLAG_SIGNAL, &[(0, Kind::Other)]), (0, 0, 0));
}

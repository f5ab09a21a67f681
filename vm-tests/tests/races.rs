//! The selftest's races, also under signals and with the in-flight table overflowing.

use ummunotify_selftest::{pin::Oracle, races::*, Trial};
use vm_tests::{
    device::*,
    memory::*,
    page_size,
    pin::{long_term, oracles},
    process::*,
    system,
};

#[track_caller]
pub fn passes(race: Race, trial: Trial) {
    assert!(!trial.expect(race.name).is_miss(), "{}: stale, with no event", race.name);
}

fn against_dontneed() -> impl Iterator<Item = Race> {
    RACES.into_iter().filter(|race| race.zap == Zap::DontNeed)
}

#[test]
fn a_buffer_that_is_pinned_during_a_zap_is_never_silently_stale() {
    RACES.into_iter().for_each(|race| passes(race, race.run(&[long_term()])));
}

#[test]
fn a_page_that_is_spliced_during_a_zap_is_never_silently_stale() {
    RACES.into_iter().for_each(|race| passes(race, race.run(&[Oracle::Vmsplice])));
}

#[test]
fn signals_do_not_cut_the_wait_short() {
    for race in against_dontneed() {
        in_child(|| in_signal_storm(|| passes(race, race.run_here(&oracles()))));
    }
}

#[test]
fn the_guarantee_holds_when_the_in_flight_table_overflows() {
    for parameters in ["in_flight_slots=0", "in_flight_slots=1"] {
        let _module = system::Module::with(parameters);
        for race in against_dontneed() {
            in_child(|| {
                let others = Mapping::pages(3 * 64);
                let noise = |index: usize| {
                    let own = others.span(index * 64..index * 64 + 64);
                    own.clone().step_by(page_size()).for_each(|page| store(page, 1));
                    discard(own);
                };
                beside(3, noise, || passes(race, race.run_here(&oracles())));
            });
        }
    }
}

#[test]
fn unregister_does_not_wait_for_an_overlapping_zap() {
    in_child(|| {
        let (memory, dev) = (Mapping::pages(PAGES), Dev::open());
        let track = Track::enter().unwrap();
        let unregister = || {
            assert!(!sleeps(|| dev.unregister(1).unwrap()));
            Ok(())
        };
        vm_tests::eventually("the race is entered", || {
            dev.register(memory.range(), 1).unwrap();
            track.during(Zap::DontNeed, &memory, unregister).unwrap()
        });
    });
}

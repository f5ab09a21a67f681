//! The random tester and the races, over and over, for `make soak`.

use crate::{
    harm::random,
    races::{race, Racer, Zap},
};
use std::time::{Duration, Instant, SystemTime};

#[test]
fn for_minutes() {
    let minutes = vm_tests::setting("MINUTES").expect("MINUTES is not set");
    let first = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (began, mut rounds) = (Instant::now(), 0);
    while rounds == 0 || began.elapsed() < Duration::from_secs(60 * minutes) {
        let seed = first + rounds;
        random::one_thread(seed..seed + 1);
        random::many_threads(seed..seed + 1);
        let zap = [Zap::DontNeed, Zap::HolePunch][rounds as usize % 2];
        race(zap, [Racer::Register, Racer::Read][rounds as usize / 2 % 2]);
        rounds += 1;
    }
    println!("{rounds} rounds, with seeds from {first}");
}

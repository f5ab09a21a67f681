//! The random tester and the races, over and over, for `make soak`.

use crate::{harm::random, races::passes};
use std::time::{Duration, Instant, SystemTime};
use ummunotify_selftest::races::RACES;
use vm_tests::pin::oracles;

#[test]
fn for_minutes() {
    let minutes = vm_tests::setting("MINUTES").expect("MINUTES is not set");
    let first = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (began, mut rounds) = (Instant::now(), 0);
    while rounds == 0 || began.elapsed() < Duration::from_secs(60 * minutes) {
        let seed = first + rounds;
        random::one_thread(seed..seed + 1);
        random::many_threads(seed..seed + 1);
        random::many_files(seed..seed + 1);
        let race = RACES[rounds as usize % RACES.len()];
        passes(race, race.run(&oracles()));
        rounds += 1;
    }
    println!("{rounds} rounds, with seeds from {first}");
}

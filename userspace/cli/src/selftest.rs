//! `ummunotify selftest`

use serde::Serialize;
use std::{collections::BTreeMap, fmt};
use ummunotify::Monitor;
use ummunotify_selftest::{
    calls::huge_size,
    memory::{Kind, Mapping},
    pin::Oracle,
    races::RACES,
    ways::WAYS,
    Obstacle, Trial,
};

/// The order is that in which a way's cases decide its verdict: the greatest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Grade {
    NotOffered,
    /// The kernel left the pinned page alone, so a silent module would have done as well.
    Harmless,
    Caught,
    /// The trial itself broke, so it shows nothing either way.
    Failed,
    Missed,
}

/// One way, on one kind of memory.
#[derive(Serialize)]
struct Case {
    memory: &'static str,
    verdict: Grade,
    oracle: Option<Oracle>,
    /// Whether the pinned page really stopped being the one at its address.
    replaced: bool,
    reason: Option<String>,
}

impl Case {
    fn new(kind: Kind, trial: Trial, is_a_race: bool) -> Self {
        let (oracle, replaced) =
            trial.as_ref().map_or((None, false), |seen| (Some(seen.oracle), seen.went_stale));
        let (verdict, reason) = match trial {
            Ok(seen) if seen.is_miss() => (Grade::Missed, None),
            // A race is won by keeping the pin good.
            Ok(seen) if seen.went_stale || is_a_race => (Grade::Caught, None),
            Ok(_) => (Grade::Harmless, None),
            Err(Obstacle::NotOffered(reason)) => (Grade::NotOffered, Some(reason)),
            Err(Obstacle::Failed(reason)) => (Grade::Failed, Some(reason)),
        };
        Self { memory: kind.name(), verdict, oracle, replaced, reason }
    }
}

#[derive(Serialize)]
struct Outcome {
    name: &'static str,
    verdict: Grade,
    cases: Vec<Case>,
}

impl Outcome {
    fn new(name: &'static str, cases: Vec<Case>) -> Self {
        let verdict = cases.iter().map(|case| case.verdict).max().unwrap_or(Grade::NotOffered);
        Self { name, verdict, cases }
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    pub passed: bool,
    kernel: String,
    /// Why nothing could be tried.
    error: Option<String>,
    /// The reason for each kind of memory that could not be had.
    memory_not_offered: BTreeMap<&'static str, String>,
    /// The reason for each. What they would have proved is not proved.
    races_not_run: BTreeMap<&'static str, String>,
    results: Vec<Outcome>,
}

pub fn run() -> Report {
    let mut report = Report { kernel: crate::kernel::release(), ..Report::default() };
    if let Err(error) = Monitor::open() {
        return Report { error: Some(error.to_string()), ..report };
    }
    for kind in Kind::ALL {
        if let Err(error) = Mapping::new(kind, huge_size()) {
            report.memory_not_offered.insert(kind.name(), error.to_string());
        }
    }
    for way in WAYS {
        let kinds =
            way.kinds.iter().filter(|kind| !report.memory_not_offered.contains_key(kind.name()));
        let cases =
            kinds.map(|&kind| Case::new(kind, way.try_on(kind, &Oracle::ALL), false)).collect();
        report.results.push(Outcome::new(way.name, cases));
    }
    for race in RACES {
        let case = Case::new(race.kind(), race.run(&Oracle::ALL), true);
        if let (Grade::NotOffered, Some(reason)) = (case.verdict, &case.reason) {
            report.races_not_run.insert(race.name, reason.clone());
        }
        report.results.push(Outcome::new(race.name, vec![case]));
    }
    // With nothing caught, nothing was proved.
    report.passed = report.results.iter().map(|way| way.verdict).max() == Some(Grade::Caught);
    report
}

impl fmt::Display for Grade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotOffered => "not offered",
            Self::Harmless => "harmless",
            Self::Caught => "caught",
            Self::Failed => "FAILED",
            Self::Missed => "MISSED",
        })
    }
}

/// One line, with the kinds of memory in groups that have the same story.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for case in &self.cases {
            let story = match (&case.reason, case.verdict) {
                (Some(reason), verdict) => format!(" ({verdict}: {reason})"),
                (None, Grade::Missed) => " (stale, with no event)".into(),
                (None, _) if case.replaced => String::new(),
                (None, _) => " (the pin stayed good)".into(),
            };
            groups.entry(story).or_default().push(case.memory);
        }
        let groups = Vec::from_iter(groups.iter().map(|(story, kinds)| kinds.join(", ") + story));
        writeln!(f, "{:11}  {:27}  {}", self.verdict, self.name, groups.join("; "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = &self.error {
            return writeln!(f, "FAILED: {error}");
        }
        self.results.iter().try_for_each(|outcome| outcome.fmt(f))?;
        for (kind, reason) in &self.memory_not_offered {
            writeln!(f, "{}  {:27}  {reason}", Grade::NotOffered, format!("{kind} memory"))?;
        }
        let cases = || self.results.iter().flat_map(|outcome| &outcome.cases);
        let used =
            Oracle::ALL.into_iter().filter(|&one| cases().any(|case| case.oracle == Some(one)));
        let used = Vec::from_iter(used.map(Oracle::name));
        let count = |verdict| self.results.iter().filter(|way| way.verdict == verdict).count();
        if let Some(reason) = self.races_not_run.values().next() {
            writeln!(f, "\nNot proved: that a pin made during a change is safe, since {reason}.")?;
        }
        let result = match (self.passed, self.races_not_run.is_empty()) {
            (true, true) => "Passed",
            (true, false) => "Passed in part",
            (false, _) => "FAILED",
        };
        writeln!(
            f,
            "\n{result} on Linux {}: {} caught, {} harmless, {} missed, {} failed to run, {} not offered. Pins: {}.",
            self.kernel,
            count(Grade::Caught),
            count(Grade::Harmless),
            count(Grade::Missed),
            count(Grade::Failed),
            count(Grade::NotOffered),
            if used.is_empty() { "none could be made".into() } else { used.join(" and ") },
        )
    }
}

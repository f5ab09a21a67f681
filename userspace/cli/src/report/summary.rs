//! What the records of a job add up to.

use super::symbols::{Place, Symbols};
use serde::Serialize;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};
use ummunotify_report::{
    read::{Contents, Unusable},
    Change, Holder, Miss, PythonStack, Record, Verdict,
};
use ummunotify_stacks::State;

/// One kind of cache in one state, over all processes.
#[derive(Default, Serialize)]
pub(super) struct Cache {
    pub(super) name: String,
    pub(super) state: State,
    /// That of the first process.
    pub(super) reason: Option<String>,
    pub(super) processes: u64,
    pub(super) ranks: BTreeSet<u64>,
    pub(super) registered: u64,
    pub(super) changed: u64,
    /// It is `None` where no process could tell.
    pub(super) missed: Option<u64>,
    pub(super) device: u64,
    pub(super) outlived: u64,
}

/// The misses of one [`Bug`].
#[derive(Serialize)]
pub(super) struct Buffer {
    /// The first, with the `times` of all, and the worst `used_again`.
    #[serde(flatten)]
    pub(super) miss: Miss,
    pub(super) host: String,
    pub(super) pid: u32,
    pub(super) program: String,
    pub(super) ranks: BTreeSet<u64>,
    pub(super) processes: u64,
    /// The position of the last of those among the records.
    #[serde(skip)]
    last_process: Option<usize>,
    pub(super) registered_at: Vec<Rc<Place>>,
    pub(super) changed_at: Vec<Rc<Place>>,
}

#[derive(Default, Serialize)]
pub struct Summary {
    pub(super) processes: usize,
    /// How many of them wrote no final counts.
    pub(super) unfinished: usize,
    /// How many records are of format 1, whose counts include harmless events.
    pub(super) of_format_1: usize,
    pub(super) verdicts: BTreeMap<Verdict, usize>,
    pub(super) hosts: usize,
    /// Each is a job, with its step if it has one.
    pub(super) steps: BTreeSet<String>,
    pub(super) from: Option<String>,
    pub(super) until: Option<String>,
    pub(super) caches: Vec<Cache>,
    pub(super) missed: u64,
    pub(super) processes_with_misses: usize,
    pub(super) ranks_with_misses: BTreeSet<u64>,
    /// The worst come first.
    pub(super) buffers: Vec<Buffer>,
    /// The first few.
    pub(super) unusable: Vec<Unusable>,
    pub(super) unusable_count: usize,
    #[serde(skip)]
    pub(super) shows_all: bool,
}

fn caches(records: &[Record]) -> Vec<Cache> {
    let mut sums = BTreeMap::new();
    for record in records {
        let known =
            record.caches.iter().map(|it| (it.state, &it.name, it.reason.as_ref(), Some(it)));
        let unknown =
            record.unprotected.iter().map(|it| (State::Unknown, &it.name, Some(&it.reason), None));
        for (state, name, reason, counts) in known.chain(unknown) {
            let new =
                || Cache { name: name.clone(), state, reason: reason.cloned(), ..Cache::default() };
            let sum = sums.entry((Reverse(state), name)).or_insert_with(new);
            sum.processes += 1;
            sum.ranks.extend(record.rank);
            if let Some(counts) = counts {
                sum.registered = sum.registered.saturating_add(counts.watched);
                sum.changed = sum.changed.saturating_add(counts.changed);
                sum.device = sum.device.saturating_add(counts.device);
                sum.outlived = sum.outlived.saturating_add(counts.outlived);
                sum.missed =
                    sum.missed.into_iter().chain(counts.missed).reduce(u64::saturating_add);
            }
        }
    }
    sums.into_values().collect()
}

/// A line of the user's code, or else an address in it.
#[derive(Eq, Hash, PartialEq)]
enum Site {
    Line(String, u32),
    Address(String, u64),
}

impl Site {
    /// The innermost of a stack trace.
    fn of(places: &[Rc<Place>], python: Option<&PythonStack>) -> Option<Self> {
        if let Some((_, file, line)) = super::symbols::users_python_frames(python).next() {
            return Some(Self::Line(file.clone(), *line));
        }
        let place = places.iter().find(|place| place.is_the_users()).or(places.first())?;
        Some(match (&place.file, place.line) {
            (Some(file), Some(line)) => Self::Line(file.clone(), line),
            _ => Self::Address(place.object.clone(), place.offset),
        })
    }
}

/// What the misses of one mistake in a program have in common.
#[derive(Eq, Hash, PartialEq)]
enum Bug<'a> {
    ChangedAt(Site),
    RegisteredAt(Site),
    /// Without a stack trace, all that we know of the buffer is its size and its mapping.
    Untraced(u64, Option<&'a str>),
}

fn buffers(records: &[Record]) -> Vec<Buffer> {
    let (mut all, mut symbols) = (Vec::new(), Symbols::new());
    let mut places = HashMap::<(Holder, &str, Change, Bug<'_>), usize>::new();
    for (process, record) in records.iter().enumerate() {
        for miss in &record.misses {
            let [registered_at, changed_at] = [&miss.registered_at, &miss.changed_at]
                .map(|it| symbols.resolve(it, &record.build_ids));
            // Any `free` can trim the heap.
            let is_a_trim =
                miss.change == Change::Unmapped && miss.mapping.as_deref() == Some("[heap]");
            let bug = Site::of(&changed_at, miss.changed_in_python.as_ref())
                .filter(|_| !is_a_trim)
                .map(Bug::ChangedAt)
                .or_else(|| {
                    Site::of(&registered_at, miss.registered_in_python.as_ref())
                        .map(Bug::RegisteredAt)
                })
                .unwrap_or(Bug::Untraced(
                    miss.end.wrapping_sub(miss.start),
                    miss.mapping.as_deref(),
                ));
            let at =
                *places.entry((miss.holder, &miss.name, miss.change, bug)).or_insert_with(|| {
                    all.push(Buffer {
                        miss: Miss {
                            times: 0,
                            number: None,
                            registered_at: Vec::new(),
                            changed_at: Vec::new(),
                            ..miss.clone()
                        },
                        host: record.host.clone(),
                        pid: record.pid,
                        program: record.program.clone(),
                        ranks: BTreeSet::new(),
                        processes: 0,
                        last_process: None,
                        registered_at,
                        changed_at: changed_at.clone(),
                    });
                    all.len() - 1
                });
            let sum = &mut all[at];
            if miss.used_again > sum.miss.used_again && !changed_at.is_empty() {
                sum.changed_at = changed_at;
            }
            sum.miss.times = sum.miss.times.saturating_add(miss.times);
            sum.miss.used_again = sum.miss.used_again.max(miss.used_again);
            sum.processes += u64::from(sum.last_process.replace(process) != Some(process));
            sum.ranks.extend(record.rank);
        }
    }
    // What we could not refresh may have done harm, and what was used again would have.
    all.sort_by_key(|Buffer { miss, .. }| {
        Reverse((miss.holder != Holder::Cache, miss.used_again, miss.times))
    });
    all
}

impl Summary {
    pub(super) fn new(contents: Contents, shows_all: bool) -> Self {
        let records = &contents.records[..];
        let with_misses = records.iter().filter(|record| record.missed() > 0);
        let step = |record: &Record| match (record.job.as_ref()?, &record.step) {
            (job, Some(step)) => Some(format!("{job}.{step}")),
            (job, None) => Some(job.clone()),
        };
        let mut verdicts = BTreeMap::new();
        records.iter().for_each(|record| *verdicts.entry(record.verdict).or_default() += 1);
        Self {
            processes: records.len(),
            unfinished: records.iter().filter(|record| record.ended == Some(false)).count(),
            of_format_1: records.iter().filter(|record| record.format.is_none()).count(),
            verdicts,
            hosts: BTreeSet::from_iter(records.iter().map(|record| &record.host)).len(),
            steps: records.iter().filter_map(step).collect(),
            from: records.iter().filter_map(|record| record.started.as_ref()).min().cloned(),
            until: records.iter().filter_map(|record| record.time.as_ref()).max().cloned(),
            caches: caches(records),
            missed: records.iter().map(Record::missed).fold(0, u64::saturating_add),
            processes_with_misses: with_misses.clone().count(),
            ranks_with_misses: with_misses.filter_map(|record| record.rank).collect(),
            buffers: buffers(records),
            unusable: contents.unusable,
            unusable_count: contents.unusable_count,
            shows_all,
        }
    }
}

//! What the records of a job add up to.

use super::{
    read::Unusable,
    symbols::{Place, Symbols},
};
use serde::Serialize;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};
use ummunotify_stacks::report::{Holder, Miss, Record, State, Verdict};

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
}

/// The misses that differ only in their process, their time and their address.
#[derive(Serialize)]
pub(super) struct Buffer {
    /// The first, with the `times` of all, and the worst `used_again`.
    #[serde(flatten)]
    pub(super) miss: Miss,
    pub(super) host: String,
    pub(super) pid: u32,
    pub(super) program: String,
    pub(super) ranks: BTreeSet<u64>,
    pub(super) registered_at: Vec<Place>,
    pub(super) changed_at: Vec<Place>,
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
    pub(super) unusable: Vec<Unusable>,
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
                sum.missed =
                    sum.missed.into_iter().chain(counts.missed).reduce(u64::saturating_add);
            }
        }
    }
    sums.into_values().collect()
}

fn buffers(records: &[Record]) -> Vec<Buffer> {
    let (mut all, mut places, mut symbols) = (Vec::new(), HashMap::new(), Symbols::new());
    for (record, miss) in records.iter().flat_map(|it| it.misses.iter().map(move |miss| (it, miss)))
    {
        let what = (
            miss.holder,
            &miss.name,
            miss.end.wrapping_sub(miss.start),
            &miss.mapping,
            miss.change,
        );
        let at =
            *places.entry((what, &miss.registered_at, &miss.changed_at)).or_insert_with(|| {
                let (registered_at, changed_at) = Default::default();
                all.push(Buffer {
                    miss: Miss { times: 0, registered_at, changed_at, ..miss.clone() },
                    host: record.host.clone(),
                    pid: record.pid,
                    program: record.program.clone(),
                    ranks: BTreeSet::new(),
                    registered_at: symbols.resolve(&miss.registered_at, &record.build_ids),
                    changed_at: symbols.resolve(&miss.changed_at, &record.build_ids),
                });
                all.len() - 1
            });
        let Buffer { miss: sum, ranks, .. } = &mut all[at];
        (sum.times, sum.used_again) =
            (sum.times.saturating_add(miss.times), sum.used_again.max(miss.used_again));
        ranks.extend(record.rank);
    }
    // What we could not refresh may have done harm, and what was used again would have.
    all.sort_by_key(|Buffer { miss, .. }| {
        Reverse((miss.holder != Holder::Cache, miss.used_again, miss.times))
    });
    all
}

impl Summary {
    pub(super) fn new(records: &[Record], unusable: Vec<Unusable>, shows_all: bool) -> Self {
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
            unusable,
            shows_all,
        }
    }
}

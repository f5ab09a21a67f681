//! `ummunotify tally`: the Slurm plugin's sums, which it has us make as the job's user.

use super::count;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};
use ummunotify_stacks::report::{Record, State, Verdict};

/// A step's other nodes can end a little after the script that started it.
const PATIENCE: Duration = Duration::from_secs(5);

/// A job whose node has crashed leaves its folder behind.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(90 * 24 * 3600);

#[derive(clap::Args)]
pub struct Options {
    /// What to call the job or the step
    name: String,
    /// Put the sum of the records on standard input into the first of these files that is there
    #[arg(long)]
    slip: Vec<PathBuf>,
    /// Add up the slips in this folder, and remove it
    #[arg(long)]
    sum: Option<PathBuf>,
}

/// The processes that have had a cache.
#[derive(Default, Deserialize, Serialize)]
struct Tally {
    states: BTreeMap<State, u64>,
    hosts: BTreeSet<String>,
    unfinished: u64,
    missed: u64,
    /// The worst that any has to say: whether it is unprotected, and why it is that or slow.
    trouble: Option<(bool, String)>,
}

impl Tally {
    fn of(record: &Record) -> Self {
        let gap =
            record.unprotected.first().map(|it| format!("{} is unknown: {}", it.name, it.reason));
        let slow = record.caches.iter().find(|cache| cache.state == State::Uncached);
        let slow = slow
            .map(|it| format!("{} is uncached: {}", it.name, it.reason.as_deref().unwrap_or("")));
        let is_unprotected = record.verdict == Verdict::NotProtected;
        let held = is_unprotected
            .then(|| "memory has changed under a registration that was in use".into());
        Self {
            states: record.state.map(|state| (state, 1)).into_iter().collect(),
            hosts: [record.host.clone()].into(),
            unfinished: (record.ended != Some(true)).into(),
            missed: record.missed(),
            trouble: gap
                .or(held)
                .or(slow)
                .map(|it| (is_unprotected, format!("on {}, {it}", record.host))),
        }
    }

    fn add(mut self, other: Self) -> Self {
        other
            .states
            .into_iter()
            .for_each(|(state, count)| *self.states.entry(state).or_default() += count);
        self.hosts.extend(other.hosts);
        self.unfinished += other.unfinished;
        self.missed = self.missed.saturating_add(other.missed);
        Self { trouble: self.trouble.max(other.trouble), ..self }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = match self.trouble {
            Some((true, _)) => "NOT protected",
            Some((false, _)) => "safe, but slower",
            None => "protected",
        };
        let mut parts =
            Vec::from_iter(self.states.iter().map(|(state, count)| format!("{count} {state}")));
        parts.extend(
            (self.unfinished > 0).then(|| format!("{} killed or cut short", self.unfinished)),
        );
        write!(
            f,
            "{heading}: {} on {} ({}), {} missed by their own hooks",
            count(self.states.values().sum::<u64>(), "process", "processes"),
            count(self.hosts.len(), "node", "nodes"),
            parts.join(", "),
            count(self.missed, "change", "changes"),
        )?;
        self.trouble.iter().try_for_each(|(_, reason)| write!(f, "; {reason}"))
    }
}

/// Returns whether one of the slips was there.
fn deliver(tally: &Tally, slips: &[PathBuf]) -> bool {
    slips.iter().any(|slip| match tally.states.is_empty() {
        true => fs::remove_file(slip).is_ok(),
        false => {
            let file = File::options().write(true).open(slip);
            file.is_ok_and(|file| {
                serde_json::to_writer(std::io::BufWriter::new(file), tally).is_ok()
            })
        }
    })
}

/// Also returns how many slips are still empty.
fn collect(folder: &Path) -> (Tally, usize) {
    let (began, entries) =
        (Instant::now(), |path| fs::read_dir(path).into_iter().flatten().flatten());
    let (mut slips, mut sum) =
        (Vec::from_iter(entries(folder).map(|it| it.path())), Tally::default());
    loop {
        slips.retain(|slip| {
            let Ok(bytes) = fs::read(slip) else { return false };
            serde_json::from_slice(&bytes).map(|it| sum = std::mem::take(&mut sum).add(it)).is_err()
        });
        if slips.is_empty() || began.elapsed() > PATIENCE {
            break;
        }
        thread::sleep(Duration::from_millis(50));
    }
    let _ = fs::remove_dir_all(folder);
    let age = |it: &fs::DirEntry| it.metadata().ok()?.modified().ok()?.elapsed().ok();
    let others = folder.parent().filter(|it| it.ends_with("slurm")).into_iter().flat_map(entries);
    others
        .filter(|it| age(it) > Some(FORGOTTEN_AFTER))
        .for_each(|it| _ = fs::remove_dir_all(it.path()));
    (sum, slips.len())
}

/// The line for the user, unless it is someone else's to give, or no process has had a cache.
pub fn line(Options { name, slip, sum }: &Options) -> Result<Option<String>, String> {
    let (records, _) = super::read::all(&["-".into()])?;
    let ours = records.iter().map(Tally::of).fold(Tally::default(), Tally::add);
    let (tally, rest) = match (deliver(&ours, slip) || slip.is_empty() && records.is_empty(), sum) {
        (true, None) => return Ok(None),
        (true, Some(folder)) => match collect(folder) {
            (tally, 0) => (tally, String::new()),
            (tally, late) => {
                (tally, format!("; {} not reported", count(late, "node has", "nodes have")))
            }
        },
        (false, _) => {
            (ours, "; this is one node's part, since the nodes share no folder for the sum".into())
        }
    };
    Ok((!tally.states.is_empty()).then(|| format!("{name}: {tally}{rest}")))
}

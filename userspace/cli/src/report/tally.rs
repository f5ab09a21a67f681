//! `ummunotify tally`: the Slurm plugin's sums, which it has us make as the job's user.

use super::count;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};
use ummunotify_stacks::{
    report::{Record, State, Verdict},
    slurm::SLIP_SUFFIX,
};

/// A step's other nodes can end a little after the script that started it.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// What to call the job or the step
    name: String,
    /// Put the sum of the records on standard input into the first of these files that is there
    #[arg(long)]
    slip: Vec<PathBuf>,
    /// Add up the slips in this folder and remove them, and then the folder if it is empty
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

/// Whether the plugin has made this file for this user. Only such files are read, written or removed.
fn is_our_slip(path: &Path) -> bool {
    let user = nix::unistd::geteuid().as_raw();
    // A link is neither a file nor a folder here.
    let ours = |path| fs::symlink_metadata(path).ok().filter(|it| it.uid() == user);
    path.to_string_lossy().ends_with(SLIP_SUFFIX)
        && path.parent().and_then(ours).is_some_and(|folder| folder.is_dir())
        && ours(path).is_some_and(|file| file.is_file())
}

/// Returns whether one of the slips was there.
fn deliver(tally: &Tally, slips: &[PathBuf]) -> bool {
    slips.iter().filter(|slip| is_our_slip(slip)).any(|slip| match tally.states.is_empty() {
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
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let ours = Vec::from_iter(paths.filter(|path| is_our_slip(path)));
    let (began, mut slips, mut sum) = (Instant::now(), ours.clone(), Tally::default());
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
    ours.iter().for_each(|slip| _ = fs::remove_file(slip));
    let _ = fs::remove_dir(folder);
    (sum, slips.len())
}

/// The line for the user, unless it is someone else's to give, or no process has had a cache.
pub fn line(Options { name, slip, sum }: &Options) -> Result<Option<String>, String> {
    let records = super::read::Contents::of(&["-".into()])?.records;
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

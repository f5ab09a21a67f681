//! `ummunotify report`: sums up the records of a job.

mod summary;
mod symbols;
mod text;

use std::path::PathBuf;
pub use summary::Summary;
use ummunotify_report::{read, verdict::say};

#[derive(clap::Args)]
pub struct Options {
    /// Exit with 1 if any change was missed, or if a line cannot be used
    #[arg(long)]
    fail_on_miss: bool,
    /// Show every buffer, and every frame of each stack trace
    #[arg(long)]
    all: bool,
    /// The files that `run --report` wrote, or - for standard input
    #[arg(required = true, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    files: Vec<PathBuf>,
}

/// Also returns whether the command has succeeded.
pub fn sum_up(options: &Options) -> Result<(Summary, bool), String> {
    let contents = read::Contents::of(&options.files)?;
    contents.unusable.iter().for_each(|line| say(&line.to_string()));
    if contents.records.is_empty() {
        return Err("there is no record in that: pass what `ummunotify run --report` wrote".into());
    }
    let summary = Summary::new(contents, options.all);
    let has_failed = options.fail_on_miss && (summary.missed > 0 || summary.unusable_count > 0);
    Ok((summary, !has_failed))
}

fn count(number: impl TryInto<u64>, one: &str, many: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {}", if number == 1 { one } else { many })
}

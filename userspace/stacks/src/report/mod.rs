//! The `--report` file: one line of JSON for each process, which is kept true while that runs.

mod line;
pub mod name;
mod record;

pub use line::Line;
pub use record::{Cache, Change, Frame, Gap, Holder, Miss, Record, State, Verdict, FORMAT};

/// A length, in the largest unit that leaves a whole number.
pub fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let mut fitting = units.filter(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift);
    let (shift, unit) = fitting.next().unwrap_or((0, "bytes"));
    format!("{} {unit}", bytes >> shift)
}

//! What a launched process tells its user: the [`verdict`] on standard error, and the records of JSON that
//! it appends to the `--report` file.

pub mod name;
mod per_process;
pub mod read;
mod record;
pub mod verdict;
mod writer;

pub use per_process::PerProcess;
pub use record::{
    Cache, Change, Frame, Gap, Holder, Miss, PythonFrame, PythonStack, Record, Verdict, FORMAT,
};

/// A length, in the largest unit that leaves a whole number.
pub fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let mut fitting = units.filter(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift);
    let (shift, unit) = fitting.next().unwrap_or((0, "bytes"));
    format!("{} {unit}", bytes >> shift)
}

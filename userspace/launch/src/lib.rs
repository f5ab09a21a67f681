//! What the launcher gives a job, and how that travels to the programs that the job starts.

pub mod edits;
pub mod environment;
pub mod job;
pub mod options;
pub mod program;
pub mod slurm;

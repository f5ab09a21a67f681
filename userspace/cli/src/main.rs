//! The `ummunotify` command.

mod doctor;
mod kernel;
mod selftest;
mod status;

use clap::{Parser, Subcommand};
use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

/// Checks this node's ummunotify module, and lists who uses it.
#[derive(Parser)]
#[command(name = "ummunotify", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Check that this user can use the module; exit with 1 if not
    Doctor,
    /// Prove on this kernel that no replaced page goes unreported; exit with 1 if one does
    Selftest,
    /// List the processes that have the device open
    Status,
}

fn print(report: &(impl Display + serde::Serialize), json: bool) -> io::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Returns whether all is well.
fn run(Arguments { command, json }: Arguments) -> io::Result<bool> {
    match command {
        Command::Doctor => {
            let report = doctor::examine();
            print(&report, json).map(|()| report.healthy)
        }
        Command::Selftest => {
            let report = selftest::run();
            print(&report, json).map(|()| report.passed)
        }
        Command::Status => print(&status::survey()?, json).map(|()| true),
    }
}

fn main() -> ExitCode {
    let well = run(Arguments::parse()).inspect_err(|error| eprintln!("ummunotify: {error}"));
    ExitCode::from(u8::from(!well.unwrap_or(false)))
}

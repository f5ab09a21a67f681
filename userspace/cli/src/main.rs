//! The `ummunotify` command.

mod doctor;
mod kernel;
mod run;
mod selftest;
mod stacks;
mod status;

use clap::{CommandFactory, Parser, Subcommand};
use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

/// Protects MPI jobs from stale memory registrations, and checks this node's ummunotify module.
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
    /// Run a program with its UCX, Open MPI and libfabric caches protected
    Run(run::Options),
    /// Check that this user can use the module; exit with 1 if not
    Doctor,
    /// Prove on this kernel that no replaced page goes unreported; exit with 1 if one does
    Selftest,
    /// List the processes that have the device open
    Status {
        /// Print metrics in Prometheus's text format
        #[arg(long)]
        prometheus: bool,
    },
}

fn print(report: &(impl Display + serde::Serialize), json: bool) -> io::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    write(&text)
}

fn write(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn print_status(prometheus: bool, json: bool) -> io::Result<()> {
    let report = status::survey()?;
    if prometheus {
        return write(&status::prometheus(&report).map_err(io::Error::other)?);
    }
    print(&report, json)
}

fn conflict(advice: &str) -> ! {
    Arguments::command().error(clap::error::ErrorKind::ArgumentConflict, advice).exit()
}

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let is_well = match command {
        Command::Run(_) if json => conflict("run has no --json: use --report FILE"),
        Command::Run(options) => return run::launch(options),
        Command::Doctor => {
            let report = doctor::examine();
            print(&report, json).map(|()| report.healthy)
        }
        Command::Selftest => {
            let report = selftest::run();
            print(&report, json).map(|()| report.passed)
        }
        Command::Status { prometheus: true } if json => conflict("choose --json or --prometheus"),
        Command::Status { prometheus } => print_status(prometheus, json).map(|()| true),
    };
    let is_well = is_well.inspect_err(|error| eprintln!("ummunotify: {error}"));
    ExitCode::from(u8::from(!is_well.unwrap_or(false)))
}

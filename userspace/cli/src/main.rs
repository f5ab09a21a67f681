//! The `ummunotify` command.

mod doctor;
mod kernel;
mod report;
mod run;
mod selftest;
mod status;

use clap::{CommandFactory, Parser, Subcommand};
use std::{
    error::Error,
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};
use ummunotify_report::verdict::{is_a_control, say};

/// Protects MPI jobs from stale memory registrations, and checks this node's ummunotify module.
#[derive(Parser)]
#[command(name = "ummunotify", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, for any command but `run`
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with its UCX, Open MPI and libfabric caches protected
    Run(run::Options),
    /// Sum up a job's records: its caches, and the changes that they missed
    Report {
        #[command(flatten)]
        options: report::Options,
        #[command(flatten)]
        format: Format,
    },
    /// Check that this user can use the module; exit with 1 if not
    Doctor {
        /// Also say what this program would load, and the state that each cache would get
        #[arg(value_hint = clap::ValueHint::CommandName)]
        program: Option<OsString>,
        /// The program's arguments, which make no difference
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
        /// Check only what is the node's, and not the job's: the module and the device
        #[arg(long, conflicts_with = "program")]
        node: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Prove on this kernel that no replaced page goes unreported; exit with 1 if one does
    Selftest(Format),
    /// List the processes that have the device open
    Status {
        /// Print metrics in Prometheus's text format
        #[arg(long)]
        prometheus: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a shell's completions, which `make install` does
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
    /// For the task prolog
    #[command(hide = true)]
    TaskProlog,
}

/// The same command without its hidden parts, which some shells' completions would offer.
fn visible(command: &clap::Command) -> clap::Command {
    clap::Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments().filter(|it| !it.is_hide_set()))
        .subcommands(command.get_subcommands().filter(|it| !it.is_hide_set()).map(visible))
}

fn print(report: &(impl Display + serde::Serialize), json: bool) -> io::Result<()> {
    if !json {
        return write(report.to_string());
    }
    // JSON allows some characters in a string that a terminal would act on.
    let mut text = String::new();
    for c in serde_json::to_string_pretty(report)?.chars().chain(['\n']) {
        match c != '\n' && is_a_control(c) {
            true => text += &format!("\\u{:04x}", u32::from(c)),
            false => text.push(c),
        }
    }
    write(text)
}

fn write(text: impl AsRef<[u8]>) -> io::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn conflict(advice: &str) -> ! {
    Arguments::command().error(clap::error::ErrorKind::ArgumentConflict, advice).exit()
}

fn obey(Arguments { command, json }: Arguments) -> Result<ExitCode, Box<dyn Error>> {
    let is_well = match command {
        Command::Run(_) if json => conflict("run has no --json: use --report FILE"),
        Command::Run(options) => return Ok(run::launch(options)),
        Command::Report { options, format } => {
            let (summary, is_well) = report::sum_up(&options)?;
            print(&summary, json || format.json).map(|()| is_well)?
        }
        Command::Doctor { program, node, format, .. } => {
            let report = doctor::examine(program.as_deref(), node)?;
            print(&report, json || format.json).map(|()| report.healthy)?
        }
        Command::Completions { shell } => {
            let (mut command, mut text) =
                (visible(&Arguments::command()).version(env!("CARGO_PKG_VERSION")), Vec::new());
            clap_complete::generate(shell, &mut command, "ummunotify", &mut text);
            write(text).map(|()| true)?
        }
        Command::TaskProlog => write(run::prolog::lines()).map(|()| true)?,
        Command::Selftest(format) => {
            let report = selftest::run();
            print(&report, json || format.json).map(|()| report.passed)?
        }
        Command::Status { prometheus: true, format } if json || format.json => {
            conflict("choose --json or --prometheus")
        }
        Command::Status { prometheus: true, .. } => {
            write(status::prometheus(&status::survey()?)?).map(|()| true)?
        }
        Command::Status { format, .. } => {
            print(&status::survey()?, json || format.json).map(|()| true)?
        }
    };
    Ok(ExitCode::from(u8::from(!is_well)))
}

fn main() -> ExitCode {
    obey(Arguments::parse()).unwrap_or_else(|error| {
        say(&error.to_string());
        ExitCode::FAILURE
    })
}

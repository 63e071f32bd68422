//! The Agentic Workflow Firewall: run an untrusted agent behind an allowlist.
#![forbid(unsafe_code)]

mod api;
mod cli;
mod commands;
mod config;
mod host;
mod log;
mod options;
mod progress;
mod run;

pub use api::Run;

use clap::Parser;
use cli::Cli;
use std::process::ExitCode;

/// The exit code for AWF's own errors.
const FAILURE: u8 = 1;

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    log::install();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Nothing can be done about a closed output here.
            let _ = error.print();
            return if error.use_stderr() { FAILURE.into() } else { ExitCode::SUCCESS };
        }
    };
    log::configure(&cli.options.logging);
    let is_run = cli.subcommand.is_none();
    let code = dispatch(cli).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        FAILURE
    });
    if is_run {
        tracing::info!("Process exiting with code: {code}");
    }
    code.into()
}

fn dispatch(Cli { config, run, options, subcommand }: Cli) -> anyhow::Result<u8> {
    let run = Run { arguments: run, options, config };
    let Some(subcommand) = subcommand else { return run.execute() };
    let (host, options) = run.settings()?;
    subcommand.run(&host, &options)
}

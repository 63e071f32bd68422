//! The Agentic Workflow Firewall: run an untrusted agent behind an allowlist.
#![forbid(unsafe_code)]

mod cli;
mod commands;
mod config;
mod host;
mod log;
mod options;
mod run;

use clap::Parser;
use cli::Cli;
use host::Host;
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

fn dispatch(cli: Cli) -> anyhow::Result<u8> {
    let host = Host::discover()?;
    let mut options = config::load(&host, cli.config.as_deref(), &cli.options)?;
    if cli.run.no_rate_limit {
        options.rate_limiting.0.enabled = Some(false);
    }
    log::set_level(options.logging.log_level.unwrap_or_default());
    match cli.subcommand {
        Some(subcommand) => subcommand.run(&host, &options),
        None if cli.run.reflect => options::credentials::reflect(&options, &host),
        None => run::run(&host, &options, &cli.run),
    }
}

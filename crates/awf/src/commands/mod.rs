//! The subcommands.

mod bundle;
mod clean;
mod doctor;
mod image;
mod manual;
mod network;
mod recover;
mod report;
mod setup;
mod workspace;

use crate::host::Host;
use crate::options::Options;
use std::io::Write;

#[derive(Debug, clap::Subcommand)]
pub enum Subcommand {
    #[command(flatten)]
    Workspace(workspace::Command),
    /// Write one HTML page about a run: its requests, tokens and changes
    Report(report::Report),
    /// Get the changes of a run whose guest died
    Recover(recover::Recover),
    #[command(flatten)]
    Network(network::Command),
    /// Install a virtual machine runtime
    Setup(setup::Setup),
    /// Prepare OCI images for --image
    #[command(subcommand)]
    Image(image::Image),
    /// Say which runtimes work on this host, and how to fix the others
    Doctor(doctor::Doctor),
    /// Remove snapshots, kept dependencies, and what killed runs and --keep-containers left
    Clean,
    /// Print the JSON Schema of a config file
    Schema,
    /// Does nothing: there are no container images to download
    #[command(hide = true)]
    Predownload {
        #[arg(allow_hyphen_values = true)]
        ignored: Vec<String>,
    },
    /// Build or verify a guest bundle
    #[command(subcommand)]
    Bundle(bundle::Bundle),
    #[command(flatten)]
    Manual(manual::Command),
}

impl Subcommand {
    pub fn run(self, host: &Host, options: &Options) -> anyhow::Result<u8> {
        match self {
            Self::Workspace(command) => host.caller.unprivileged(|| command.run(host, options))?,
            Self::Network(command) => host.caller.unprivileged(|| command.run(host, options))?,
            Self::Report(report) => report.run(host, options),
            Self::Manual(command) => command.run(),
            Self::Recover(recover) => recover.run(host, options),
            Self::Setup(setup) => setup.run(host),
            Self::Image(image) => image.run(host),
            Self::Doctor(doctor) => doctor.run(host, options),
            Self::Schema => {
                Ok(writeln!(std::io::stdout(), "{:#}", crate::config::schema()).map(|()| 0)?)
            }
            Self::Predownload { .. } => Ok(0),
            Self::Clean => clean::run(host),
            Self::Bundle(bundle) => bundle.run(host),
        }
    }
}

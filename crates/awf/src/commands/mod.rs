//! The subcommands.

mod bundle;
mod clean;
mod doctor;
mod network;
mod recover;
mod setup;
mod workspace;

use crate::host::Host;
use crate::options::Options;

#[derive(Debug, clap::Subcommand)]
pub enum Subcommand {
    #[command(flatten)]
    Workspace(workspace::Command),
    /// Get the changes of a run whose guest died
    Recover(recover::Recover),
    #[command(flatten)]
    Network(network::Command),
    /// Install a virtual machine runtime
    Setup(setup::Setup),
    /// Say which runtimes work on this host, and how to fix the others
    Doctor(doctor::Doctor),
    /// Remove what killed runs and --keep-containers left
    Clean,
    /// Build or verify a guest bundle
    #[command(subcommand)]
    Bundle(bundle::Bundle),
}

impl Subcommand {
    pub fn run(self, host: &Host, options: &Options) -> anyhow::Result<u8> {
        match self {
            Self::Workspace(command) => host.caller.unprivileged(|| command.run(host, options))?,
            Self::Network(command) => host.caller.unprivileged(|| command.run(host, options))?,
            Self::Recover(recover) => recover.run(host, options),
            Self::Setup(setup) => setup.run(host),
            Self::Doctor(doctor) => doctor.run(host, options),
            Self::Clean => clean::run(host),
            Self::Bundle(bundle) => bundle.run(host),
        }
    }
}

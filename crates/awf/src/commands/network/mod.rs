//! The subcommands about logs and policy.

mod logs;
mod policy;
mod sources;

use crate::host::Host;
use crate::options::Options;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show what a run asked the firewall for
    Logs(logs::Logs),
    /// Try the rules without running anything
    #[command(subcommand)]
    Policy(policy::Policy),
}

impl Command {
    pub fn run(self, host: &Host, options: &Options) -> anyhow::Result<u8> {
        match self {
            Self::Logs(logs) => logs.run(host, options).map(|()| 0),
            Self::Policy(policy::Policy::Check(check)) => check.run(host, options),
        }
    }
}

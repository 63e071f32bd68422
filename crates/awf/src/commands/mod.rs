//! The subcommands.

mod recover;

use crate::host::Host;
use crate::options::Options;

#[derive(Debug, clap::Subcommand)]
pub enum Subcommand {
    /// Get the changes of a run whose guest died
    Recover(recover::Recover),
}

impl Subcommand {
    pub fn run(self, host: &Host, options: &Options) -> anyhow::Result<u8> {
        match self {
            Self::Recover(recover) => recover.run(host, options),
        }
    }
}

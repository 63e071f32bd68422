//! The subcommands about logs and policy.

use crate::host::Host;
use crate::options::Options;

#[derive(Debug, clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _: &Host, _: &Options) -> anyhow::Result<u8> {
        match self {}
    }
}

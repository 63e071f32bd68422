//! The subcommands about past runs and their changes.

use crate::host::Host;
use crate::options::Options;

#[derive(Debug, clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _: &Host, _: &Options) -> anyhow::Result<u8> {
        match self {}
    }
}

//! Man pages and shell completions, from the same definitions as `--help`.

use super::workspace::print;
use crate::cli::Cli;
use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Print a shell's completion script
    Completions { shell: Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
}

impl Command {
    pub fn run(self) -> Result<u8> {
        match self {
            Self::Completions { shell } => {
                // The generator panics if it cannot write, as when its reader has gone.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "awf", &mut script);
                print(|out| Ok(out.write_all(&script)?))?;
            }
            Self::Manual { directory } => std::fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &directory))
                .with_context(|| format!("cannot write man pages in {}", directory.display()))?,
        }
        Ok(0)
    }
}

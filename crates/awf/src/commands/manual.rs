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
                clap_complete::generate(
                    shell,
                    &mut without_hidden(&Cli::command()),
                    "awf",
                    &mut script,
                );
                print(|out| Ok(out.write_all(&script)?))?;
            }
            Self::Manual { directory } => std::fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(manual(), &directory))
                .with_context(|| format!("cannot write man pages in {}", directory.display()))?,
        }
        Ok(0)
    }
}

/// The command line, adjusted to how the man page generator reads it.
fn manual() -> clap::Command {
    // It would leave out the help of a flag that only `--help` lists.
    fn with_all_help(command: clap::Command) -> clap::Command {
        command.mut_args(|arg| arg.hide_short_help(false)).mut_subcommands(with_all_help)
    }
    // Its own synopsis would name every flag, and its examples would run into one paragraph.
    let usage = Cli::command().render_usage().to_string().replacen("Usage:", "", 1);
    let command = with_all_help(Cli::command()).override_usage(usage);
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    command.after_long_help(examples.replace('\n', "\n\n"))
}

/// The completion generators would offer hidden flags too, and many of those are refused.
fn without_hidden(command: &clap::Command) -> clap::Command {
    let flags = command.get_arguments().filter(|arg| !arg.is_hide_set());
    let subcommands = command.get_subcommands().filter(|command| !command.is_hide_set());
    // Clap wants names that live as long as the program, which is about to end.
    let keep = |text: &str| -> &'static str { text.to_owned().leak() };
    clap::Command::new(keep(command.get_name()))
        .about(command.get_about().cloned().unwrap_or_default())
        .version(command.get_version().map(keep))
        .args(flags.cloned())
        .subcommands(subcommands.map(without_hidden))
}

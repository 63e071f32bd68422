//! The command line.

use crate::commands::Subcommand;
use crate::options::Options;
use std::ffi::OsString;
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  awf --allow-domains github.com -- git clone https://github.com/rust-lang/log
  awf --copy-back review -- claude -p 'fix the failing test'
  awf setup firecracker && awf --container-runtime firecracker -- make test";

/// Runs an untrusted agent so that it reaches only allowed hosts, holds no real credential, and
/// hands its file changes back for checking.
#[derive(Debug, clap::Parser)]
#[command(name = "awf", version, after_help = EXAMPLES, subcommand_negates_reqs = true, args_override_self = true)]
#[command(subcommand_value_name = "SUBCOMMAND", subcommand_help_heading = "Subcommands")]
pub struct Cli {
    /// Read settings from a JSON or YAML file, or with - from standard input
    #[arg(long, value_name = "FILE", global = true)]
    pub config: Option<PathBuf>,

    #[command(flatten)]
    pub run: RunArguments,

    #[command(flatten)]
    pub options: Options,

    #[command(subcommand)]
    pub subcommand: Option<Subcommand>,
}

/// What only the command line can say about a run.
#[derive(Debug, Default, clap::Args)]
pub struct RunArguments {
    /// One argument is shell source; several are a program and its arguments
    #[arg(last = true, required_unless_present = "reflect", value_name = "COMMAND")]
    pub command: Vec<OsString>,

    /// Print the API proxy's /reflect page, and run nothing
    #[arg(long, conflicts_with = "command", hide_short_help = true)]
    pub reflect: bool,

    /// Turn off the config file's rate limits
    #[arg(long, hide_short_help = true, help_heading = "Model providers")]
    pub no_rate_limit: bool,

    #[arg(long, hide = true)]
    pub enable_api_proxy: bool,

    #[arg(long, hide = true)]
    pub no_enable_api_proxy: bool,

    #[arg(long, hide = true)]
    pub no_network_isolation: bool,

    #[arg(long, hide = true, value_name = "URL", num_args = 0..=1)]
    pub dns_over_https: Option<Option<String>>,
}

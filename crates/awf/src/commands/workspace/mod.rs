//! The subcommands about past runs and their changes.

mod diff;
mod past;
mod runs;

pub(super) use past::{Past, Purpose, Selection};

use crate::FAILURE;
use crate::host::Host;
use crate::options::Options;
use anyhow::Result;
use awf_workspace::{ApplyOptions, Disposition, Outcome, Side};
use std::io::{self, BufWriter, Write};
use tracing::{error, info, warn};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List past runs
    Runs(runs::Runs),
    /// Show a run's changes; piped, as a patch for git apply
    Diff(diff::Diff),
    /// Apply a run's changes that were kept for review, withheld or in conflict
    Apply {
        #[command(flatten)]
        selection: Selection,

        /// Let all the withheld changes through
        #[arg(long)]
        withheld: bool,

        /// Whose version stands where edits cannot be merged
        #[arg(long, value_name = "SIDE")]
        take: Option<Take>,
    },
    /// Take a run's changes out of the workspace again; repeat it to step further back
    Undo {
        #[command(flatten)]
        selection: Selection,

        /// Leave the paths that were edited after the run, and undo the rest
        #[arg(long)]
        keep_edits: bool,
    },
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Take {
    Host,
    Guest,
}

impl Command {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let past = Past::open(host, options)?;
        let outcome = match self {
            Self::Runs(runs) => return runs.run(&past).map(|()| 0),
            Self::Diff(diff) => return diff.run(&past).map(|()| 0),
            Self::Apply { selection, withheld, take } => {
                let take = take.map(|take| match take {
                    Take::Host => Side::Host,
                    Take::Guest => Side::Guest,
                });
                past.with_run(&selection, Purpose::Apply, |run, paths| {
                    run.apply(&ApplyOptions { paths, withheld, take })
                })?
            }
            Self::Undo { selection, keep_edits } => {
                past.with_run(&selection, Purpose::Undo, |run, paths| {
                    if paths.is_empty() {
                        run.undo(keep_edits)
                    } else {
                        run.undo_paths(&paths, keep_edits)
                    }
                })?
            }
        };
        Ok(report(&outcome))
    }
}

fn report(outcome: &Outcome) -> u8 {
    if outcome.disposition == Disposition::Unchanged {
        info!("Run {} has nothing to apply", outcome.run_id);
    }
    if outcome.is_conflict() {
        error!("{outcome}");
        return FAILURE;
    }
    if outcome.needs_attention() {
        warn!("{outcome}")
    } else {
        info!("{outcome}")
    }
    0
}

/// Writes to standard output. A reader that stops early, as `head` does, is no error.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| Ok(out.flush()?)).or_else(|error| {
        let cause = error.root_cause().downcast_ref::<io::Error>();
        if cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

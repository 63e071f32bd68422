//! The subcommands about past runs and their changes.

mod diff;
mod runs;

use crate::FAILURE;
use crate::host::Host;
use crate::options::Options;
use anyhow::{Context, Result};
use awf_workspace::{ApplyOptions, Disposition, Error, Outcome, Run, RunInfo, Side, Status, Store};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use tracing::{error, info, warn};

/// A shorter first argument is always a path.
const SHORTEST_ID: usize = 4;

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

        /// Whose version stands where edits cannot be merged
        #[arg(long, value_name = "SIDE")]
        take: Option<Take>,
    },
    /// Take a run's changes out of the workspace again
    Undo {
        /// The run's id, or the start of it [default: this workspace's latest run with changes]
        run: Option<String>,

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

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// A run's id or the start of it, then any paths [default: all of this workspace's latest run
    /// with changes]
    #[arg(value_name = "RUN|PATH")]
    words: Vec<PathBuf>,
}

impl Command {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let past = Past { store: host.store()?, host, options };
        match self {
            Self::Runs(runs) => runs.run(&past).map(|()| 0),
            Self::Diff(diff) => diff.run(&past).map(|()| 0),
            Self::Apply { selection, take } => {
                let (mut run, paths) = past.select(&selection)?;
                let take = take.map(|take| match take {
                    Take::Host => Side::Host,
                    Take::Guest => Side::Guest,
                });
                past.confine_to(&run)?;
                Ok(report(&run.apply(&ApplyOptions { paths, merge: true, take })?))
            }
            Self::Undo { run, keep_edits } => {
                let mut run = past.open(run.map(|id| past.store.resolve(&id)).transpose()?)?;
                past.confine_to(&run)?;
                Ok(report(&run.undo(keep_edits)?))
            }
        }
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
    if outcome.withheld.is_empty() {
        info!("{outcome}")
    } else {
        warn!("{outcome}")
    }
    0
}

/// The caller's past runs.
pub(super) struct Past<'a> {
    pub store: Store,
    pub host: &'a Host,
    pub options: &'a Options,
}

impl Past<'_> {
    /// The runs in this workspace or else, as git would look, in the nearest directory above it.
    pub fn here(&self) -> Result<Vec<RunInfo>> {
        let (workspace, mut runs) = (self.options.workspace.locate(self.host)?, self.store.runs()?);
        let mut places = workspace.ancestors();
        let nearest = places.find(|place| runs.iter().any(|run| run.workspace == *place));
        runs.retain(|run| Some(&*run.workspace) == nearest);
        Ok(runs)
    }

    fn open(&self, id: Option<String>) -> Result<Run> {
        let latest = || {
            let mut runs = self.here()?.into_iter();
            let run = runs.find(|run| run.has_changes || run.status == Status::Recoverable);
            let hint = "no run in this workspace has changes; `awf runs --all` lists every run";
            run.map(|run| run.id).context(hint)
        };
        Ok(self.store.run(&id.map_or_else(latest, Ok)?)?)
    }

    /// The run that `selection` names, and its paths made absolute.
    fn select(&self, Selection { words }: &Selection) -> Result<(Run, Vec<PathBuf>)> {
        let first = words.first().and_then(|word| word.to_str());
        let id = match first
            .filter(|word| word.len() >= SHORTEST_ID)
            .map(|word| self.store.resolve(word))
        {
            None | Some(Err(Error::UnknownRun(_))) => None,
            Some(id) => Some(id?),
        };
        let paths = &words[usize::from(id.is_some())..];
        let (run, directory) = (self.open(id)?, std::env::current_dir().unwrap_or_default());
        let paths = paths.iter().map(|path| run.locate(&directory, path)).collect();
        Ok((run, paths))
    }

    /// What follows acts on a guest's bytes, so it may write only where that run could.
    fn confine_to(&self, run: &Run) -> Result<()> {
        let writable = [run.trees(), vec![self.host.state_dir.clone()]].concat();
        Ok(awf_sys::confine::restrict_files(&["/".into()], &writable)?)
    }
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
